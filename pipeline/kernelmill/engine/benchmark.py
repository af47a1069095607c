"""Times a version on each workload that it was judged on, or counts its traffic, and notes its kernels' facts."""

from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from kernelmill.bench.contenders import time_alone, timed_workloads, version_contender
from kernelmill.engine.job import Job
from kernelmill.engine.verdicts import Facts, decide, kernel_of
from kernelmill.errors import KernelFault, OutOfTime
from kernelmill.execution.cuda_cpp import is_cuda_cpp
from kernelmill.records.measurement import CompiledKernel, Traffic
from kernelmill.records.version import BenchmarkRecord, TuneRecord, ValidateRecord
from kernelmill.report.wording import caveats
from kernelmill.spec.case import Case
from kernelmill.verify.cases.sizes import scaled_down
from kernelmill.verify.harness import Harness, Kernel
from kernelmill.verify.validator import DrawnCase, Validator

Compiled = dict[int, list[CompiledKernel]]  # by workload

_RESOURCES = {"name", "registers", "spilled_bytes", "shared_bytes"}


def benchmark_version(job: Job) -> tuple[BenchmarkRecord, str]:
    judged = ValidateRecord.read(job.after[0])
    tuned = TuneRecord.read(job.after[1]) if job.after[1:] else None

    def work(harness: Harness, facts: Facts) -> None:
        assert judged.coverage
        kernel = kernel_of(judged.version, job.output)
        covered = {index: harness.spec.workload_cases[index] for index in judged.coverage.workloads}
        facts["chip"] = harness.device.chip
        if harness.device.has_clock:
            whole = timed_workloads(harness, covered)
            facts["configs"] = tuned.tuning.choices if tuned else {}
            with ThreadPoolExecutor(1) as thread:  # it needs no GPU, and fits in while the timer's process starts
                described = thread.submit(_describe, harness, kernel, whole, facts["configs"], job.output)
                facts["timings"] = time_alone(harness, version_contender(harness, kernel, whole, facts["configs"]))
            facts["compiled"] = described.result()
        else:
            facts["compiled"] = _describe(harness, kernel, list(covered), {}, job.output)
            if facts["compiled"].keys() != covered.keys():  # if the kernel is at fault, this raises
                with harness.kernel(kernel, "compile") as compiler:
                    facts["compiled"] = {index: harness.compile(compiler, case) for index, case in covered.items()}
            facts["traffic"] = _count_traffic(harness, kernel, covered, facts["compiled"])

    record = decide(job, tuned or judged, BenchmarkRecord, work)
    figures = [f"{timing.median_us:.1f} us{caveats(timing)}" for timing in record.timings.values()]
    figures += [f"{traffic.ratio:.2f}x the least traffic" for traffic in record.traffic.values()]
    return record, ", ".join(figures) or record.in_words


def _describe(
    harness: Harness, kernel: Kernel, workloads: list[int], configs: dict[int, int], beside: Path
) -> Compiled:
    """As many of the workloads as it can. The listings are stored beside the record."""
    compiled: Compiled = {}
    if is_cuda_cpp(kernel.source):
        return compiled
    try:
        with harness.kernel(kernel, "compile", chip=harness.device.chip) as compiler:
            for index in workloads:
                compiler.config = configs.get(index)
                reply = compiler.ask(harness.blank_staging(harness.spec.workload_cases[index]).request("describe"))
                for key, listing in reply.listings.items():
                    listing.write(beside, key)
                compiled[index] = reply.compiled
            harness.note_scratch(compiler)
    except KernelFault as fault:
        print(f"its kernels could not be described: {fault.reason}")
    return compiled


def _count_traffic(harness: Harness, kernel: Kernel, cases: dict[int, Case], compiled: Compiled) -> dict[int, Traffic]:
    traffic = {}
    with harness.kernel(kernel) as worker:
        validator = Validator(harness, worker)
        for index, case in cases.items():
            small = scaled_down(harness.spec, case, harness.device.budget)
            assert small
            try:
                harness.launch(worker, small)  # a first call also tunes, and fills scratch buffers
                passed = validator.judge(DrawnCase(harness, small))
            except OutOfTime:
                validator.start_over()
            else:
                traffic[index] = Traffic(
                    case=small,
                    moved_bytes=passed.moved_bytes,
                    least_bytes=passed.least_bytes,
                    launches=passed.launches,
                    compiled=[CompiledKernel(**kernel.model_dump(include=_RESOURCES)) for kernel in compiled[index]],
                )
    return traffic
