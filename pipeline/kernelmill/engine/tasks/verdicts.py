"""Turns what a task has found, or the fault that ended it, into a record."""

from collections.abc import Callable
from typing import Any, TypeVar

from kernelmill.errors import KernelFault
from kernelmill.records.version import VersionRecord
from kernelmill.spec.kernel import Kernel
from kernelmill.verify.harness import Harness
from kernelmill.verify.retry import retrying_alone

Made = TypeVar("Made", bound=VersionRecord)
Facts = dict[str, Any]


def decide(harness: Harness, kernel: Kernel, kind: type[Made], work: Callable[[Facts], None]) -> Made:
    """`work` raises KernelFault or returns. What it has put in the facts by then goes into the record."""
    facts, names = Facts(), {"op": harness.spec.op, "version": kernel.version}

    def attempt() -> None:
        facts.clear()
        work(facts)

    try:
        retrying_alone(harness, attempt)
    except KernelFault as fault:
        return kind.rejecting(fault, **names, **facts)
    return kind(outcome="passed", scratch=sorted(harness.scratch), **names, **facts)
