"""What the stages that call a kernel have in common: skipping after a failure, and turning a fault into a record."""

import functools
import shutil
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

from triton import knobs

from kernelmill.errors import KernelFault, MachineFault
from kernelmill.judge.rig import Rig, Subject
from kernelmill.process.address import private_folder
from kernelmill.records.op import SpecRecord
from kernelmill.records.version import VersionRecord
from kernelmill.stages.job import Job
from kernelmill.workspace.layout import SNAPSHOT

Made = TypeVar("Made", bound=VersionRecord)
Value = TypeVar("Value")
Facts = dict[str, Any]

_LEAST_FREE = 2**24


def rig_for(job: Job) -> Rig:
    assert job.spec
    return Rig(job.environment, SpecRecord.read(job.spec))


def subject_of(version: str, beside: Path) -> Subject:
    """`beside` is any record of that version."""
    return Subject(f"{version}.py", beside.with_name(SNAPSHOT).read_bytes())


def decide(job: Job, previous: VersionRecord, kind: type[Made], work: Callable[[Rig, Facts], None]) -> Made:
    """`work` raises KernelFault or returns. What it has put in the facts by then goes into the record."""
    record = functools.partial(kind, op=previous.op, version=previous.version)
    if not previous.passed:
        reason = previous.reason if previous.outcome == "skipped" else f"{previous.outcome} at {previous.stage}"
        return record(outcome="skipped", reason=reason)
    rig, facts = rig_for(job), Facts()

    def attempt() -> None:
        facts.clear()
        work(rig, facts)

    try:
        beyond_doubt(rig, attempt)
    except KernelFault as fault:
        return record(outcome=fault.verdict, reason=fault.reason, detail=fault.detail, doubtful=fault.doubtful, **facts)
    return record(outcome="passed", scratch=sorted(rig.scratch), **facts)


def beyond_doubt(rig: Rig, work: Callable[[], Value]) -> Value:
    """Repeats, with the device to itself, work that failed in a way that a busy machine could explain."""
    try:
        return work()
    except KernelFault as fault:
        with rig.device.lock.shared():
            rig.device.synchronize()  # raises if the device itself is gone, and then there is no verdict
        if fault.verdict == "crashed":
            _demand_room()
        if not fault.doubtful:
            raise
        print(f"{fault.reason}; trying once more, alone")
    with rig.device.lock.exclusive():
        return work()


def _demand_room() -> None:
    """A compiler that runs out of disk fails in words of its own, like one that refuses the kernel."""
    for folder in Path(knobs.cache.dir), Path(tempfile.gettempdir()), private_folder():
        if folder.exists() and shutil.disk_usage(folder).free < _LEAST_FREE:
            raise MachineFault(f"No space left on the disk of {folder}")
