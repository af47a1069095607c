"""What a stage is given, and what is written down around it."""

import contextlib
import json
import re
import time
from collections.abc import Callable
from datetime import UTC, datetime
from functools import cached_property
from pathlib import Path
from typing import NoReturn
from urllib.parse import unquote

from kernelmill.errors import KernelmillError, SpecError
from kernelmill.files import append_line, write_atomically
from kernelmill.model import Model
from kernelmill.records.base import Record
from kernelmill.records.dependencies import Dependencies, Dependency
from kernelmill.records.environment import EnvironmentRecord
from kernelmill.records.op import State
from kernelmill.records.version import RECORD_OF, VersionRecord
from kernelmill.spec.model import REFERENCE_FILE
from kernelmill.workspace.layout import SPECS, Layout, dependencies_of, fault_of
from kernelmill.workspace.plan import OpPlan, VersionPlan, plan_op, spec_path
from kernelmill.workspace.settings import Settings
from kernelmill.workspace.turn import note_failure


class Job(Model):
    stage: str
    settings: Settings
    output: Path
    op: str | None = None
    spec: Path | None = None  # the op's snapshot
    after: list[Path] = []  # the records that it builds on

    @property
    def layout(self) -> Layout:
        return Layout(self.settings.device)

    @property
    def version(self) -> str | None:
        return unquote(self.output.parents[1].name) if self.stage in (*RECORD_OF, "targets") else None

    @cached_property
    def environment(self) -> EnvironmentRecord:
        return EnvironmentRecord.read(self.layout.environment(self.settings.key))

    def plan(self) -> OpPlan:
        """What the op's folder holds at this moment."""
        assert self.op
        return plan_op(self.layout, self.settings.key, self.op)

    def planned_version(self) -> VersionPlan:
        for version in self.plan().versions:
            if self.output in version.records.values():
                return version
        raise self.changed()

    def changed(self) -> KernelmillError:
        return KernelmillError(f"specs/{self.op} changed during the run: run again to judge what it holds now")


Stage = Callable[[Job], tuple[Record, str]]  # its record, and the result in a few words


def perform(job: Job, stage: Stage, loaded: Callable[[], list[Dependency]] = list) -> str:
    """Runs the stage, stores its record and adds a line to the journal. Returns a line for the terminal."""
    started, before = time.monotonic(), _state(job)
    try:
        record, result = stage(job)
        if entries := loaded():
            Dependencies(entries=entries).write(dependencies_of(job.output))
        record.write(job.output)
    except Exception as error:
        message = message_of(error)
        with contextlib.suppress(OSError):  # a full disk may be the fault
            write_atomically(fault_of(job.output), message)
            _journal(job, before, f"failed: {message}", time.monotonic() - started)
        raise
    fault_of(job.output).unlink(missing_ok=True)
    seconds = time.monotonic() - started
    _journal(job, before, result, seconds)
    if isinstance(record, VersionRecord) and record.help:
        result += f"\n  Read: kernelmill explain {record.help}"
    return f"{' '.join(filter(None, (job.op, job.version, job.stage)))} ({seconds:.1f} s): {result}"


def reference_timeout(job: Job, log: str) -> SpecError:
    """`log` ends with the judge's stack, the innermost frame first."""
    assert job.op
    file, limit_s = SPECS / job.op / REFERENCE_FILE, job.settings.reference_timeout_s
    line = re.search(rf'{REFERENCE_FILE}", line (\d+)', log.rpartition("Stack (")[2])
    place = f"{file}:{line[1]}" if line else file if file.exists() else spec_path(job.op)
    return SpecError(
        f"{place}: the reference did not return in {limit_s:g} s. If it is only slow, give a larger --config timeout"
    )


def fail_for_good(job: Job, error: KernelmillError) -> NoReturn:
    """For a failure that takes long, and that Snakemake's retries would only repeat."""
    write_atomically(fault_of(job.output), str(error))
    _journal(job, _state(job), f"failed: {error}", job.settings.reference_timeout_s)
    note_failure(job.output, str(error))
    raise error from None


def message_of(error: Exception) -> str:
    return str(error) if isinstance(error, KernelmillError) else f"{type(error).__name__}: {error}"


def _state(job: Job) -> State | None:
    try:
        return job.plan().state if job.op else None
    except SpecError:
        return "start"


def _journal(job: Job, before: State | None, result: str, seconds: float) -> None:
    line = {
        "time": datetime.now(UTC).isoformat(timespec="milliseconds"),
        "stage": job.stage,
        "op": job.op,
        "version": job.version,
        "state_before": before,
        "state_after": _state(job),
        "arguments": job.model_dump(mode="json", exclude={"stage"}, exclude_defaults=True),
        "result": result,
        "seconds": round(seconds, 2),
    }
    append_line(job.layout.journal, json.dumps(line))
