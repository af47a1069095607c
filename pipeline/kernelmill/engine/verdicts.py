"""What the stages that call a kernel have in common: skipping after a failure, and turning a fault into a record."""

import functools
import shutil
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

from triton import knobs

from kernelmill.engine.job import Job
from kernelmill.errors import KernelFault, MachineFault
from kernelmill.execution.process.address import private_folder
from kernelmill.records.op import SpecRecord
from kernelmill.records.version import VersionRecord
from kernelmill.verify.harness import Harness, Kernel
from kernelmill.workspace.layout import SNAPSHOT

Made = TypeVar("Made", bound=VersionRecord)
Value = TypeVar("Value")
Facts = dict[str, Any]

_LEAST_FREE = 2**24


def harness_for(job: Job) -> Harness:
    assert job.spec
    return Harness(job.environment, SpecRecord.read(job.spec))


def kernel_of(version: str, beside: Path) -> Kernel:
    """`beside` is any record of that version."""
    return Kernel(f"{version}.py", beside.with_name(SNAPSHOT).read_bytes())


def decide(job: Job, previous: VersionRecord, kind: type[Made], work: Callable[[Harness, Facts], None]) -> Made:
    """`work` raises KernelFault or returns. What it has put in the facts by then goes into the record."""
    record = functools.partial(kind, op=previous.op, version=previous.version)
    if not previous.passed:
        reason = previous.reason if previous.outcome == "skipped" else f"{previous.outcome} at {previous.stage}"
        return record(outcome="skipped", reason=reason)
    harness, facts = harness_for(job), Facts()

    def attempt() -> None:
        facts.clear()
        work(harness, facts)

    try:
        retrying_alone(harness, attempt)
    except KernelFault as fault:
        return record(
            outcome=fault.verdict, reason=fault.reason, detail=fault.detail, transient=fault.transient, **facts
        )
    return record(outcome="passed", scratch=sorted(harness.scratch), **facts)


def retrying_alone(harness: Harness, work: Callable[[], Value]) -> Value:
    """Repeats, with the device to itself, work that failed in a way that a busy machine could explain."""
    try:
        return work()
    except KernelFault as fault:
        with harness.device.lock.shared():
            harness.device.synchronize()  # raises if the device itself is gone, and then there is no verdict
        if fault.verdict == "crashed":
            _demand_room()
        if not fault.transient:
            raise
        print(f"{fault.reason}; trying once more, alone")
    with harness.device.lock.exclusive():
        return work()


def _demand_room() -> None:
    """A compiler that runs out of disk fails in words of its own, like one that refuses the kernel."""
    for folder in Path(knobs.cache.dir), Path(tempfile.gettempdir()), private_folder():
        if folder.exists() and shutil.disk_usage(folder).free < _LEAST_FREE:
            raise MachineFault(f"No space left on the disk of {folder}")
