"""Puts one case to a kernel: a first call, new values at the same addresses, and repeats in harder circumstances."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch

from kernelmill.errors import KernelFault
from kernelmill.execution.devices.base import Condition
from kernelmill.execution.devices.storage import dtype_name, same_bits
from kernelmill.execution.worker.handle import Worker
from kernelmill.execution.worker.messages import Reply
from kernelmill.spec.case import Case
from kernelmill.verify.cases.sizes import cost, fits
from kernelmill.verify.cases.values import UNIT
from kernelmill.verify.harness import Harness
from kernelmill.verify.oracle.chunks import Chunk, chunks, region
from kernelmill.verify.oracle.reference import Inputs, Outline
from kernelmill.verify.tolerance.allowance import CLEAR_PASS, Output, expect, overflows
from kernelmill.verify.tolerance.compare import Expectation, Tally


@dataclass(frozen=True)
class PassedCall:
    """A case that the kernel got right."""

    case: Case  # as it was run: ranges whose result would not fit the dtype have been given up
    tolerance_used: float
    zeros_would_pass: bool
    biases: list[float]  # of each output in the first call, as a share of what is allowed
    moved_bytes: int
    least_bytes: int
    launches: int
    arithmetic: list[str]  # what torch did for it, where that is no fault


class DrawnCase:
    """A case with its inputs drawn. One that is `shared` keeps its oracle for the next kernel."""

    def __init__(
        self, harness: Harness, case: Case, batch_axes: Sequence[str] | None = None, *, shared: bool = False
    ) -> None:
        self._harness, self._is_shared = harness, shared
        self._known: dict[tuple[bool, bool], list[tuple[Chunk, list[Expectation]]]] = {}
        self._batch_axes = harness.spec.batch_axes if batch_axes is None else batch_axes
        with harness.working(case):
            self._draw(case)
            while (wild := [name for name, within in case.ranges.items() if within != UNIT]) and self._overflows():
                case = case.model_copy(update={"ranges": case.ranges | {wild[case.seed % len(wild)]: UNIT}})
                self._draw(case)

    def next(self) -> "DrawnCase":
        """The same case with other values."""
        return DrawnCase(self._harness, self.case.model_copy(update={"seed": self.case.seed + 1}), self._batch_axes)

    def expectations(self, *, probed: bool = True, thorough: bool = True) -> Iterator[tuple[Chunk, list[Expectation]]]:
        harness, case = self._harness, self.case
        summed = max(self.outline.flops / 2, cost(harness.spec, case).elements)
        mixed = math.prod(size for axis, size in case.axes.items() if axis not in harness.separable_axes(case))
        outputs = [Output(t.dtype, max(summed / max(t.numel(), 1), 1), mixed) for t in self.outline.tensors]
        for chunk in self._chunks():
            seed = case.seed + (chunk.start or 0) + 2**62  # not the stream that the inputs came from
            yield chunk, expect(self._reference, chunk.inputs, outputs, seed if probed else None, thorough=thorough)

    def tally(self, found: list[torch.Tensor], *, probed: bool, thorough: bool = False) -> list[Tally]:
        tallies, fresh = [Tally() for _ in found], self.expectations(probed=probed, thorough=thorough)
        if self._is_shared and (probed, thorough) not in self._known:
            self._known[probed, thorough] = list(fresh)
        for chunk, expectations in self._known.get((probed, thorough)) or fresh:
            for tally, whole, expected in zip(tallies, found, expectations, strict=True):
                origin = chunk.origin_in(whole, expected.truth, self._harness.spec)
                tally.add(region(whole, origin, expected.truth), expected, origin)
        return tallies

    def _draw(self, case: Case) -> None:
        self.case, self.inputs = case, self._harness.reference.inputs(case)
        self.outline = self._harness.reference.outline(case, self.inputs)
        self._reference = self._harness.reference.with_constants_of(self.outline)

    def _chunks(self) -> Iterator[Chunk]:
        return chunks(self._harness.spec, self._batch_axes, self.case, self.inputs, self.outline)

    def _overflows(self) -> bool:
        reference, dtypes = self._reference, [tensor.dtype for tensor in self.outline.tensors]
        return not reference.has_check and any(overflows(reference, chunk.inputs, dtypes) for chunk in self._chunks())


@dataclass(frozen=True)
class _Answer:
    reply: Reply
    found: list[torch.Tensor]  # the outputs, then the inputs that the op changes

    def equals(self, other: "_Answer") -> bool:
        return all(a.shape == b.shape and same_bits(a, b) for a, b in zip(self.found, other.found, strict=True))


class Validator:
    """Raises KernelFault when the worker gets something wrong."""

    def __init__(self, harness: Harness, worker: Worker) -> None:
        self._harness, self._worker = harness, worker

    def judge(self, drawn: DrawnCase, *, repeated: bool = False, stressed: bool = False) -> PassedCall:
        """`repeated` adds the device's cheap repeats; `stressed` adds its slow ones, and every autotune config."""
        harness, device = self._harness, self._harness.device
        with harness.naming(drawn.case):
            first = self._ask(drawn.inputs, drawn.outline, drawn.case.layouts)
            tallies = self._verify(drawn, first)
        try:
            if stressed:
                tallies += self._try_other_configs(drawn, first)
            if repeated and fits(harness.spec, drawn.case, device.repeat_budget):
                tallies += self._repeat(drawn.next(), first, device.repeats + (device.stresses if stressed else ()))
            if stressed and fits(harness.spec, drawn.case, device.repeat_budget):
                tallies += self._try_unwatched(drawn.next().next())
        except KernelFault as fault:
            fault.in_repeat = True
            raise
        return PassedCall(
            case=drawn.case,
            tolerance_used=max((tally.worst for tally in tallies), default=0.0),
            zeros_would_pass=bool(tallies) and all(tally.zeros_would_pass for tally in tallies),
            biases=[tally.bias for tally in tallies[: len(first.found)]],
            moved_bytes=first.reply.moved_bytes,
            least_bytes=drawn.outline.least_bytes,
            launches=first.reply.launches,
            arithmetic=first.reply.arithmetic,
        )

    def start_over(self) -> None:
        """After a launch that was cut short, which may leave the kernel's scratch buffers half changed."""
        self._worker.reload()

    def judge_timed(self, drawn: DrawnCase, number: int) -> None:
        """Judges what the timed call of that number returned."""
        with self._harness.naming(drawn.case, "timed"):
            self._verify(drawn, self._ask(drawn.inputs, drawn.outline, {}, timed=number))

    def _try_other_configs(self, drawn: DrawnCase, first: _Answer) -> list[Tally]:
        tallies = []
        for _ in range(first.reply.turns - 1):
            with self._harness.naming(drawn.case, "next_config"):
                again = self._ask(drawn.inputs, drawn.outline, drawn.case.layouts, "next_config")
            with self._harness.naming(drawn.case, "config", again.reply.configs):
                tallies += self._verify_if_new(drawn, again, first)
        return tallies

    def _try_unwatched(self, drawn: DrawnCase) -> list[Tally]:
        def attempt(condition: Condition, circumstance: str) -> list[Tally]:
            with self._harness.naming(drawn.case, circumstance):
                answer = self._ask(drawn.inputs, drawn.outline, drawn.case.layouts, condition)
                return self._verify(drawn, answer)

        try:
            return attempt("unwatched", "unwatched")
        except KernelFault as fault:
            if fault.symptom == "values":  # if a watched call fails too, it can tell what was never written
                attempt("plain", "again")
            raise

    def _repeat(self, drawn: DrawnCase, first: _Answer, repeats: Sequence[Condition]) -> list[Tally]:
        harness, case = self._harness, drawn.case
        with harness.naming(case, "new_values"):
            second = self._ask(drawn.inputs, drawn.outline, case.layouts)
            try:
                tallies = self._verify(drawn, second)
            except KernelFault:
                with harness.device.lock.shared():
                    if not second.equals(first):
                        raise
                raise KernelFault("replays") from None
        for condition in repeats:
            with harness.naming(case, condition):
                again = self._ask(drawn.inputs, drawn.outline, case.layouts, condition)
                tallies += self._verify_if_new(drawn, again, second)
                if skipped := set(second.reply.kernels) - set(again.reply.kernels):
                    self._refuse_if_remembered(drawn.next(), skipped)
        return tallies

    def _refuse_if_remembered(self, fresh: DrawnCase, skipped: set[str]) -> None:
        """A kernel may drop a launch because it has settled on a method, but then it stays dropped for new values."""
        if resumed := skipped & set(self._ask(fresh.inputs, fresh.outline, fresh.case.layouts).reply.kernels):
            raise KernelFault("skips-launch", min(resumed))

    def _ask(
        self,
        inputs: Inputs,
        outline: Outline,
        layouts: dict[str, str],
        condition: Condition = "plain",
        timed: int | None = None,
    ) -> _Answer:
        device, exchange = self._harness.device, self._harness.exchange
        with device.lock.shared():
            staging = exchange.stage(inputs, layouts, outline.outputs)
            try:
                reply = self._worker.ask(staging.request("call" if timed is None else "reveal", condition, timed))
            except KernelFault as fault:
                if condition.startswith("fenced") and fault.failure.code == "illegal-access":
                    raise KernelFault("out-of-bounds", "touches memory that is not its own") from None
                raise
            found = exchange.collect(staging, inputs)
            device.synchronize()
        elsewhere = [f" on {r.device}" * (r.device != device.torch_device) for r in reply.returned]
        returned = [
            f"{r.dtype}{r.shape}{on}" if r.dtype else f"a {r.type}"
            for r, on in zip(reply.returned, elsewhere, strict=True)
        ]
        wanted = [f"{dtype_name(t.dtype)}{list(t.shape)}" for t in outline.outputs]
        if (reply.container, returned) != (outline.container, wanted):
            got, expected = _as_returned(reply.container, returned), _as_returned(outline.container, wanted)
            raise KernelFault("wrong-shape", got=got, expected=expected)
        return _Answer(reply, found)

    def _verify_if_new(self, drawn: DrawnCase, answer: _Answer, right: _Answer) -> list[Tally]:
        with self._harness.device.lock.shared():
            is_known = answer.equals(right)
        return [] if is_known else self._verify(drawn, answer)

    def _verify(self, drawn: DrawnCase, answer: _Answer) -> list[Tally]:
        harness = self._harness
        if harness.reference.has_check:
            with harness.device.lock.shared():
                self._check(drawn, answer)
            return []
        with harness.working(drawn.case):
            # Probing takes most of the oracle's time and can only widen the tolerance, so a clear pass needs none.
            tallies = drawn.tally(answer.found, probed=False)
            if any(tally.objection or tally.worst > CLEAR_PASS for tally in tallies):
                tallies = drawn.tally(answer.found, probed=True)
            if any(tally.objection and math.isfinite(tally.worst) for tally in tallies):
                tallies = drawn.tally(answer.found, probed=True, thorough=True)
        count = len(drawn.outline.outputs)
        names = [f"output {at + 1}" if count > 1 else None for at in range(count)]
        for name, tally in zip([*names, *harness.spec.mutates], tallies, strict=True):
            if objection := tally.objection:
                raise KernelFault(**vars(replace(objection, output=name)))
        return tallies

    def _check(self, drawn: DrawnCase, answer: _Answer) -> None:
        spec, reference = self._harness.spec, self._harness.reference

        def as_returned(given: _Answer) -> Any:
            outputs = tuple(given.found[: len(given.reply.returned)])
            return outputs if given.reply.container == "sequence" else next(iter(outputs), None)

        def rerun(*values: Any) -> Any:
            inputs = dict(zip(spec.inputs, values, strict=True))
            return as_returned(self._ask(inputs, reference.outline(drawn.case, inputs), {}))

        changed = dict(zip(spec.mutates, answer.found[len(answer.reply.returned) :], strict=True))
        if reason := reference.check(drawn.inputs | changed, as_returned(answer), rerun):
            raise KernelFault("check-failed", reason)


def _as_returned(container: str, parts: list[str]) -> str:
    return f"({', '.join(parts)})" if container == "sequence" else parts[0] if parts else "None"
