"""At night, holds an op's results against its history, and times again whatever seems to have moved."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from kernelmill.bench.changes import compare
from kernelmill.bench.contenders import baseline_contender, time_together, version_contender
from kernelmill.bench.ranking import cost_of
from kernelmill.engine.job import Job
from kernelmill.engine.verdicts import harness_for, kernel_of
from kernelmill.files import digest
from kernelmill.records.dependencies import Dependencies
from kernelmill.records.measurement import Timing
from kernelmill.records.night import Circumstances, Figure, OpNight, VersionNight
from kernelmill.records.op import BaselinesRecord, LateFailure, SelectRecord
from kernelmill.records.version import BenchmarkRecord, RunRecord, TuneRecord, ValidateRecord, WriteRecord
from kernelmill.report.wording import sizes
from kernelmill.verify.harness import Harness
from kernelmill.workspace import history
from kernelmill.workspace.plan import spec_key


@dataclass
class _FailedAgain(Exception):
    version: str
    failure: LateFailure


def compare_with_history(job: Job) -> tuple[OpNight, str]:
    assert job.settings.night
    harness, selection = harness_for(job), SelectRecord.read(job.after[0])
    eager = (selection.baselines or BaselinesRecord.read(job.after[1]).timings).get("eager", {})
    paths = {BenchmarkRecord.read(path).version: path for path in job.after[2:]}
    labels = [f"{sizes(case.sizes)} {case.dtype}".strip() for case in harness.spec.workload_cases]
    weights = {label: workload.weight for label, workload in zip(labels, harness.spec.workloads, strict=True)}
    last = next(history.nights_of(job.layout, harness.spec.op), None)
    failures, common = dict(selection.failures), _circumstances(harness, job)

    def retime(version: str, workloads: list[str]) -> dict[str, Figure]:
        if not harness.device.has_clock:  # a count does not vary
            return {}
        indices = [labels.index(workload) for workload in workloads]
        configs = BenchmarkRecord.read(paths[version]).configs
        contender = version_contender(harness, kernel_of(version, paths[version]), indices, configs)
        peers = [] if all(map(harness.can_compare, eager.values())) else [baseline_contender(harness, "eager", indices)]
        time_together(harness, [contender, *peers])
        if fault := contender.fault:
            raise _FailedAgain(version, LateFailure(verdict=fault.verdict, reason=fault.reason))
        return _figures(contender.timings, peers[0].timings if peers else eager, labels)

    while True:
        versions = {
            name: _version_night(common, path, selection, failures.get(name), eager, labels)
            for name, path in paths.items()
        }
        winner = next((name for name in selection.ranking if name not in failures), None) if selection.best else None
        tonight = OpNight(
            night=job.settings.night, op=harness.spec.op, basis=selection.basis, winner=winner, versions=versions
        )
        try:
            record = compare(last, tonight, weights, job.settings.threshold_percent / 100, retime)
        except _FailedAgain as error:
            failures[error.version] = error.failure
            continue
        told = ", ".join(dict.fromkeys(f"{change.kind} {change.version or 'none'}" for change in record.changes))
        return record, told or ("no change" if last else "its first night")


def _version_night(
    common: Circumstances,
    path: Path,
    selection: SelectRecord,
    late: LateFailure | None,
    eager: Mapping[int, Timing],
    labels: list[str],
) -> VersionNight:
    written, judged = (
        WriteRecord.read(path.with_name("write.json")),
        ValidateRecord.read(path.with_name("validate.json")),
    )
    timed = BenchmarkRecord.read(path)
    own = {"kernel": written.sha256} | ({"tuning": str(timed.configs)} if timed.configs else {})
    if loaded := sorted(
        entry.state for file in path.parent.glob("*.loaded") for entry in Dependencies.read(file).entries
    ):
        own["imports"] = digest(*dict.fromkeys(loaded))
    known = VersionNight(verdict="passed", seed=judged.seed, circumstances=own | common)
    tuned = TuneRecord.read_if_present(path.with_name("tune.json"))
    for record in written, RunRecord.read(path.with_name("run.json")), judged, tuned, timed:
        if record and not record.passed:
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


def _circumstances(harness: Harness, job: Job) -> Circumstances:
    platform = harness.device.platform()  # the environment may have been probed on a node with another driver
    known = {
        "spec": spec_key(harness.snapshot),
        "driver": platform.driver,
        "CUDA": platform.cuda,
        "torch": platform.torch,
        "Triton": platform.triton,
        "Python": platform.python,
        "image": platform.container,
        "timeout": f"{job.settings.timeout_s:g}",
        "memory": f"{job.settings.memory_gb:g}",
        "environment": job.settings.key,
        "card": harness.device.identity,
    }
    return {name: value for name, value in known.items() if value}
