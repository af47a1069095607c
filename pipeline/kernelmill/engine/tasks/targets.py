"""Compiles a version for GPUs that are not there. Nothing runs, and no verdict depends on it."""

from kernelmill.errors import KernelFault
from kernelmill.execution.cuda_cpp import needs_more_than_triton, needs_of
from kernelmill.execution.devices.base import misfit
from kernelmill.execution.devices.chips import CHIPS
from kernelmill.records.measurement import Chip, CompiledKernel
from kernelmill.records.targets import Build, TargetsRecord
from kernelmill.records.version import WriteRecord
from kernelmill.spec.case import Backward
from kernelmill.spec.kernel import Kernel
from kernelmill.spec.words import BYTES_OF
from kernelmill.verify.cases.sizes import resized
from kernelmill.verify.harness import Harness
from kernelmill.verify.retry import retrying_alone

_ONE_TILE = 512  # a row that is never longer, such as a head, is taken whole, and so sets a kernel's shared memory


def compile_for_targets(harness: Harness, kernel: Kernel, written: WriteRecord) -> TargetsRecord:
    builds = {target: build_for(harness, kernel, written, chip) for target, chip in CHIPS.items()}
    return TargetsRecord(op=written.op, version=written.version, builds=builds)


def build_for(harness: Harness, kernel: Kernel, written: WriteRecord, chip: Chip) -> Build:
    if not written.passed:
        return Build(outcome="not tried", reason=written.reason)
    if needs_more_than_triton(kernel.source, written.requires):
        return Build(outcome="not tried", reason="it is CUDA C++")
    if unmet := [word for word in needs_of(kernel.source, written.requires) if misfit(word, chip.target)]:
        return Build(outcome="not tried", reason=f"it requires {unmet[0]}")

    spec, first = harness.spec, harness.spec.workload_cases[0]
    untimed = [
        dtype for dtype in spec.dtypes if BYTES_OF[dtype] not in {BYTES_OF[c.dtype] for c in spec.workload_cases}
    ]
    cases = [*spec.workload_cases, *(first.model_copy(update={"dtype": dtype}) for dtype in untimed)]
    rows = {str(tensor.shape[-1]) for tensor in spec.tensors.values() if tensor.shape} & spec.limits.keys()
    short = {axis: spec.largest(axis) for axis in sorted(rows) if spec.largest(axis) <= _ONE_TILE}
    widest = [resized(first, short).model_copy(update={"dtype": dtype}) for dtype in (first.dtype, *untimed)]
    cases += [case for case in widest if case not in cases and not spec.objection(case)]
    cases += [case.model_copy(update={"backward": Backward()}) for case in cases if spec.gradients]

    def compile_workloads() -> list[CompiledKernel]:
        with harness.kernel(kernel, "compile", chip=chip) as compiler:
            return [kernel for case in cases for kernel in harness.compile(compiler, case, chip.target)]

    try:
        kernels = retrying_alone(harness, compile_workloads)
    except KernelFault as fault:
        is_too_large = fault.failure.code == "out-of-resources"
        return Build(outcome="does not fit" if is_too_large else "fails", reason=fault.reason)
    if not kernels:
        return Build(outcome="not tried", reason="it launches no Triton kernel without a GPU")
    most = {
        part: max(getattr(kernel, part) for kernel in kernels)
        for part in ("registers", "spilled_bytes", "shared_bytes")
    }
    return Build(outcome="builds", **most)
