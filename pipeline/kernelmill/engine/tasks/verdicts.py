"""Turns what a task has found, or the fault that ended it, into a record."""

import contextlib
from collections.abc import Callable
from typing import Any, TypeVar

from kernelmill.errors import KernelFault
from kernelmill.execution.devices.chips import CHIPS
from kernelmill.records.version import VersionRecord
from kernelmill.spec.case import Case
from kernelmill.spec.kernel import Kernel
from kernelmill.verify.harness import Harness
from kernelmill.verify.retry import retrying_alone

Made = TypeVar("Made", bound=VersionRecord)
Facts = dict[str, Any]

_MOST_TARGETS = 2  # those with the most shared memory


def decide(harness: Harness, kernel: Kernel, kind: type[Made], work: Callable[[Facts], None]) -> Made:
    """`work` raises KernelFault or returns. What it has put in the facts by then goes into the record."""
    facts, names = Facts(), {"op": harness.spec.op, "version": kernel.version}

    def attempt() -> None:
        facts.clear()
        work(facts)

    try:
        retrying_alone(harness, attempt)
    except KernelFault as fault:
        if target := _roomier_target(harness, kernel, fault):
            fault.note(code="needs-larger-gpu", variant=target, circumstance=None)
            return kind.rejecting(fault, **names)
        return kind.rejecting(fault, **names, **facts)
    return kind(outcome="passed", scratch=sorted(harness.scratch), **names, **facts)


def _roomier_target(harness: Harness, kernel: Kernel, fault: KernelFault) -> str | None:
    """Another GPU that holds a launch which is too large for this one. What it needs differs from one to the next."""
    failure = fault.failure
    if failure.code != "out-of-resources" or failure.got is None or not failure.case:
        return None
    others = [chip for chip in CHIPS.values() if chip.target not in (f"sm_{harness.device.capability}", "gfx942")]
    for chip in sorted(others, key=lambda chip: -chip.shared_bytes)[:_MOST_TARGETS]:
        with contextlib.suppress(KernelFault), harness.kernel(kernel, "compile", chip=chip) as compiler:
            if harness.compile(compiler, Case.model_validate(failure.case), chip.target):
                return chip.target
    return None
