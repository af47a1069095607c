"""At night, holds an op's results against its history, and times again whatever seems to have moved."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from kernelmill.benchmark.changes import compare
from kernelmill.benchmark.contenders import baseline_contender, time_together, version_contender
from kernelmill.benchmark.phrases import workload_in_words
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


class _Pass:
    """The figures of the forward pass, or of both passes together. Each is known by its workload in words."""

    def __init__(
        self, harness: Harness, versions: Mapping[str, Version], baselines: BaselinesRecord, selection: SelectRecord
    ) -> None:
        self._harness, self.versions, self._selection = harness, versions, selection
        self._eager = (selection.baselines or baselines.timings).get("eager", {})
        self.labels = list(map(workload_in_words, harness.spec.workload_cases))

    def figures(self, version: str) -> dict[str, Figure]:
        if version not in self.versions:
            return {}
        timed, labels = self.versions[version].benchmark, self.labels
        figures = _figures(timed.timings | self._selection.head_to_head.get(version, {}), self._eager, labels)
        return figures | {
            labels[at]: Figure(value=t.ratio, low=t.ratio, high=t.ratio) for at, t in timed.traffic.items()
        }

    def retimed(self, version: str, workloads: list[str]) -> dict[str, Figure]:
        harness, indices = self._harness, [self.labels.index(label) for label in workloads if label in self.labels]
        if not (indices and harness.device.has_clock):  # a count does not vary
            return {}
        contender = version_contender(
            harness, self.versions[version].kernel, indices, self.versions[version].benchmark.configs
        )
        is_comparable = all(map(harness.can_compare, self._eager.values()))
        peers = [] if is_comparable else [baseline_contender(harness, "eager", indices)]
        time_together(harness, [contender, *peers])
        if fault := contender.fault:
            raise _FailedAgain(version, LateFailure(verdict=fault.verdict, reason=fault.reason))
        return _figures(contender.timings, peers[0].timings if peers else self._eager, self.labels)


def compare_with_history(
    harness: Harness,
    settings: Settings,
    judged: Sequence[Version],
    baselines: BaselinesRecord,
    selection: SelectRecord,
    last: OpNight | None,
) -> OpNight:
    assert settings.night
    passes = [_Pass(harness, {version.kernel.version: version for version in judged}, baselines, selection)]
    if baselines.backward and selection.backward:
        both = {version.kernel.version: found for version in judged if (found := version.with_backward)}
        passes.append(_Pass(harness.with_backward(), both, baselines.backward, selection.backward))
    # The winner is the best of the forward pass, as in the summary.
    weights = {label: workload.weight for label, workload in zip(passes[0].labels, harness.spec.workloads, strict=True)}
    failures, common = dict(selection.failures), _circumstances(harness, settings)

    def retime(version: str, workloads: list[str]) -> dict[str, Figure]:
        return {label: figure for each in passes for label, figure in each.retimed(version, workloads).items()}

    while True:
        versions = {
            name: _version_night(common, version, failures.get(name), passes)
            for name, version in passes[0].versions.items()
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
    common: Circumstances, version: Version, late: LateFailure | None, passes: Sequence[_Pass]
) -> VersionNight:
    written, judged, timed = version.records["write"], version.records["validate"], version.benchmark
    assert isinstance(written, WriteRecord) and isinstance(judged, ValidateRecord)
    own = {
        "kernel": written.sha256,
        "tuning": "".join(str(each.configs or "") for each in (timed, timed.backward) if each),
        "imports": version.imports,
    }
    circumstances = {name: value for name, value in own.items() if value} | common
    known = VersionNight(verdict="passed", seed=judged.seed, circumstances=circumstances)
    for record in version.records.values():
        if not record.passed:
            return known.model_copy(update={"verdict": record.outcome, "reason": record.reason})
    if late:
        return known.model_copy(update={"verdict": late.verdict, "reason": late.reason})
    figures = {label: figure for each in passes for label, figure in each.figures(timed.version).items()}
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
