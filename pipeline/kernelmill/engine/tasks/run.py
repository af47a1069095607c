"""Imports a version and calls it once, on a small case, under a trace. `validate` will say whether it was right."""

import contextlib

from kernelmill.engine.tasks.verdicts import Facts, decide
from kernelmill.errors import KernelFault, OutOfTime
from kernelmill.execution.cuda_cpp import is_cuda_cpp, needs_of
from kernelmill.records.version import RunRecord
from kernelmill.spec.case import Case
from kernelmill.spec.kernel import Kernel
from kernelmill.verify.cases.schedule import small_case
from kernelmill.verify.harness import Harness

_TRACE = "trace.ndjson.gz"


def run_kernel(harness: Harness, kernel: Kernel, requires: str | None) -> RunRecord:
    def work(facts: Facts) -> None:
        if is_cuda_cpp(kernel.source) and not harness.device.compiles:
            raise KernelFault("needs-gpu", "CUDA C++ cannot be interpreted")
        for lack in filter(None, map(harness.device.lacks, needs_of(kernel.source, requires))):
            raise KernelFault("unsupported", lack)
        case = small_case(harness.spec, harness.budget)
        facts["call"] = harness.describe(case)
        if harness.device.compiles:
            # The fault may be the tracer's, so only a plain call counts. Held alone, the GPU is on a second try.
            traced = (
                {"untraced": "its first call did not finish"}
                if harness.device.lock.is_held
                else _trace(harness, kernel, case)
            )
            if "untraced" in traced:
                _launch(harness, kernel, case)
        else:
            _launch(harness, kernel, case)
            traced = _trace(harness, kernel, case)
            if "untraced" in traced:  # what the compiler refuses would not have run on a GPU
                with harness.kernel(kernel, "compile") as compiler:
                    harness.compile(compiler, case)
        facts.update(traced)

    return decide(harness, kernel, RunRecord, work)


def _launch(harness: Harness, kernel: Kernel, case: Case) -> None:
    try:
        with harness.kernel(kernel) as worker, contextlib.suppress(OutOfTime):
            harness.launch(worker, case)
    except KernelFault as fault:
        if fault.verdict != "wrong":  # a stray access, which `validate` will find again and explain
            raise


def _trace(harness: Harness, kernel: Kernel, case: Case) -> Facts:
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
        harness.files[_TRACE] = trace
    return {"trace": _TRACE if trace else None}
