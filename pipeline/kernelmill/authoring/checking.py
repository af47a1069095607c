"""What is known of one version, from its records, and what its author might do next."""

import shlex
from collections.abc import Callable
from pathlib import Path

from kernelmill.authoring import knowledge
from kernelmill.authoring.figures import Figures, figures_of
from kernelmill.benchmark.diagnosis.findings import AT_THE_FLOOR
from kernelmill.benchmark.ranking import rank
from kernelmill.errors import KernelmillError
from kernelmill.records.op import Basis, State
from kernelmill.records.summary import Finding, OpSummary, VersionSummary
from kernelmill.records.version import TuneRecord, ValidateRecord
from kernelmill.report import wording
from kernelmill.report.gather import OpResults
from kernelmill.report.summarise import summarise

Pointer = Callable[[str], str]  # how a front end tells its user to read a topic

_LONGEST_DETAIL = 1200


class Check(VersionSummary):
    op: str
    version: str
    file: Path
    detail: str = ""
    cases: int | None = None
    covered: str | None = None  # the same in words, with those that have a backward pass
    tuning: str | None = None  # what came of its CONFIGS
    rank: int | None = None
    backward_rank: int | None = None  # among those that have a backward pass, for both passes together
    ranked: int = 0  # how many versions have passed
    tied: list[str] = []
    basis: Basis | None = None
    workloads: list[Figures] = []
    state: State
    best: str | None
    missing: str | None
    advice: str

    def in_words(self, pointer: Pointer) -> str:
        return "\n".join(self.lines(pointer))

    def lines(self, pointer: Pointer) -> list[str]:
        """The verdict first."""
        if self.verdict != "passed":
            return [f"{self.op} {self.version}: {failure_in_words(self, self.file, pointer, self.detail)}"]
        by = "time" if self.basis == "time" else "counted traffic (no GPU, so provisional)"
        place = f"Rank {self.rank} of {self.ranked} by {by}{wording.ties(self.tied)}."
        twin = [f"Only comments, layout or names set it apart from {self.same_as}, so they count as one version."]
        lines = [*(figures.in_words for figures in self.workloads), place, *twin * bool(self.same_as)]
        lines += [f"Tuning: {self.tuning}. The op's log has each config."] if self.tuning else []
        lines += [f"With the backward pass: rank {self.backward_rank}."] if self.backward_rank else []
        lines += [
            f"It has no backward pass, so it serves no call that needs gradients. More: {pointer('backward')}"
        ] * self.forward_only
        lines += [wording.scratch(self.scratch)] if self.scratch else []
        names = [figures.workload for figures in self.workloads]
        for number, finding in enumerate(self.findings, 1):
            more = f" More: {pointer(finding.topic)}" if finding.topic != self.help else ""
            lines.append(f"{number}. {wording.finding(finding, names)}{more}")
        advice = f"{self.advice} More: {pointer(self.help)}" if self.help else self.advice
        return [f"{self.op} {self.version}: passed {self.covered}.", *(f"  {line}" for line in (*lines, advice))]


def failure_in_words(entry: VersionSummary, file: Path, pointer: Pointer, detail: str = "") -> str:
    assert entry.help
    trail = detail.strip()[-_LONGEST_DETAIL:].splitlines() if entry.verdict == "crashed" else []
    repro = (
        [f"Reproduce: python {shlex.join([entry.repro, *[str(file)] * (file.suffix == '.py')])}"] if entry.repro else []
    )
    advice = f"{_fix(entry.help)} More: {pointer(entry.help)}"
    return "\n  ".join([f"{entry.verdict}. {entry.reason}", *entry.hints, *trail, *repro, advice])


def check_of(results: OpResults, name: str) -> Check:
    op, version = summarise(results), results.versions.get(name)
    if not version or version.summary.verdict is None:
        raise KernelmillError(op.error or f"specs/{results.plan.name} changed during the run: try again")
    validated, tuned = version.records.get("validate"), version.records.get("tune")
    coverage = validated.coverage if isinstance(validated, ValidateRecord) else None
    weights = [workload.weight for workload in results.plan.spec.workloads]
    ranking = rank({other: found.costs for other, found in results.versions.items() if found.benchmark}, weights)
    backward = results.with_backward
    both = rank({other: found.costs for other, found in backward.versions.items()}, weights)
    tied = []
    if results.selection and op.state != "evaluation":
        ranking, both = results.selection.ranking, backward.selection.ranking if backward.selection else both
        first = [*ranking[:1], *results.selection.tied]
        tied = [other for other in first if other != name] if name in first else []
    figures, topic = figures_of(results, name) if version.benchmark else [], version.summary.help
    advice, topic = (
        (_fix(topic), topic) if topic else _advice(op.versions[name].findings, figures[: len(weights)], weights)
    )
    return Check(
        **dict(op.versions[name]) | {"help": topic},
        op=results.plan.name,
        version=name,
        file=version.plan.source,
        detail="\n".join(record.detail for record in version.records.values() if record.detail),
        cases=coverage and coverage.cases,
        covered=coverage and coverage.in_words,
        tuning=wording.tuning_in_words(tuned) if isinstance(tuned, TuneRecord) and tuned.passed else None,
        rank=1 if tied else ranking.index(name) + 1 if name in ranking else None,
        backward_rank=both.index(name) + 1 if name in both else None,
        ranked=len(ranking),
        tied=tied,
        basis=("time" if version.timings else "traffic") if version.benchmark else None,
        workloads=figures,
        state=op.state,
        best=op.best,
        missing=op.missing,
        advice=advice,
    )


def next_step(name: str, op: OpSummary) -> str:
    """For someone at the command line."""
    run = f"`kernelmill run --config ops={name}`"
    if op.error:
        return f"fix the cause, then {run}: {op.error}"
    if op.state == "evaluation":
        return f"{run} judges what is pending"
    if op.state == "end":
        return f"it is finished: the best is {wording.best(op)}"
    return f"it {op.missing}: save a kernel in specs/{name}/ and `kernelmill check` it"


def _fix(topic: str) -> str:
    return f"Try: {knowledge.fix(topic)}"


def _advice(findings: list[Finding], figures: list[Figures], weights: list[float]) -> tuple[str, str | None]:
    """For a version that passed, with a topic to read."""
    stakes = {
        index: weight * (1 - entry.floor_us / entry.us)
        for index, (entry, weight) in enumerate(zip(figures, weights, strict=True))
        if entry.us and entry.floor_us
    }
    flaw = next((finding for finding in findings if finding.kind != AT_THE_FLOOR), None)
    explained = {index for finding in findings for index in finding.workloads}
    stake, index = max(((stake, index) for index, stake in stakes.items() if index not in explained), default=(0, 0))
    if stake > sum(max(stakes.get(shown, 0), 0) for shown in (flaw.workloads if flaw else [])):
        return f"Try: work on {figures[index].workload}, which has the most to gain. The cause is unknown.", "tuning"
    if flaw:
        return _fix(flaw.topic), flaw.topic
    if findings and explained == stakes.keys():
        return knowledge.fix(AT_THE_FLOOR), AT_THE_FLOOR
    if any(entry.us for entry in figures):
        return "No known flaw was found, and the floor does not show how much is left to gain.", "tuning"
    return "No known flaw was found. Only a GPU can show whether it is faster than similar versions.", None
