"""Makes a failing case as small and as plain as it will go, and notes each change that made the failure vanish."""

import contextlib
import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from kernelmill.errors import KernelFault, OutOfTime, SpecError
from kernelmill.execution.worker.backward import UPSTREAM
from kernelmill.execution.worker.handle import Worker
from kernelmill.spec.case import Backward, Case
from kernelmill.spec.inputs import Index
from kernelmill.spec.kernel import Kernel
from kernelmill.verify.cases.layouts import DENSE
from kernelmill.verify.cases.schedule import SMALL
from kernelmill.verify.cases.sizes import cost, fits, ladder, resized, scaled_down
from kernelmill.verify.cases.values import DISTINCT, UNIT
from kernelmill.verify.drawn import DrawnCase
from kernelmill.verify.harness import Harness
from kernelmill.verify.tolerance.allowance import CLEAR_PASS
from kernelmill.verify.validator import Validator

_SECONDS = 15  # without the waits for a busy device
_LARGEST_RETRIED = 2**27
_TRIES = 3
_WHOLE_BLOCKS, _RAGGED = 1024, 3


@dataclass
class Finding:
    case: Case
    fault: KernelFault
    repeatable: bool = True  # by itself, in a kernel file that has just been imported
    earlier: list[Case] = field(default_factory=list)  # if it is not: the calls after which it fails again
    # What made it pass: ("layouts" or "ranges", input), ("scalars", name), ("dtype", ""), ("smaller" or "round", axis),
    # ("backward", field), ("distinct", input).
    fixes: dict[tuple[str, str], Any] = field(default_factory=dict)


def shrink(harness: Harness, kernel: Kernel, case: Case, fault: KernelFault, earlier: Sequence[Case] = ()) -> Finding:
    """`earlier` are the cases that the kernel was given before, in order."""
    with contextlib.ExitStack() as stack:
        search = _Search(harness, kernel, Finding(case, fault), stack)
        search.run(earlier)
        return search.finding


