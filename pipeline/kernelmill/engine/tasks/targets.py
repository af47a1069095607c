"""Compiles a version for GPUs that are not there. Nothing runs, and no verdict depends on it."""

from kernelmill.errors import KernelFault
from kernelmill.execution.cuda_cpp import needs_more_than_triton, needs_of
from kernelmill.execution.devices.base import misfit
from kernelmill.execution.devices.chips import CHIPS
from kernelmill.records.measurement import Chip, CompiledKernel
from kernelmill.records.targets import Build, TargetsRecord
from kernelmill.records.version import WriteRecord
from kernelmill.spec.kernel import Kernel
from kernelmill.verify.harness import Harness
from kernelmill.verify.retry import retrying_alone


def compile_for_targets(harness: Harness, kernel: Kernel, written: WriteRecord) -> TargetsRecord:
    builds = {target: _build(harness, kernel, written, chip) for target, chip in CHIPS.items()}
    return TargetsRecord(op=written.op, version=written.version, builds=builds)


def _build(harness: Harness, kernel: Kernel, written: WriteRecord, chip: Chip) -> Build:
    if not written.passed:
        return Build(outcome="not tried", reason=written.reason)
    if needs_more_than_triton(kernel.source, written.requires):
        return Build(outcome="not tried", reason="it is CUDA C++")
    if unmet := [word for word in needs_of(kernel.source, written.requires) if misfit(word, chip.target)]:
        return Build(outcome="not tried", reason=f"it requires {unmet[0]}")

    cases = [
        *harness.spec.workload_cases,
        *(harness.with_backward().spec.workload_cases if harness.spec.gradients else ()),
    ]

    def compile_workloads() -> list[CompiledKernel]:
        with harness.kernel(kernel, "compile", chip=chip) as compiler:
            return [kernel for case in cases for kernel in harness.compile(compiler, case, chip.target)]

    try:
        kernels = retrying_alone(harness, compile_workloads)
    except KernelFault as fault:
        return Build(
            outcome="does not fit" if fault.failure.code == "out-of-resources" else "fails", reason=fault.reason
        )
    if not kernels:
        return Build(outcome="not tried", reason="it launches no Triton kernel without a GPU")
    most = {
        part: max(getattr(kernel, part) for kernel in kernels)
        for part in ("registers", "spilled_bytes", "shared_bytes")
    }
    return Build(outcome="builds", **most)
