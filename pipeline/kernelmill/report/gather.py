"""Reads the records that a plan calls for, as far as they exist."""

from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any, TypeVar

from kernelmill.benchmark.ranking import Cost, costs_of
from kernelmill.errors import KernelmillError
from kernelmill.failures import KINDS
from kernelmill.records.base import Record
from kernelmill.records.listing import Listing
from kernelmill.records.measurement import CompiledKernel, Timing
from kernelmill.records.op import BaselinesRecord, LateFailure, SelectRecord, SpecRecord
from kernelmill.records.summary import VersionSummary
from kernelmill.records.targets import TargetsRecord
from kernelmill.records.tuning import Config, Tuning
from kernelmill.records.version import (
    RECORD_OF,
    SNAPSHOT,
    BenchmarkRecord,
    TuneRecord,
    ValidateRecord,
    VersionRecord,
    WriteRecord,
)
from kernelmill.workspace.layout import fault_of, targets_of
from kernelmill.workspace.plan import OpPlan, VersionPlan

Found = TypeVar("Found", bound=Record)


@dataclass(frozen=True)
class VersionResults:
    plan: VersionPlan
    records: dict[str, VersionRecord]  # by stage
    same_as: str | None
    retimed: dict[int, Timing]
    late_failure: LateFailure | None
    targets: TargetsRecord | None = None

    @cached_property
    def summary(self) -> VersionSummary:
        found = self._outcome()
        scratch = sorted({tensor for record in self.records.values() for tensor in record.scratch})
        topic = found.help or (KINDS[found.verdict].topic if found.verdict in KINDS else None)
        judged = self.records.get("validate")
        forward_only = isinstance(judged, ValidateRecord) and judged.coverage and judged.coverage.forward_only
        return found.model_copy(update={"help": topic, "scratch": scratch, "forward_only": bool(forward_only)})

    def with_backward(self, selection: SelectRecord | None) -> "VersionResults | None":
        """With the records of both passes together in place of the forward ones."""
        if not (self.benchmark and self.benchmark.backward):
            return None
        records = self.records | {"benchmark": self.benchmark.backward}
        if isinstance(judged := records["validate"], ValidateRecord) and judged.coverage:
            records["validate"] = judged.model_copy(update={"coverage": judged.coverage.backward})
        if isinstance(tuned := records.get("tune"), TuneRecord):
            records["tune"] = tuned.model_copy(update={"tuning": tuned.tuning.backward or Tuning()})
        return replace(
            self, records=records, retimed=selection.head_to_head.get(self.plan.name, {}) if selection else {}
        )

    def _outcome(self) -> VersionSummary:
        written = self.records.get("write")
        note = self.plan.note or (written.title if isinstance(written, WriteRecord) else "")
        sha256 = written.sha256 if isinstance(written, WriteRecord) else None
        known = VersionSummary(verdict="passed", stage="benchmark", note=note, same_as=self.same_as, sha256=sha256)
        for stage in self.plan.records:
            record = self.records.get(stage)
            # A skip after stages that passed is left from before they were judged again.
            if record is None or record.outcome == "skipped":
                return known.model_copy(update={"verdict": None, "stage": stage, "reason": f"{stage} has not run"})
            if not record.passed:
                return known.model_copy(update=outcome_of(record))
        if late := self.late_failure:
            told = {"reason": late.reason, "failure": late.failure, "help": late.failure and late.failure.topic()}
            return known.model_copy(update={"stage": "select", "verdict": late.verdict, **told})
        return known

    @property
    def benchmark(self) -> BenchmarkRecord | None:
        """Only if the version passed."""
        record = self.records.get("benchmark")
        return record if isinstance(record, BenchmarkRecord) and self.summary.verdict == "passed" else None

    @property
    def timings(self) -> dict[int, Timing]:
        return self.benchmark.timings | self.retimed if self.benchmark else {}

    @property
    def configs(self) -> dict[int, Config]:
        """By workload, those that it was timed with in place of its default."""
        tuned = self.records.get("tune")
        if not (self.benchmark and isinstance(tuned, TuneRecord) and tuned.passed):
            return {}
        return {index: tuned.tuning.configs[at] for index, at in self.benchmark.configs.items()}

    @property
    def compiled(self) -> dict[int, list[CompiledKernel]]:
        """By workload."""
        if not self.benchmark:
            return {}
        return self.benchmark.compiled or {index: counted.compiled for index, counted in self.benchmark.traffic.items()}

    def listing(self, kernel: CompiledKernel) -> Listing | None:
        return Listing.read(self.plan.records["benchmark"], kernel.key) if kernel.key else None

    @cached_property
    def costs(self) -> dict[int, Cost]:
        return costs_of(self.benchmark, self.retimed) if self.benchmark else {}

    @property
    def source(self) -> str:
        return self.plan.records["write"].with_name(SNAPSHOT).read_text(encoding="utf-8-sig", errors="replace")


