"""Condenses an op's records to its entry in summary.json."""

from dataclasses import replace

from kernelmill.benchmark.diagnosis.findings import diagnose
from kernelmill.benchmark.diagnosis.observation import Observation
from kernelmill.benchmark.ranking import front_among, weighted_mean
from kernelmill.benchmark.statistics import spread_of
from kernelmill.records.measurement import Timing
from kernelmill.records.op import VERSIONS_NEEDED
from kernelmill.records.summary import BackwardSummary, OpSummary, TimeSummary, VersionSummary, WorkloadSummary
from kernelmill.report.gather import OpResults, VersionResults


def summarise(results: OpResults) -> OpSummary:
    forward = _summarise(results)
    if not results.plan.spec.gradients:
        return forward
    both = results.with_backward
    backward = _summarise(both if forward.best else replace(both, selection=None))
    workloads = zip(forward.workloads, backward.workloads, strict=True)
    return forward.model_copy(
        update={
            "backward": BackwardSummary(**backward.model_dump(include=set(BackwardSummary.model_fields))),
            "workloads": [own.model_copy(update={"backward": other}) for own, other in workloads],
        }
    )


def _summarise(results: OpResults) -> OpSummary:
    spec, selection = results.plan.spec, results.selection
    pending = [name for name, version in results.versions.items() if version.summary.verdict is None]
    passed = {name for name, version in results.versions.items() if version.summary.verdict == "passed"}
    # A night judges again in place. If it is cut short, the choice is still that of the night before.
    if pending or not results.baselines or (selection and set(selection.ranking) != passed):
        selection = None
    best = selection.best if selection else None
    workloads = [_workload(results, index, best) for index in range(len(spec.workloads))]
    if selection:
        state, missing = selection.state, selection.missing
    elif results.versions:
        state, missing = "evaluation", f"records are missing for {', '.join(pending) or 'the choice of the best'}"
    else:
        state, missing = "start", f"needs {VERSIONS_NEEDED} distinct versions"
    return OpSummary(
        state=state,
        best=best,
        tied=selection.tied if selection and best else [],
        basis=selection.basis if selection else None,
        missing=missing,
        error="\n".join(results.faults) or None,
        speedups=_speedups(workloads, best) if best else {},
        absent_baselines=results.baselines.absent if results.baselines else {},
        inexact_baselines=results.baselines.inexact if results.baselines else {},
        allow_torch=spec.allow_torch,
        versions={name: _diagnosed(results, version, workloads) for name, version in results.versions.items()},
        workloads=workloads,
    )


def summarise_refusal(why: str) -> OpSummary:
    return OpSummary(state="start", missing="its spec is refused", error=why)


def _diagnosed(results: OpResults, version: VersionResults, workloads: list[WorkloadSummary]) -> VersionSummary:
    record, observed = version.benchmark, {}
    if not (record and record.chip):
        return version.summary
    for index in sorted({*version.timings, *record.traffic}):
        entry, traffic = workloads[index], record.traffic.get(index)
        observed[index] = Observation(
            kernels=version.compiled.get(index, []),
            chip=record.chip,
            weight=entry.weight,
            timing=version.timings.get(index),
            work=results.baselines.work.get(index) if results.baselines else None,
            rival_us=min([*entry.versions_us.values(), *entry.baselines_us.values()], default=None),
            allows_torch=bool(results.plan.spec.allow_torch),
            counted_ratio=traffic.ratio if traffic else None,
            counted_launches=traffic.launches if traffic and traffic.case.sizes == entry.axes else 0,
        )
    return version.summary.model_copy(update={"findings": diagnose(observed)})


def _workload(results: OpResults, index: int, best: str | None) -> WorkloadSummary:
    spec, baselines = results.plan.spec, results.baselines
    case = spec.workload_cases[index]
    # In the op's own order, so that the op's best wins a tie.
    order = dict.fromkeys([*(results.selection.ranking if results.selection else []), *results.versions])
    passed = {name: version for name in order if (version := results.versions[name]).benchmark}
    times = {name: _time(version.timings[index]) for name, version in passed.items() if index in version.timings}
    traffic = {
        name: version.benchmark.traffic[index].ratio
        for name, version in passed.items()
        if version.benchmark and index in version.benchmark.traffic
    }
    costs = {name: version.costs[index] for name, version in passed.items() if index in version.costs}
    winner, *tied = (
        front_among(costs, results.selection.leaders if results.selection else ()) if best and costs else [""]
    )
    peers = {name: _time(t[index]) for name, t in (baselines.timings if baselines else {}).items() if index in t}
    work = baselines.work.get(index) if baselines else None
    return WorkloadSummary(
        axes=case.sizes,
        dtype=case.dtype,
        layouts=case.layouts,
        values=case.ranges,
        weight=spec.workloads[index].weight,
        best=winner or None,
        tied=tied,
        floor_us=round(work.floor_us, 3) if work else None,
        bound=work.bound if work else None,
        bytes=work.bytes if work else None,
        flops=work.flops if work else None,
        baselines_us={name: time.median_us for name, time in peers.items()},
        versions_us={name: time.median_us for name, time in times.items()},
        baselines_times=peers,
        versions_times=times,
        speedups=_rounded(
            {name: t.median_us / times[winner].median_us for name, t in peers.items() if winner in times}
        ),
        versions_configs={
            name: found[index] for name, version in passed.items() if index in (found := version.configs)
        },
        versions_traffic=_rounded(traffic),
        peak_bytes={
            name: work.result_bytes + time.extra_bytes
            for name, time in (peers | times).items()
            if work and work.result_bytes and time.extra_bytes is not None
        },
    )


def _time(timing: Timing) -> TimeSummary:
    spread = {name: round(figure, 3) for name, figure in spread_of(timing.samples_us)}
    return TimeSummary(**spread, **timing.model_dump(include={"timer", "host_us", "extra_bytes", "doubts"}))


def _speedups(workloads: list[WorkloadSummary], best: str) -> dict[str, float]:
    ratios: dict[str, dict[int, float]] = {}
    for index, workload in enumerate(workloads):
        if best in workload.versions_us:
            for name, us in workload.baselines_us.items():
                ratios.setdefault(name, {})[index] = us / workload.versions_us[best]
    weights = [workload.weight for workload in workloads]
    return _rounded({name: weighted_mean(by_workload, weights) for name, by_workload in ratios.items()})


def _rounded(figures: dict[str, float]) -> dict[str, float]:
    return {name: round(figure, 3) for name, figure in figures.items()}
