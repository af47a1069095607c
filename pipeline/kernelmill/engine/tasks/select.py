"""Times the leaders and the baselines again in turns, and names the best once an op has enough distinct versions."""

from collections.abc import Sequence

from kernelmill.benchmark.comparison import Contender
from kernelmill.benchmark.contenders import baseline_contender, time_together, version_contender
from kernelmill.benchmark.ranking import Costs, costs_of, front_among, leaders, rank, scores
from kernelmill.engine.tasks.baselines import why_absent
from kernelmill.engine.values import Version
from kernelmill.files import digest
from kernelmill.records.measurement import Timing
from kernelmill.records.op import VERSIONS_NEEDED, BaselinesRecord, LateFailure, SelectRecord, State
from kernelmill.records.version import WriteRecord
from kernelmill.verify.harness import Harness

Timings = dict[str, dict[int, Timing]]


def select_best(
    harness: Harness,
    entrants: Sequence[Version],
    baselines: BaselinesRecord,
    last: SelectRecord | None,
    best: str | None,
) -> SelectRecord:
    """`best` is the best so far. A version that fails in either comparison is in neither ranking."""
    forward, backward = _Final(harness, last, entrants, best), None
    forward.hold(baselines)
    if baselines.backward:
        both = [version for entrant in entrants if (version := entrant.with_backward)]
        earlier = last and last.backward
        backward = _Final(harness.with_backward(), earlier, both, earlier.best if earlier else None)
        while True:
            backward.drop_those_of(forward)
            backward.hold(baselines.backward)
            if not forward.drop_those_of(backward):
                break
            forward.hold(baselines)
    record = forward.record(_missing(entrants, any_passed=bool(forward.costs)), "write" if entrants else "start")
    if backward:
        missing = record.missing or (None if backward.costs else "needs a version with a backward pass")
        record = record.model_copy(update={"backward": backward.record(missing, "write")})
    return record


class _Final:
    """The versions that passed, and what comes of timing them again."""

    def __init__(
        self, harness: Harness, last: SelectRecord | None, entrants: Sequence[Version], best: str | None
    ) -> None:
        self._harness, self._last = harness, last
        entrants = sorted(
            entrants, key=lambda entrant: _precedence(entrant, best if harness.device.has_clock else None)
        )
        self._field = {entrant.benchmark.version: entrant for entrant in entrants if entrant.benchmark.passed}
        self.weights = [workload.weight for workload in harness.spec.workloads]
        self.leaders: list[str] = []
        self.retimed: Timings = {}
        self.baselines: Timings = {}
        self.absent: dict[str, str] = {}
        self.failures: dict[str, LateFailure] = {}
        self.key: str | None = None

    @property
    def costs(self) -> Costs:
        return {name: costs_of(entrant.benchmark, self.retimed.get(name, {})) for name, entrant in self._field.items()}

    def record(self, missing: str | None, unfinished: State) -> SelectRecord:
        ranking = rank(self.costs, self.weights, self.leaders)
        return SelectRecord(
            op=self._harness.spec.op,
            state=unfinished if missing else "end",
            basis="time" if self._harness.device.has_clock else "traffic",
            best=None if missing else ranking[0],
            ranking=ranking,
            tied=front_among(scores(self.costs, self.weights), self.leaders)[1:],
            leaders=self.leaders,
            missing=missing,
            head_to_head=self.retimed,
            baselines=self.baselines,
            absent=self.absent,
            failures=self.failures,
            contest=self.key,
        )

    def drop_those_of(self, other: "_Final") -> bool:
        """Returns whether any version that has failed there was still here."""
        failed = other.failures.keys() & self._field.keys()
        for name in failed:
            self._drop(name, other.failures[name])
        return bool(failed)

    def hold(self, earlier: BaselinesRecord) -> None:
        if not self._harness.device.has_clock:
            return
        for name, entrant in list(self._field.items()):
            failure = self._last.failures.get(name) if self._last else None
            if failure and failure.benchmark == entrant.identity:  # or a rare fault would pass on a later try
                self._drop(name, failure)
            elif not all(map(self._harness.can_compare, entrant.benchmark.timings.values())):
                self._time([self._contender(name)])
        while self._field and not self.key:
            chosen = leaders(self.costs, self.weights)
            key = digest(str(earlier.created), *sorted(self._field[name].identity for name in chosen))
            if not self._reuse(key, chosen):
                peers = [  # the `baselines` rule has judged them
                    baseline_contender(self._harness, name, at, is_judged=False) for name, at in earlier.timings.items()
                ]
                self._time([*map(self._contender, chosen), *(peer for peer in peers if peer.name not in self.absent)])
            if self.failures.keys().isdisjoint(chosen):  # else the next in line moves up
                self.key, self.leaders = key, chosen

    def _contender(self, name: str) -> Contender:
        entrant = self._field[name]
        timed = entrant.benchmark
        return version_contender(self._harness, entrant.kernel, timed.timings, timed.configs)

    def _time(self, contenders: list[Contender]) -> None:
        time_together(self._harness, contenders)
        for contender in contenders:
            name, fault = contender.name, contender.fault
            if contender.is_baseline:
                self.baselines[name] = contender.timings
                self.absent |= {name: why_absent(fault)} if fault else {}
            elif fault:
                self._drop(
                    name,
                    LateFailure(
                        verdict=fault.verdict, reason=fault.reason, failure=fault.failure, transient=fault.transient
                    ),
                )
            else:
                self.retimed[name] = contender.timings

    def _drop(self, name: str, failure: LateFailure) -> None:
        self.failures[name] = failure.model_copy(update={"benchmark": self._field.pop(name).identity})
        self.retimed.pop(name, None)
        if name in self.leaders:
            self.key, self.leaders = None, []

    def _reuse(self, key: str, chosen: list[str]) -> bool:
        """A new version that is not among the leaders leaves their last comparison standing."""
        last = self._last
        if not last or last.contest != key:
            return False
        retimed = {name: last.head_to_head[name] for name in chosen}
        if not all(self._harness.can_compare(timing) for timings in retimed.values() for timing in timings.values()):
            return False
        self.retimed |= retimed
        self.baselines, self.absent = dict(last.baselines), dict(last.absent)
        return True


def _precedence(entrant: Version, holder: str | None) -> tuple[bool, int, int]:
    """Who wins a tie: the holder; without a GPU, fewer spilled bytes, then fewer launches; then the earlier version."""
    traffic = entrant.benchmark.traffic.values()
    spilled = sum(kernel.spilled_bytes for counted in traffic for kernel in counted.compiled)
    return entrant.benchmark.version != holder, spilled, sum(counted.launches for counted in traffic)


def _missing(entrants: Sequence[Version], *, any_passed: bool) -> str | None:
    written = [entrant.records["write"] for entrant in entrants if entrant.records["run"].passed]
    distinct = len({record.structure for record in written if isinstance(record, WriteRecord)})
    needs = []
    if (more := VERSIONS_NEEDED - distinct) > 0:
        versions = "version that runs" if more == 1 else "versions that run"
        needs.append(f"{more} more distinct {versions} (it has {distinct} of {VERSIONS_NEEDED})")
    if entrants and not any_passed:
        needs.append("a version that passes")
    return f"needs {' and '.join(needs)}" if needs else None
