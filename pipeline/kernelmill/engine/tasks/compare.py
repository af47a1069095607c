"""At night, holds an op's results against its history, and times again whatever seems to have moved."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from kernelmill.benchmark.changes import compare
from kernelmill.benchmark.contenders import baseline_contender, time_together, version_contender
from kernelmill.benchmark.phrases import sizes
from kernelmill.benchmark.ranking import cost_of
from kernelmill.engine.settings import Settings
from kernelmill.engine.values import Version
from kernelmill.records.measurement import Timing
from kernelmill.records.night import Circumstances, Figure, OpNight, VersionNight
from kernelmill.records.op import BaselinesRecord, LateFailure, SelectRecord
from kernelmill.records.version import ValidateRecord, WriteRecord
from kernelmill.verify.harness import Harness


@dataclass
class _FailedAgain(Exception):
    version: str
    failure: LateFailure


def compare_with_history(
    harness: Harness,
    settings: Settings,
    judged: Sequence[Version],
    baselines: BaselinesRecord,
    selection: SelectRecord,
    last: OpNight | None,
) -> OpNight:
    assert settings.night
    eager = (selection.baselines or baselines.timings).get("eager", {})
    by_name = {version.kernel.version: version for version in judged}
    labels = [f"{sizes(case.sizes)} {case.dtype}".strip() for case in harness.spec.workload_cases]
    weights = {label: workload.weight for label, workload in zip(labels, harness.spec.workloads, strict=True)}
    failures, common = dict(selection.failures), _circumstances(harness, settings)

    def retime(version: str, workloads: list[str]) -> dict[str, Figure]:
        if not harness.device.has_clock:  # a count does not vary
            return {}
        indices = [labels.index(workload) for workload in workloads]
        configs = by_name[version].benchmark.configs
        contender = version_contender(harness, by_name[version].kernel, indices, configs)
        peers = [] if all(map(harness.can_compare, eager.values())) else [baseline_contender(harness, "eager", indices)]
        time_together(harness, [contender, *peers])
        if fault := contender.fault:
            raise _FailedAgain(version, LateFailure(verdict=fault.verdict, reason=fault.reason))
        return _figures(contender.timings, peers[0].timings if peers else eager, labels)

    while True:
        versions = {
            name: _version_night(common, version, selection, failures.get(name), eager, labels)
            for name, version in by_name.items()
        }
        winner = next((name for name in selection.ranking if name not in failures), None) if selection.best else None
        tonight = OpNight(
            night=settings.night, op=harness.spec.op, basis=selection.basis, winner=winner, versions=versions
        )
        try:
            return compare(last, tonight, weights, settings.threshold_percent / 100, retime)
        except _FailedAgain as error:
            failures[error.version] = error.failure


def _version_night(
    common: Circumstances,
    version: Version,
    selection: SelectRecord,
    late: LateFailure | None,
    eager: Mapping[int, Timing],
    labels: list[str],
) -> VersionNight:
    written, judged, timed = version.records["write"], version.records["validate"], version.benchmark
    assert isinstance(written, WriteRecord) and isinstance(judged, ValidateRecord)
    own = {"kernel": written.sha256, "tuning": str(timed.configs or ""), "imports": version.imports}
    circumstances = {name: value for name, value in own.items() if value} | common
    known = VersionNight(verdict="passed", seed=judged.seed, circumstances=circumstances)
    for record in version.records.values():
        if not record.passed:
            return known.model_copy(update={"verdict": record.outcome, "reason": record.reason})
    if late:
        return known.model_copy(update={"verdict": late.verdict, "reason": late.reason})
    figures = _figures(timed.timings | selection.head_to_head.get(timed.version, {}), eager, labels)
    figures |= {labels[at]: Figure(value=t.ratio, low=t.ratio, high=t.ratio) for at, t in timed.traffic.items()}
    return known.model_copy(update={"figures": figures})


def _figures(timings: Mapping[int, Timing], eager: Mapping[int, Timing], labels: list[str]) -> dict[str, Figure]:
    figures = {}
    for index, timing in timings.items():
        figures[labels[index]] = Figure(
            **cost_of(timing)._asdict(),
            card=timing.gpu,
            eager=eager[index].median_us if index in eager else None,
            timer=timing.timer,
            busy="busy" in timing.doubts,
            throttled="throttled" in timing.doubts,
        )
    return figures


def _circumstances(harness: Harness, settings: Settings) -> Circumstances:
    platform = harness.device.platform()  # the environment may have been probed on a node with another driver
    known = {
        "spec": harness.snapshot.key,
        "driver": platform.driver,
        "CUDA": platform.cuda,
        "torch": platform.torch,
        "Triton": platform.triton,
        "Python": platform.python,
        "image": platform.container,
        "timeout": f"{settings.timeout_s:g}",
        "memory": f"{settings.memory_gb:g}",
        "environment": settings.key,
        "card": harness.device.identity,
    }
    return {name: value for name, value in known.items() if value}