@dataclass(frozen=True)
class OpResults:
    plan: OpPlan
    versions: dict[str, VersionResults]
    baselines: BaselinesRecord | None
    selection: SelectRecord | None
    faults: list[str]

    @cached_property
    def with_backward(self) -> "OpResults":
        """Of the versions that have passed with a backward pass, for both passes together."""
        selection = self.selection and self.selection.backward
        versions = {name: both for name, own in self.versions.items() if (both := own.with_backward(selection))}
        baselines = _as_last_timed(self.baselines and self.baselines.backward, selection)
        return OpResults(self.plan, versions, baselines, selection, [])


def _as_last_timed(baselines: BaselinesRecord | None, selection: SelectRecord | None) -> BaselinesRecord | None:
    if not (baselines and selection and selection.baselines):
        return baselines
    timings = {name: found for name, found in selection.baselines.items() if name not in selection.absent}
    return baselines.model_copy(update={"timings": timings, "absent": baselines.absent | selection.absent})


def outcome_of(record: VersionRecord) -> dict[str, Any]:
    """The fields of a VersionSummary that the deciding record has."""
    told = {name: value for name, value in record if name in ("reason", "failure", "help", "hints", "repro")}
    return {"verdict": record.outcome, "stage": record.stage, **told}


def read_if_whole(kind: type[Found], path: Path, faults: list[str]) -> Found | None:
    """A record; or None, with the reason among the faults if its job failed or its file is damaged."""
    try:
        if record := kind.read_if_present(path):
            return record
        if fault_of(path).exists():
            faults.append(fault_of(path).read_text())
    except KernelmillError as error:
        faults.append(str(error))
    return None


def gather(plan: OpPlan) -> OpResults:
    faults: list[str] = []
    read_if_whole(SpecRecord, plan.records["spec"], faults)
    baselines = read_if_whole(BaselinesRecord, plan.records["baselines"], faults)
    selection = read_if_whole(SelectRecord, plan.records["select"], faults)
    versions = {}
    first_with: dict[str, str] = {}
    for version in plan.versions:
        read = {stage: read_if_whole(RECORD_OF[stage], path, faults) for stage, path in version.records.items()}
        written = read["write"]
        structure = written.structure if isinstance(written, WriteRecord) else None
        original = first_with.setdefault(structure, version.name) if structure else version.name
        versions[version.name] = VersionResults(
            plan=version,
            records={stage: record for stage, record in read.items() if record},
            same_as=original if original != version.name else None,
            retimed=selection.head_to_head.get(version.name, {}) if selection else {},
            late_failure=selection.failures.get(version.name) if selection else None,
            targets=read_if_whole(TargetsRecord, targets_of(version.records["write"]), faults),
        )
    return OpResults(plan, versions, _as_last_timed(baselines, selection), selection, list(dict.fromkeys(faults)))
