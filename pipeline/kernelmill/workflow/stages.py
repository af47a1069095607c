"""One function for each rule: it reads the job's records, asks the engine, and gives the result in a few words."""

import contextlib
from collections.abc import Callable
from pathlib import Path
from typing import Any
from urllib.parse import unquote

from kernelmill.engine import Engine
from kernelmill.engine.source import inspect_kernel
from kernelmill.engine.values import Answer, Op, Version
from kernelmill.errors import DamagedRecord, KernelmillError
from kernelmill.files import digest
from kernelmill.records.dependencies import Dependencies, dependencies_of
from kernelmill.records.environment import EnvironmentRecord
from kernelmill.records.op import BaselinesRecord, SelectRecord
from kernelmill.records.summary import Summary
from kernelmill.records.tuning import METHOD, SavedTuning
from kernelmill.records.version import RECORD_OF, SNAPSHOT, BenchmarkRecord, TuneRecord, ValidateRecord, WriteRecord
from kernelmill.report import wording
from kernelmill.spec.kernel import Kernel
from kernelmill.workflow.job import Job
from kernelmill.workspace import history
from kernelmill.workspace.kept_cases import kept_cases

Done = tuple[Answer[Any], str]


def environment(_: Job, engine: Engine) -> Done:
    answer = engine.probe()
    platform, without_cupti = answer.value.platform, answer.value.without_cupti
    fallback = f"; timing with CUDA events ({without_cupti})" if without_cupti else ""
    return answer, f"{platform.name}, torch {platform.torch}, Triton {platform.triton}{fallback}"


def spec(job: Job, engine: Engine) -> Done:
    plan = job.plan()
    if plan.records["spec"] != job.output:
        raise job.changed()
    probed = EnvironmentRecord.read(job.layout.environment(job.settings.key))
    return engine.try_reference(Op(plan.snapshot, probed)), "the reference works"


def write(job: Job, _: Engine) -> Done:
    version = next((version for version in job.plan().versions if version.records["write"] == job.output), None)
    if not version or digest(source := version.read()) != version.content:
        raise job.changed()
    record = inspect_kernel(str(job.op), Kernel(f"{version.name}.py", source))
    return Answer(record, {SNAPSHOT: source}), record.in_words


def run(job: Job, engine: Engine) -> Done:
    answer = engine.run(job.read_op(), _kernel(job.output), WriteRecord.read(job.after[0]).requires)
    return answer, answer.value.in_words


def validate(job: Job, engine: Engine) -> Done:
    kernel = _kernel(job.output)
    answer = engine.validate(job.read_op(), kernel, kept_cases(job.kept_cases, kernel.version))
    record = answer.value.beside(job.output)
    return answer, f"passed {record.coverage.in_words}" if record.coverage else record.in_words


def tune(job: Job, engine: Engine) -> Done:
    op, kernel, written = job.read_op(), _kernel(job.output), WriteRecord.read(job.output.with_name("write.json"))
    path, saved = job.layout.saved_tuning(written.op, written.version), None
    basis = {
        "kernel": written.sha256,
        "spec": op.snapshot.key,
        "triton": op.environment.platform.triton,
        "method": METHOD,
    }
    with contextlib.suppress(DamagedRecord):
        if (found := SavedTuning.read_if_present(path)) and found.model_dump(include=set(basis)) == basis:
            saved = found.tuning
    answer = engine.tune(
        op, kernel, ValidateRecord.read(job.after[0]), kept_cases(job.kept_cases, kernel.version), saved
    )
    record = answer.value
    if record.passed and record.searched and not (record.recalled or record.disturbed):
        SavedTuning.model_validate({**basis, "tuning": record.tuning}).write(path)
    return answer, wording.tuning_in_words(record) if record.passed else record.in_words


def benchmark(job: Job, engine: Engine) -> Done:
    coverage = ValidateRecord.read(job.after[0]).coverage
    assert coverage
    tuning = TuneRecord.read(job.after[1]).tuning if job.after[1:] else None
    answer = engine.benchmark(job.read_op(), _kernel(job.output), coverage, tuning)
    both = f"; with backward: {_measured(answer.value.backward)}" if answer.value.backward else ""
    return answer, _measured(answer.value) + both


def _measured(record: BenchmarkRecord) -> str:
    figures = [f"{timing.median_us:.1f} us{wording.caveats(timing)}" for timing in record.timings.values()]
    ratios = [f"{traffic.ratio:.2f}x" for traffic in record.traffic.values()]
    return ", ".join(figures + ratios) + " the minimum traffic" * bool(ratios) or record.in_words


def targets(job: Job, engine: Engine) -> Done:
    answer = engine.compile_for_targets(job.read_op(), _kernel(job.output), WriteRecord.read(job.after[0]))
    builds = [f"{target} {build.outcome}" for target, build in answer.value.builds.items()]
    return answer, f"compiled, not run: {', '.join(builds)}"


def baselines(job: Job, engine: Engine) -> Done:
    answer = engine.time_baselines(job.read_op())
    absences = [f"no {name}: {why}" for name, why in answer.value.absent.items()]
    timed = f"timed {', '.join(answer.value.timings) or 'none'}" if answer.value.work else "none without a GPU"
    return answer, "; ".join([timed, *absences])


def select(job: Job, engine: Engine) -> Done:
    last, best = None, None
    with contextlib.suppress(KernelmillError, OSError):
        if paths := list(job.output.parents[1].glob(f"*/{job.output.name}")):
            last = SelectRecord.read(max(paths, key=lambda path: path.stat().st_mtime))
    with contextlib.suppress(KernelmillError, OSError, KeyError):
        best = Summary.read(job.layout.summary_json).ops[str(job.op)].best
    versions = list(map(_version, job.after[1:]))
    answer = engine.select(job.read_op(), versions, BaselinesRecord.read(job.after[0]), last, best)
    record = answer.value
    ties = f", tied with {', '.join(record.tied)}" if record.tied else ""
    both = f"; with backward, {record.backward.best}" if record.backward and record.backward.best else ""
    return answer, record.missing or f"{record.best} is best by {record.basis}{ties}{both}"


def compare(job: Job, engine: Engine) -> Done:
    last, versions = next(history.nights_of(job.layout, str(job.op)), None), list(map(_version, job.after[2:]))
    peers, chosen = BaselinesRecord.read(job.after[1]), SelectRecord.read(job.after[0])
    answer = engine.compare(job.read_op(), versions, peers, chosen, last)
    told = ", ".join(dict.fromkeys(f"{change.kind} {change.version or 'none'}" for change in answer.value.changes))
    return answer, told or ("no change" if last else "its first night")


STAGES: dict[str, Callable[[Job, Engine], Done]] = {
    stage.__name__: stage
    for stage in (environment, spec, write, run, validate, tune, benchmark, targets, baselines, select, compare)
}


def _kernel(record: Path) -> Kernel:
    """`record` is any of the version's."""
    return Kernel(f"{unquote(record.parents[1].name)}.py", record.with_name(SNAPSHOT).read_bytes())


def _version(benchmark: Path) -> Version:
    paths = {stage: benchmark.with_stem(stage) for stage in RECORD_OF}
    records = {stage: record for stage, path in paths.items() if (record := RECORD_OF[stage].read_if_present(path))}
    lists = filter(None, (Dependencies.read_if_present(dependencies_of(path)) for path in paths.values()))
    states = sorted({entry.state for listed in lists for entry in listed.entries})
    identity = f"{benchmark} {records['benchmark'].created}"
    return Version(_kernel(benchmark), records, identity, digest(*states) if states else "")
