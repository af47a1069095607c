"""Sets damaged files aside before a run, so that it makes them again."""

from collections.abc import Iterator
from pathlib import Path

from kernelmill.errors import DamagedRecord
from kernelmill.files import digest
from kernelmill.records.base import Record
from kernelmill.records.environment import EnvironmentRecord
from kernelmill.records.night import OpNight
from kernelmill.records.op import BaselinesRecord, SelectRecord, SpecRecord
from kernelmill.records.targets import TargetsRecord
from kernelmill.records.version import RECORD_OF, SNAPSHOT, KeptCase
from kernelmill.workspace.layout import targets_of
from kernelmill.workspace.plan import Plan

_OP_RECORDS: dict[str, type[Record]] = {"spec": SpecRecord, "baselines": BaselinesRecord, "select": SelectRecord}


def repair(plan: Plan, night: str | None = None) -> list[Path]:
    """Returns the records that it has set aside. One in a newer format is an error, and stays."""
    damaged = [path for path, kind in _records(plan, night) if _is_damaged(path, kind)]
    for op in plan.ops.values():
        for version in op.versions:
            written = version.records["write"]
            snapshot = written.with_name(SNAPSHOT)
            is_whole = snapshot.exists() and digest(snapshot.read_bytes()) == version.content
            if written.exists() and not is_whole and written not in damaged:
                damaged.append(written)
    for path in damaged:
        path.replace(path.with_suffix(".damaged"))
    return damaged


def _records(plan: Plan, night: str | None) -> Iterator[tuple[Path, type[Record]]]:
    yield plan.environment, EnvironmentRecord
    for op in plan.ops.values():
        yield from ((path, _OP_RECORDS[stage]) for stage, path in op.records.items())
        yield from ((path, KeptCase) for path in plan.layout.kept_cases(op.name).glob("*.json"))
        yield from ((path, RECORD_OF[stage]) for version in op.versions for stage, path in version.records.items())
        yield from ((targets_of(version.records["write"]), TargetsRecord) for version in op.versions)
        if night:
            yield plan.comparison(op.name, night), OpNight


def _is_damaged(path: Path, kind: type[Record]) -> bool:
    try:
        kind.read_if_present(path)
    except DamagedRecord:
        return True
    return False
