"""Times a version on each workload that it was judged on, or counts its traffic, and notes its kernels' facts."""

import functools
from concurrent.futures import ThreadPoolExecutor

from kernelmill.benchmark.contenders import time_alone, timed_workloads, version_contender
from kernelmill.engine.tasks.verdicts import Facts, decide
from kernelmill.errors import KernelFault, OutOfTime
from kernelmill.execution.cuda_cpp import is_cuda_cpp
from kernelmill.records.measurement import CompiledKernel, Traffic
from kernelmill.records.tuning import Tuning
from kernelmill.records.version import BenchmarkRecord, Coverage
from kernelmill.spec.case import Case
from kernelmill.spec.kernel import Kernel
from kernelmill.verify.cases.sizes import scaled_down
from kernelmill.verify.drawn import DrawnCase
from kernelmill.verify.harness import Harness
from kernelmill.verify.oracle.traffic import least_bytes
from kernelmill.verify.validator import Validator

Compiled = dict[int, list[CompiledKernel]]  # by workload

_RESOURCES = {"name", "registers", "spilled_bytes", "shared_bytes"}


def benchmark_kernel(harness: Harness, kernel: Kernel, coverage: Coverage, tuning: Tuning) -> BenchmarkRecord:
    def work(facts: Facts) -> None:
        forward = _measure(harness, kernel, coverage, tuning.choices)
        if coverage.backward:
            both = _measure(harness.with_backward(), kernel, coverage.backward, (tuning.backward or Tuning()).choices)
            facts["backward"] = BenchmarkRecord(op=harness.spec.op, version=kernel.version, outcome="passed", **both)
        facts.update(forward)

    return decide(harness, kernel, BenchmarkRecord, work)


def _measure(harness: Harness, kernel: Kernel, coverage: Coverage, configs: dict[int, int]) -> Facts:
    covered = {index: harness.spec.workload_cases[index] for index in coverage.workloads}
    facts: Facts = {"chip": harness.device.chip}
    timed = timed_workloads(harness, covered) if harness.device.has_clock else list(covered)
    describe = functools.partial(_describe, harness, kernel, timed, configs if harness.device.has_clock else {})
    with ThreadPoolExecutor(1) as thread:  # unused in a second try, which wants a quiet host
        described = None if harness.device.lock.is_held else thread.submit(describe)
        if harness.device.has_clock:
            facts["configs"] = configs
            facts["timings"] = time_alone(harness, version_contender(harness, kernel, timed, configs))
        else:
            traffic = _count_traffic(harness, kernel, covered)
    facts["compiled"] = described.result() if described else describe()
    if not harness.device.has_clock:
        if facts["compiled"].keys() != covered.keys():  # if the kernel is at fault, this raises
            with harness.kernel(kernel, "compile") as compiler:
                facts["compiled"] = {index: harness.compile(compiler, case) for index, case in covered.items()}
        for index, counted in traffic.items():
            counted.compiled.extend(
                CompiledKernel(**k.model_dump(include=_RESOURCES)) for k in facts["compiled"][index]
            )
        facts["traffic"] = traffic
    return facts


def _describe(harness: Harness, kernel: Kernel, workloads: list[int], configs: dict[int, int]) -> Compiled:
    """As many of the workloads as it can."""
    compiled: Compiled = {}
    if is_cuda_cpp(kernel.source):
        return compiled
    try:
        with harness.kernel(kernel, "compile", chip=harness.device.chip) as compiler:
            for index in workloads:
                compiler.config = configs.get(index)
                reply = compiler.ask(harness.blank_staging(harness.spec.workload_cases[index]).request("describe"))
                for key, listing in reply.listings.items():
                    harness.files |= listing.as_file(key)
                compiled[index] = reply.compiled
            harness.note_scratch(compiler)
    except KernelFault as fault:
        print(f"its kernels could not be described: {fault.reason}")
    return compiled


def _count_traffic(harness: Harness, kernel: Kernel, cases: dict[int, Case]) -> dict[int, Traffic]:
    traffic = {}
    with harness.kernel(kernel) as worker:
        validator = Validator(harness, worker)
        for index, case in cases.items():
            small = scaled_down(harness.spec, case, harness.budget)
            assert small
            try:
                harness.launch(worker, small)  # a first call also tunes, and fills scratch buffers
                passed = validator.judge(drawn := DrawnCase(harness, small))
            except OutOfTime:
                validator.start_over()
            else:
                with harness.working(small):
                    least = least_bytes(harness.reference, drawn.inputs, drawn.outline)
                traffic[index] = Traffic(
                    case=small, moved_bytes=passed.moved_bytes, least_bytes=least, launches=passed.launches
                )
    return traffic