class _Search:
    def __init__(self, harness: Harness, kernel: Kernel, finding: Finding, stack: contextlib.ExitStack) -> None:
        self._harness, self._kernel, self.finding, self._stack = harness, kernel, finding, stack
        self._worker: Worker | None = None
        self._seconds_left = float(_SECONDS)

    def run(self, earlier: Sequence[Case]) -> None:
        spec, finding = self._harness.spec, self.finding
        if cost(spec, finding.case).elements <= _LARGEST_RETRIED and self._passes(finding.case, clearly=False):
            finding.repeatable = False
            self._find_earlier([case for case in earlier if fits(spec, case, self._harness.budget)])
            return
        if (small := scaled_down(spec, finding.case, SMALL)) and small != finding.case:
            self._passes(small)
        if cost(spec, finding.case).elements > _LARGEST_RETRIED:
            return
        for part, plain in ("layouts", DENSE), ("ranges", UNIT):
            for name in *spec.tensors, UPSTREAM:
                self._try_plainer(part, name, plain)
        for name, plain in Backward():
            self._try_plainer_backward(name, plain)
        for name, scalar in spec.varying.items():
            self._try_plainer("scalars", name, scalar.levels[0])
        plain_dtype = "float32" if "float32" in spec.dtypes else spec.dtypes[0]
        if finding.case.dtype != plain_dtype and self._passes(finding.case.model_copy(update={"dtype": plain_dtype})):
            finding.fixes["dtype", ""] = plain_dtype
        if finding.case.batch:
            self._passes(finding.case.model_copy(update={"batch": []}))
        for name, tensor in spec.tensors.items():
            if isinstance(tensor.values, Index) and not tensor.values.unique:
                self._try_distinct(name, str(tensor.values.index))
        for axis in spec.limits:
            self._bisect(axis)
        for part, name in [key for key in finding.fixes if key[0] in ("layouts", "ranges", "scalars")]:
            self._try_plainer(part, name, finding.fixes[part, name])  # it may have fixed the larger case by luck
        for axis in spec.limits:
            self._round_up(axis)
            if (size := finding.fixes.get(("smaller", axis))) and not self._passes_at(axis, size):
                del finding.fixes["smaller", axis]

    def _find_earlier(self, cases: list[Case]) -> None:
        """The last call alone; or else all of them, halved for as long as one half is enough."""

        def is_enough(some: list[Case]) -> bool:
            return bool(some) and self._passes(self.finding.case, after=some) is False

        candidates = [cases[-1:], cases]
        while enough := next(filter(is_enough, candidates), None):
            self.finding.earlier, half = enough, len(enough) // 2
            candidates = [enough[half:], enough[:half]] if half else []

    def _try_plainer(self, part: str, name: str, plain: Any) -> None:
        case = self.finding.case
        present = getattr(case, part)
        if present.get(name, plain) == plain:
            return
        if passes := self._passes(case.model_copy(update={part: present | {name: plain}})):
            self.finding.fixes[part, name] = plain
        elif passes is False:
            self.finding.fixes.pop((part, name), None)

    def _try_plainer_backward(self, name: str, plain: Any) -> None:
        case = self.finding.case
        if case.backward and getattr(case.backward, name) != plain:
            plainer = case.backward.model_copy(update={name: plain})
            if self._passes(case.model_copy(update={"backward": plainer})):
                self.finding.fixes["backward", name] = plain

    def _bisect(self, axis: str) -> None:
        sizes = [size for size in ladder(self._harness.spec, axis) if 0 < size < self.finding.case.axes[axis]]
        while sizes:
            middle = (len(sizes) - 1) // 2
            passes = self._passes(resized(self.finding.case, {axis: sizes[middle]}))
            if passes:
                self.finding.fixes["smaller", axis] = sizes[middle]
            sizes = sizes[:middle] if passes is False else sizes[middle + 1 :]
        # The search skips all below a size that passes, which a power of two may do by luck.
        passing = self.finding.fixes.get(("smaller", axis), 0)
        if passing > _RAGGED and self._passes(resized(self.finding.case, {axis: _RAGGED})) is False:
            del self.finding.fixes["smaller", axis]
            self._bisect(axis)

    def _try_distinct(self, name: str, axis: str) -> None:
        """With that axis long enough for them."""
        spec, case = self._harness.spec, self.finding.case
        count = math.prod(spec.tensors[name].shape_at(spec.bindings(case), case.batch))
        if count > 1:
            case = resized(case, {axis: max(case.axes[axis], count)} if axis in case.axes else {})
            repeated, distinct = (
                case.model_copy(update={"ranges": case.ranges | {name: each}}) for each in ("repeated", DISTINCT)
            )
            if self._passes_always(distinct) and self._passes(repeated, adopt=False) is False:
                self.finding.fixes["distinct", name] = True

    def _round_up(self, axis: str) -> None:
        case = self.finding.case
        power = 1 << max(case.axes[axis] - 1, 0).bit_length()
        for rounder in sorted({power, max(power, _WHOLE_BLOCKS)} - {case.axes[axis]}):
            if rounder <= self._harness.spec.largest(axis) and self._passes_at(axis, rounder):
                may_be_diluted = rounder > power and not (power == 1 and self.finding.fault.failure.is_near_miss)
                if not (may_be_diluted and self._passes_at(axis, rounder // 2 + 1)):
                    self.finding.fixes["round", axis] = rounder
                return

    def _passes_at(self, axis: str, size: int) -> bool:
        return self._passes_always(resized(self.finding.case, {axis: size}))

    def _passes_always(self, case: Case) -> bool:
        """It has other values, with which it may pass once by luck."""
        return all(self._passes(case.model_copy(update={"seed": case.seed + at}), adopt=False) for at in range(_TRIES))

    def _passes(
        self, case: Case, *, adopt: bool = True, clearly: bool = True, after: Sequence[Case] = ()
    ) -> bool | None:
        """False if it fails as the original did, whose place it then takes. None if that cannot be told."""
        harness, finding, started = self._harness, self.finding, self._harness.device.lock.clock()
        if self._seconds_left <= 0 or not fits(harness.spec, case, harness.budget):
            return None
        try:
            drawn = DrawnCase(harness, case)
            if self._worker:
                self._worker.reload()
            else:
                self._worker = self._stack.enter_context(harness.kernel(self._kernel))
            for other in after:
                harness.launch(self._worker, other)
            again = finding.fault.in_repeat
            passed = Validator(harness, self._worker).judge(drawn, repeated=again, stressed=again)
            # A narrow pass may be luck, and would make a misleading hint.
            return None if clearly and (passed.zeros_would_pass or passed.tolerance_used > CLEAR_PASS) else True
        except (OutOfTime, SpecError):  # a derived spec may allow more than its reference
            return None
        except KernelFault as fault:
            if fault.verdict != "wrong" or fault.symptom == "memory":  # its process may be dead or damaged
                self._stack.close()
                self._worker = None
            if fault.transient or _kind(fault) != _kind(finding.fault):
                return None
            if adopt:
                finding.case, finding.fault = drawn.case, fault
            return False
        finally:
            self._seconds_left -= harness.device.lock.clock() - started


def _kind(fault: KernelFault) -> tuple[str, str, bool]:
    return fault.verdict, fault.symptom, fault.failure.code == "refused"
