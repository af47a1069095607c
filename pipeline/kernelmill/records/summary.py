"""summary.json. Other programs read it: add keys freely, change none."""

from pydantic import JsonValue

from kernelmill.model import Model, StoredFailure
from kernelmill.records.base import Record
from kernelmill.records.environment import Ceilings, Platform
from kernelmill.records.measurement import Bound, Spread, Timer, TimingWarning
from kernelmill.records.op import Basis, State
from kernelmill.records.tuning import Config
from kernelmill.records.version import Verdict


class Finding(Model):
    """Why a version that passed is not faster, or that it cannot be."""

    kind: str
    evidence: str  # a sentence or two, with the figures
    topic: str  # of `kernelmill explain`
    line: int | None = None  # of the kernel file
    workloads: list[int] = []  # those that show it, counted from 0; the evidence is from the first


class VersionSummary(Model):
    verdict: Verdict | None  # None while records are missing
    stage: str  # the stage that decided, or the next one to run
    reason: str | None = None
    failure: StoredFailure | None = None  # the same as data
    hints: list[str] = []
    repro: str | None = None
    help: str | None = None  # a topic of `kernelmill explain`
    note: str = ""
    same_as: str | None = None
    sha256: str | None = None  # of the file
    scratch: list[str] = []  # the tensors that it keeps between calls, such as "int32[528]"
    findings: list[Finding] = []  # the weightiest first
    forward_only: bool = False  # it has passed without the backward pass that the spec's `gradients` ask for


class TimeSummary(Spread):
    timer: Timer
    host_us: float
    extra_bytes: int | None
    doubts: list[TimingWarning]


class WorkloadSummary(Model):
    axes: dict[str, JsonValue]
    dtype: str
    layouts: dict[str, str] = {}  # by input; left out: dense
    values: dict[str, str] = {}  # by input: the end of its range that it is held at
    weight: float
    best: str | None = None
    tied: list[str] = []  # with `best`
    floor_us: float | None = None
    bound: Bound | None = None
    bytes: int | None = None
    flops: int | None = None
    baselines_us: dict[str, float] = {}
    versions_us: dict[str, float] = {}
    baselines_times: dict[str, TimeSummary] = {}  # what lies behind those medians
    versions_times: dict[str, TimeSummary] = {}
    speedups: dict[str, float] = {}  # of `best`, by baseline
    versions_configs: dict[str, Config] = {}  # of those that were not timed with their default
    versions_traffic: dict[str, float] = {}  # without a GPU: bytes moved over the least possible
    peak_bytes: dict[str, int] = {}  # by version or baseline: the most memory that a call holds beyond its inputs
    backward: "WorkloadSummary | None" = None  # the same for both passes together


class BackwardSummary(Model):
    """For both passes together, among the versions that have both."""

    best: str | None = None
    tied: list[str] = []
    speedups: dict[str, float] = {}
    absent_baselines: dict[str, str] = {}
    inexact_baselines: dict[str, str] = {}


class OpSummary(Model):
    state: State
    best: str | None = None
    tied: list[str] = []  # with `best`
    basis: Basis | None = None
    missing: str | None = None
    error: str | None = None  # a broken spec or a failed job
    speedups: dict[str, float] = {}  # of `best`, by baseline: the weighted geometric mean over the workloads
    absent_baselines: dict[str, str] = {}  # with the reason
    inexact_baselines: dict[str, str] = {}
    allow_torch: list[str] = []
    settings: str | None = None  # those of its results, if they are not the rest of the summary's
    versions: dict[str, VersionSummary] = {}
    workloads: list[WorkloadSummary] = []
    backward: BackwardSummary | None = None  # if its spec has `gradients`

    @property
    def with_backward(self) -> "OpSummary | None":
        """The same, with the figures of both passes in place of the forward ones."""
        if not self.backward:
            return None
        versions = {name: v for name, v in self.versions.items() if v.verdict == "passed" and not v.forward_only}
        workloads = [entry.backward for entry in self.workloads if entry.backward]
        return self.model_copy(
            update={**dict(self.backward), "versions": versions, "workloads": workloads, "backward": None}
        )

    @property
    def unranked(self) -> list[WorkloadSummary]:
        """Those that no version was timed on, for want of memory on the GPU."""
        return [entry for entry in self.workloads if self.best and self.basis == "time" and not entry.versions_us]

    @property
    def has_doubts(self) -> bool:
        entries = [*self.workloads, *(entry.backward for entry in self.workloads if entry.backward)]
        tables = [table for entry in entries for table in (entry.versions_times, entry.baselines_times)]
        return any(time.doubts for table in tables for time in table.values())

    @property
    def best_has_doubts(self) -> bool:
        """In the times behind its speed-ups, and its workloads': a loser's time is in none of them."""
        for entry in self.workloads:
            bests = [time for name, time in entry.versions_times.items() if name in (self.best, entry.best)]
            if any(time.doubts for time in (*bests, *entry.baselines_times.values())):
                return True
        return False


class Summary(Record):
    device: str
    platform: Platform | None
    ceilings: Ceilings | None
    timer: Timer | None = None
    without_cupti: str | None = None
    error: str | None = None  # why the environment could not be probed
    ops: dict[str, OpSummary]

    @property
    def is_timed(self) -> bool:
        """Times from earlier runs are still there when the GPU could not be probed."""
        return bool(self.ceilings) or any(entry.versions_us for op in self.ops.values() for entry in op.workloads)
