"""Makes a failing case as small and as plain as it will go, and notes each change that made the failure vanish."""

import contextlib
from dataclasses import dataclass, field
from typing import Any

from kernelmill.candidate.handle import Candidate
from kernelmill.errors import KernelFault, OutOfTime
from kernelmill.judge.cases import SMALL
from kernelmill.judge.layouts import DENSE
from kernelmill.judge.rig import Rig, Subject
from kernelmill.judge.sizes import cost, fits, ladder, resized, scaled_down
from kernelmill.judge.tolerance import CLEAR_PASS
from kernelmill.judge.trial import Examiner, Question
from kernelmill.judge.values import UNIT
from kernelmill.spec.case import Case

_SECONDS = 15  # without the waits for a busy device
_LARGEST_RETRIED = 2**27
_WHOLE_BLOCKS = 1024


@dataclass
class Finding:
    case: Case
    fault: KernelFault
    repeatable: bool = True  # by itself, in a kernel file that has just been imported
    # What made it pass: ("layouts" or "ranges", input), ("scalars", name), ("dtype", ""), ("smaller" or "round", axis).
    cures: dict[tuple[str, str], Any] = field(default_factory=dict)


def shrink(rig: Rig, subject: Subject, case: Case, fault: KernelFault) -> Finding:
    with contextlib.ExitStack() as stack:
        search = _Search(rig, subject, Finding(case, fault), stack)
        search.run()
        return search.finding


class _Search:
    def __init__(self, rig: Rig, subject: Subject, finding: Finding, stack: contextlib.ExitStack) -> None:
        self._rig, self._subject, self.finding, self._stack = rig, subject, finding, stack
        self._candidate: Candidate | None = None
        self._seconds_left = float(_SECONDS)

    def run(self) -> None:
        spec, finding = self._rig.spec, self.finding
        if cost(spec, finding.case).elements <= _LARGEST_RETRIED and self._passes(finding.case, clearly=False):
            finding.repeatable = False
            return
        if (small := scaled_down(spec, finding.case, SMALL)) and small != finding.case:
            self._passes(small)
        if cost(spec, finding.case).elements > _LARGEST_RETRIED:
            return
        for part, plain in ("layouts", DENSE), ("ranges", UNIT):
            for name in spec.tensors:
                self._try_plainer(part, name, plain)
        for name, scalar in spec.varying.items():
            self._try_plainer("scalars", name, scalar.levels[0])
        plain_dtype = "float32" if "float32" in spec.dtypes else spec.dtypes[0]
        if finding.case.dtype != plain_dtype and self._passes(finding.case.model_copy(update={"dtype": plain_dtype})):
            finding.cures["dtype", ""] = plain_dtype
        if finding.case.batch:
            self._passes(finding.case.model_copy(update={"batch": []}))
        for axis in spec.limits:
            self._bisect(axis)
        for part, name in [key for key in finding.cures if key[0] in ("layouts", "ranges", "scalars")]:
            self._try_plainer(part, name, finding.cures[part, name])  # it may have cured the larger case by luck
        for axis in spec.limits:
            self._round_up(axis)

    def _try_plainer(self, part: str, name: str, plain: Any) -> None:
        case = self.finding.case
        present = getattr(case, part)
        if present.get(name, plain) == plain:
            return
        if passes := self._passes(case.model_copy(update={part: present | {name: plain}})):
            self.finding.cures[part, name] = plain
        elif passes is False:
            self.finding.cures.pop((part, name), None)

    def _bisect(self, axis: str) -> None:
        sizes = [size for size in ladder(self._rig.spec, axis) if 0 < size < self.finding.case.axes[axis]]
        while sizes:
            middle = (len(sizes) - 1) // 2
            passes = self._passes(resized(self.finding.case, {axis: sizes[middle]}))
            if passes:
                self.finding.cures["smaller", axis] = sizes[middle]
            sizes = sizes[:middle] if passes is False else sizes[middle + 1 :]

    def _round_up(self, axis: str) -> None:
        size = self.finding.case.axes[axis]
        power = 1 << max(size - 1, 0).bit_length()
        for rounder in sorted({power, max(power, _WHOLE_BLOCKS)} - {size}):
            case = resized(self.finding.case, {axis: rounder})
            if rounder <= self._rig.spec.largest(axis) and self._passes(case, adopt=False):
                self.finding.cures["round", axis] = rounder
                return

    def _passes(self, case: Case, *, adopt: bool = True, clearly: bool = True) -> bool | None:
        """False if it fails as the original did, whose place it then takes. None if that cannot be told."""
        rig, finding, started = self._rig, self.finding, self._rig.device.lock.clock()
        if self._seconds_left <= 0 or not fits(rig.spec, case, rig.device.budget):
            return None
        question = Question(rig, case)
        try:
            if self._candidate:
                self._candidate.reload()
            else:
                self._candidate = self._stack.enter_context(rig.kernel(self._subject))
            again = finding.fault.in_repeat
            trial = Examiner(rig, self._candidate).judge(question, repeated=again, stressed=again)
            # A narrow pass may be luck, and would make a misleading hint.
            return None if clearly and (trial.zeros_would_pass or trial.tolerance_used > CLEAR_PASS) else True
        except OutOfTime:
            return None
        except KernelFault as fault:
            if fault.verdict != "wrong" or fault.symptom == "memory":  # its process may be dead or damaged
                self._stack.close()
                self._candidate = None
            if fault.doubtful or (fault.verdict, fault.symptom) != (finding.fault.verdict, finding.fault.symptom):
                return None
            if adopt:
                finding.case, finding.fault = question.case, fault
            return False
        finally:
            self._seconds_left -= rig.device.lock.clock() - started
