"""Makes a version's records due again: after a failure that a loaded machine may have caused, or on request."""

import contextlib
from collections.abc import Iterable
from pathlib import Path

from kernelmill.errors import KernelmillError
from kernelmill.records.op import SelectRecord
from kernelmill.records.version import RECORD_OF
from kernelmill.workspace.plan import OpPlan, VersionPlan


def retry_transient(op: OpPlan, versions: Iterable[VersionPlan]) -> list[str]:
    """Once for each version: a second such failure stands. Returns the names of those that are due again."""
    selection = SelectRecord.read_if_present(op.records["select"])
    late = {name for name, failure in selection.failures.items() if failure.transient} if selection else set()
    due = []
    for version in versions:
        stage = _transient_stage(version) or ("benchmark" if version.name in late else None)
        if stage and not _marker(version).exists():
            _marker(version).touch()
            _forget(op, version, stage)
            due.append(version.name)
        elif selection and not stage:
            _marker(version).unlink(missing_ok=True)
    return due


def judge_again(op: OpPlan, version: VersionPlan) -> None:
    """Whatever its verdict. The cases that it has failed are kept, and are tried first."""
    _forget(op, version, "run")


def _forget(op: OpPlan, version: VersionPlan, first: str) -> None:
    stages = list(version.records)
    for path in op.records["select"], *(version.records[stage] for stage in reversed(stages[stages.index(first) :])):
        path.unlink(missing_ok=True)


def _transient_stage(version: VersionPlan) -> str | None:
    for stage, path in version.records.items():
        with contextlib.suppress(KernelmillError):
            if (record := RECORD_OF[stage].read_if_present(path)) and record.transient:
                return stage
    return None


def _marker(version: VersionPlan) -> Path:
    return version.records["write"].with_name("retried")
