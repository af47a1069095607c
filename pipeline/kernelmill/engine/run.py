"""Imports a version and calls it once, on a small case, under a trace. `validate` will say whether it was right."""

import contextlib
from pathlib import Path

from kernelmill.engine.job import Job
from kernelmill.engine.verdicts import Facts, decide, kernel_of
from kernelmill.errors import KernelFault, OutOfTime
from kernelmill.execution.cuda_cpp import is_cuda_cpp, needs_of
from kernelmill.files import write_atomically
from kernelmill.records.version import RunRecord, WriteRecord
from kernelmill.spec.case import Case
from kernelmill.verify.cases.schedule import small_case
from kernelmill.verify.harness import Harness, Kernel
from kernelmill.workspace.layout import TRACE


def run_version(job: Job) -> tuple[RunRecord, str]:
    written = WriteRecord.read(job.after[0])

    def work(harness: Harness, facts: Facts) -> None:
        kernel = kernel_of(written.version, job.output)
        if is_cuda_cpp(kernel.source) and not harness.device.compiles:
            raise KernelFault("needs-gpu", "CUDA C++ cannot be interpreted")
        for lack in filter(None, map(harness.device.lacks, needs_of(kernel.source, written.requires))):
            raise KernelFault("unsupported", lack)
        case, path = small_case(harness.spec, harness.device.budget), job.output.with_name(TRACE)
        facts["call"] = harness.describe(case)
        if harness.device.compiles:
            # The fault may be the tracer's, so only a plain call counts. Held alone, the GPU is on a second try.
            traced = (
                {"untraced": "its first call did not finish"}
                if harness.device.lock.is_held
                else _trace(harness, kernel, case, path)
            )
            if "untraced" in traced:
                _launch(harness, kernel, case)
        else:
            _launch(harness, kernel, case)
            traced = _trace(harness, kernel, case, path)
            if "untraced" in traced:  # what the compiler refuses would not have run on a GPU
                with harness.kernel(kernel, "compile") as compiler:
                    harness.compile(compiler, case)
        facts.update(traced)

    record = decide(job, written, RunRecord, work)
    return record, record.in_words


def _launch(harness: Harness, kernel: Kernel, case: Case) -> None:
    try:
        with harness.kernel(kernel) as worker, contextlib.suppress(OutOfTime):
            harness.launch(worker, case)
    except KernelFault as fault:
        if fault.verdict != "wrong":  # a stray access, which `validate` will find again and explain
            raise


def _trace(harness: Harness, kernel: Kernel, case: Case, path: Path) -> Facts:
    """Of a launch; without a GPU, of the compile. Raises only for a timeout on a GPU, which is tried again anyway."""
    try:
        with harness.kernel(kernel, "launch" if harness.device.compiles else "compile", traced=True) as worker:
            if harness.device.compiles:
                harness.launch(worker, case)
            else:
                harness.compile(worker, case)
            trace = worker.finish_trace()
    except KernelFault as fault:
        if fault.verdict == "timeout" and harness.device.compiles:
            raise
        return {"untraced": fault.reason}
    if trace:
        write_atomically(path, trace)
    return {"trace": str(path) if trace else None}
