"""Puts one case to a kernel: a first call, new values at the same addresses, and repeats in harder circumstances."""

from collections.abc import Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from typing import Any

import torch

from kernelmill.errors import KernelFault
from kernelmill.execution.devices.base import Condition
from kernelmill.execution.devices.storage import any_set, differences, dtype_name
from kernelmill.execution.worker.backward import RECIPE, taken_apart
from kernelmill.execution.worker.handle import Worker
from kernelmill.execution.worker.messages import Reply
from kernelmill.spec.case import Case
from kernelmill.verify.cases.sizes import fits, is_large
from kernelmill.verify.drawn import DrawnCase
from kernelmill.verify.evidence import deferred
from kernelmill.verify.harness import Harness
from kernelmill.verify.oracle.outline import Outline
from kernelmill.verify.oracle.reference import Inputs
from kernelmill.verify.tolerance.compare import Tally, objection_in


@dataclass(frozen=True)
class PassedCall:
    """A case that the kernel got right."""

    case: Case  # as it was run: ranges whose result would not fit the dtype have been given up
    tolerance_used: float
    zeros_would_pass: bool
    biases: dict[str | None, float]  # of each result in the first call, as a share of what is allowed
    moved_bytes: int
    least_bytes: int
    launches: int
    kernels: list[str]  # the Triton kernels among them
    arithmetic: list[str]  # what torch did for it, where that is no fault


@dataclass(frozen=True)
class _Answer:
    reply: Reply
    found: list[torch.Tensor]  # the outputs, then the inputs that the op changes

    @property
    def is_saturated(self) -> bool:
        """Then other inputs may honestly give the same."""
        sizes = (each.float().abs().nan_to_num(0, 0) for each in self.found)
        return all(bool(((size == 0) | (size == 1)).all()) for size in sizes)

    def equals(self, other: "_Answer") -> bool:
        return not any_set(differences(self.found, other.found))[0]


class Validator:
    """Raises KernelFault when the worker gets something wrong."""

    def __init__(self, harness: Harness, worker: Worker) -> None:
        self._harness, self._worker = harness, worker

    def judge(
        self, drawn: DrawnCase, *, repeated: bool = False, stressed: bool = False, each_config: bool = False
    ) -> PassedCall:
        """`repeated` adds the device's cheap repeats; `stressed` adds its slow ones, and each autotune config."""
        harness, device = self._harness, self._harness.device
        with self._naming(drawn):
            first = self._ask(drawn.inputs, drawn.outline, drawn.case.layouts)
            tallies = self._verify(drawn, first)
        try:
            if stressed or each_config:
                tallies += self._try_other_configs(drawn, first)
            if repeated and fits(harness.spec, drawn.case, device.repeat_budget):
                tallies += self._repeat(drawn.next(), first, device.repeats + (device.stresses if stressed else ()))
            if stressed and fits(harness.spec, drawn.case, device.repeat_budget):
                tallies += self._try_unwatched(drawn, first)
        except KernelFault as fault:
            fault.in_repeat = True
            raise
        return PassedCall(
            case=drawn.case,
            tolerance_used=max((tally.worst for tally in tallies), default=0.0),
            zeros_would_pass=bool(tallies) and all(tally.zeros_would_pass for tally in tallies),
            biases={name: tally.bias for name, tally in zip(self._names(drawn), tallies, strict=False)},
            moved_bytes=first.reply.moved_bytes,
            least_bytes=drawn.outline.least_bytes,
            launches=first.reply.launches,
            kernels=first.reply.kernels,
            arithmetic=first.reply.arithmetic,
        )

    def launch(self, case: Case) -> None:
        """What it returns is not judged."""
        self._harness.launch(self._worker, case)

    def start_over(self) -> None:
        """After a launch that was cut short, which may leave the kernel's scratch buffers half changed."""
        self._worker.reload()

    def judge_timed(self, drawn: DrawnCase, number: int) -> None:
        """Judges what the timed call of that number returned."""
        with self._naming(drawn, "timed"):
            self._verify(drawn, self._ask(drawn.inputs, drawn.outline, drawn.case.layouts, timed=number))

    def _naming(
        self, drawn: DrawnCase, circumstance: str | None = None, variant: str | None = None
    ) -> AbstractContextManager[None]:
        return self._harness.naming(drawn.case, circumstance, variant, drawn.inputs)

    def _names(self, drawn: DrawnCase) -> list[str | None]:
        return [*drawn.outline.names, *self._harness.spec.mutates]

    def _try_other_configs(self, drawn: DrawnCase, first: _Answer) -> list[Tally]:
        tallies = []
        for _ in range(first.reply.turns - 1):
            with self._naming(drawn, "next_config"):
                again = self._ask(drawn.inputs, drawn.outline, drawn.case.layouts, "next_config")
            with self._naming(drawn, "config", again.reply.configs):
                tallies += self._verify_if_new(drawn, again, first)
        return tallies

    def _try_unwatched(self, drawn: DrawnCase, first: _Answer) -> list[Tally]:
        """With new values. A large case goes back to its first ones instead, since its oracle takes seconds."""
        goes_back = is_large(self._harness.spec, drawn.case)
        drawn = drawn if goes_back else drawn.next().next()

        def attempt(condition: Condition, circumstance: str) -> list[Tally]:
            with self._naming(drawn, circumstance):
                answer = self._ask(drawn.inputs, drawn.outline, drawn.case.layouts, condition)
                return self._verify_if_new(drawn, answer, first) if goes_back else self._verify(drawn, answer)

        try:
            return attempt("unwatched", "unwatched")
        except KernelFault as fault:
            if fault.symptom == "values":  # if a watched call fails too, it can tell what was never written
                attempt("plain", "again")
            raise

    def _repeat(self, drawn: DrawnCase, first: _Answer, repeats: Sequence[Condition]) -> list[Tally]:
        harness, case = self._harness, drawn.case
        with self._naming(drawn, "new_values"):
            second = self._ask(drawn.inputs, drawn.outline, case.layouts)
            try:
                tallies = self._verify(drawn, second)
            except KernelFault:
                with harness.device.lock.shared():
                    if not second.equals(first) or first.is_saturated:
                        raise
                raise KernelFault("replays") from None
        for condition in repeats:
            with self._naming(drawn, condition):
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
            staging = replace(staging, writes_may_collide=outline.writes_may_collide)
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
            tallies = drawn.judge(answer.found)
            found = objection_in(tallies)
        if found:
            output, failure = found
            fault = KernelFault(**vars(replace(failure, output=self._names(drawn)[output])))
            with harness.working(drawn.case):
                fault.evidence = deferred(
                    drawn, answer.found, output, [*failure.row, 0] if failure.row else failure.place
                )
            raise fault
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
        output, rest = as_returned(answer), None
        if RECIPE in drawn.inputs:
            output, *rest = taken_apart(drawn.inputs, output)
        reason = reference.check(drawn.inputs | changed, output, rerun)
        if rest and not reason:
            reason = reference.check_gradients(drawn.inputs | changed, output, *rest)
        if reason:
            raise KernelFault("check-failed", reason)


def _as_returned(container: str, parts: list[str]) -> str:
    return f"({', '.join(parts)})" if container == "sequence" else parts[0] if parts else "None"
