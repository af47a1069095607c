"""What a check has found."""

import shlex
from dataclasses import dataclass, field, replace
from typing import Any, Self

from kernelmill.api.call import UsersCall
from kernelmill.authoring.figures import Figures
from kernelmill.failures import Failure
from kernelmill.records.op import BaselinesRecord
from kernelmill.records.version import BenchmarkRecord, ValidateRecord, Verdict, VersionRecord

_LONGEST_DETAIL = 1200


@dataclass(frozen=True, repr=False)
class Result:
    """It is true if the kernel passed, and prints as a report."""

    name: str
    verdict: Verdict
    reason: str
    failure: Failure | None = None
    hints: list[str] = field(default_factory=list)  # what the failure depends on
    detail: str = ""  # the traceback of a crash
    seed: int | None = None
    cases: int = 0
    not_covered: list[str] = field(default_factory=list)
    remarks: list[str] = field(default_factory=list)  # what a `spec` would settle
    spec: dict[str, Any] = field(default_factory=dict)  # the one that settles them
    workloads: list[Figures] = field(default_factory=list)  # from `bench`, like the next two
    time_us: float | None = None  # on the first workload; None without a GPU
    baselines_us: dict[str, float] = field(default_factory=dict)
    backward_us: float | None = None  # likewise for both passes together, like the next
    backward_baselines_us: dict[str, float] = field(default_factory=dict)
    test: str = ""  # the pytest node that asked

    @classmethod
    def of(cls, call: UsersCall, judged: ValidateRecord, test: str) -> Self:
        known = cls(call.name, "passed", "", hints=judged.hints, seed=judged.seed, test=test)
        if not (coverage := judged.coverage):
            case = judged.failing_case
            spec = call.spec_without(case) if case else {}
            remark = f"If the kernel is not meant for such a call, have it assert that, or give spec={spec!r}"
            legend = [call.legend] * bool(case and len(case.axes) > 2)
            return replace(known._rejected(judged), spec=spec, remarks=[remark] * bool(spec) + legend)
        passes = [coverage, *filter(None, [coverage.backward])]
        refusals = [refusal for each in passes for refusal in each.refusals]
        spec = _joined([each.narrower_spec for each in passes])
        remarks = [f"Not covered: {refusal}" for refusal in refusals]
        remarks += [f"Torch does some of the arithmetic: {', '.join(spec.get('allow_torch', ()))}."] * (
            "allow_torch" in spec
        )
        remarks += [f"To state that, give spec={spec!r}"] * bool(spec)
        remarks += [call.legend] * ("axes" in spec and len(coverage.sizes) > 2)
        return replace(
            known,
            reason=f"right on {coverage.in_words}, at up to {coverage.most_elements:,} elements in an input",
            cases=sum(each.cases for each in passes),
            not_covered=list(
                dict.fromkeys([*refusals, *call.notes, *(gap for each in passes for gap in each.not_covered)])
            ),
            remarks=[*call.notes, *remarks],
            spec=spec,
        )

    @property
    def passed(self) -> bool:
        return self.verdict == "passed"

    @property
    def speedups(self) -> dict[str, float]:
        """Over each baseline, on the first workload."""
        return self.workloads[0].speedups if self.workloads else {}

    def with_times(self, own: BenchmarkRecord, peers: BaselinesRecord | None, figures: list[Figures]) -> Self:
        if not (own.passed and peers):
            return self._rejected(own)
        timed = replace(self, workloads=figures, time_us=figures[0].us, baselines_us=_first_times(peers))
        if not (own.backward and peers.backward):
            return timed
        both = figures[len(figures) // 2]
        return replace(timed, backward_us=both.us, backward_baselines_us=_first_times(peers.backward))

    def _rejected(self, record: VersionRecord) -> Self:
        assert record.outcome != "skipped" and record.reason
        return replace(self, verdict=record.outcome, reason=record.reason, failure=record.failure, detail=record.detail)

    def __bool__(self) -> bool:
        return self.passed

    def __repr__(self) -> str:
        trail = self.detail.strip()[-_LONGEST_DETAIL:].splitlines() if self.verdict == "crashed" else []
        lines = [*self.hints, *trail, *(figures.in_words for figures in self.workloads), *self.remarks]
        if self.workloads and self.time_us is None:
            lines.append("Times need a GPU.")
        if not self.passed:
            pytest = f"pytest {shlex.quote(self.test)} --kernelmill-seed={self.seed}"
            lines.append(f"Repeat: {pytest}" if self.test else f"Repeat it with seed={self.seed}")
        return "\n  ".join([f"{self.name}: {self.verdict}. {self.reason}", *lines])


def _first_times(peers: BaselinesRecord) -> dict[str, float]:
    return {name: round(times[0].median_us, 3) for name, times in peers.timings.items() if 0 in times}


def _joined(specs: list[dict[str, Any]]) -> dict[str, Any]:
    """The keys that settle the remarks on each pass."""
    joined: dict[str, Any] = {}
    for spec in specs:
        for key, value in spec.items():
            joined[key] = (
                sorted({*joined.get(key, ()), *value}) if key == "allow_torch" else joined.get(key, {}) | value
            )
    return joined
