"""Times a version on each workload that it was judged on, or counts its traffic, and notes its kernels' facts."""

from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from kernelmill.errors import KernelFault, OutOfTime
from kernelmill.judge.rig import Rig, Subject
from kernelmill.judge.sizes import scaled_down
from kernelmill.judge.trial import Examiner, Question
from kernelmill.records.measurement import CompiledKernel, Traffic
from kernelmill.records.version import BenchmarkRecord, TuneRecord, ValidateRecord
from kernelmill.reporting.wording import caveats
from kernelmill.spec.case import Case
from kernelmill.stages.contests import time_alone, timed_workloads, version_contender
from kernelmill.stages.job import Job
from kernelmill.stages.verdicts import Facts, decide, subject_of
from kernelmill.workspace.cuda_cpp import is_cuda_cpp

Compiled = dict[int, list[CompiledKernel]]  # by workload

_RESOURCES = {"name", "registers", "spilled_bytes", "shared_bytes"}


def benchmark_version(job: Job) -> tuple[BenchmarkRecord, str]:
    judged = ValidateRecord.read(job.after[0])
    tuned = TuneRecord.read(job.after[1]) if job.after[1:] else None

    def work(rig: Rig, facts: Facts) -> None:
        assert judged.coverage
        subject = subject_of(judged.version, job.output)
        covered = {index: rig.spec.workload_cases[index] for index in judged.coverage.workloads}
        facts["chip"] = rig.device.chip
        if rig.device.has_clock:
            whole = timed_workloads(rig, covered)
            facts["configs"] = tuned.tuning.choices if tuned else {}
            with ThreadPoolExecutor(1) as thread:  # it needs no GPU, and fits in while the timer's process starts
                described = thread.submit(_describe, rig, subject, whole, facts["configs"], job.output)
                facts["timings"] = time_alone(rig, version_contender(rig, subject, whole, facts["configs"]))
            facts["compiled"] = described.result()
        else:
            facts["compiled"] = _describe(rig, subject, list(covered), {}, job.output)
            if facts["compiled"].keys() != covered.keys():  # if the kernel is at fault, this raises
                with rig.kernel(subject, "compile") as compiler:
                    facts["compiled"] = {index: rig.compile(compiler, case) for index, case in covered.items()}
            facts["traffic"] = _count_traffic(rig, subject, covered, facts["compiled"])

    record = decide(job, tuned or judged, BenchmarkRecord, work)
    figures = [f"{timing.median_us:.1f} us{caveats(timing)}" for timing in record.timings.values()]
    figures += [f"{traffic.ratio:.2f}x the least traffic" for traffic in record.traffic.values()]
    return record, ", ".join(figures) or record.in_words


def _describe(rig: Rig, subject: Subject, workloads: list[int], configs: dict[int, int], beside: Path) -> Compiled:
    """As many of the workloads as it can. The listings are stored beside the record."""
    compiled: Compiled = {}
    if is_cuda_cpp(subject.source):
        return compiled
    try:
        with rig.kernel(subject, "compile", chip=rig.device.chip) as compiler:
            for index in workloads:
                compiler.config = configs.get(index)
                reply = compiler.ask(rig.blank_staging(rig.spec.workload_cases[index]).request("describe"))
                for key, listing in reply.listings.items():
                    listing.write(beside, key)
                compiled[index] = reply.compiled
            rig.note_scratch(compiler)
    except KernelFault as fault:
        print(f"its kernels could not be described: {fault.reason}")
    return compiled


def _count_traffic(rig: Rig, subject: Subject, cases: dict[int, Case], compiled: Compiled) -> dict[int, Traffic]:
    traffic = {}
    with rig.kernel(subject) as candidate:
        examiner = Examiner(rig, candidate)
        for index, case in cases.items():
            small = scaled_down(rig.spec, case, rig.device.budget)
            assert small
            try:
                rig.launch(candidate, small)  # a first call also tunes, and fills scratch buffers
                trial = examiner.judge(Question(rig, small))
            except OutOfTime:
                examiner.start_over()
            else:
                traffic[index] = Traffic(
                    case=small,
                    moved_bytes=trial.moved_bytes,
                    least_bytes=trial.least_bytes,
                    launches=trial.launches,
                    compiled=[CompiledKernel(**kernel.model_dump(include=_RESOURCES)) for kernel in compiled[index]],
                )
    return traffic
