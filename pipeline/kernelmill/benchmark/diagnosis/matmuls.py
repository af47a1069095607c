"""Rules on a kernel's matmuls."""

from collections.abc import Iterator

from kernelmill.benchmark.diagnosis.observation import (
    PLAIN_FLOPS,
    Observation,
    Symptom,
    arithmetic_of,
    cost_of,
    is_bound_by_arithmetic,
    moved,
)
from kernelmill.records.measurement import CompiledKernel

_HEAVY_SHARE = 0.5  # of the time that the kernel's traffic takes
_LEAST_REUSE = 80  # operations for each element loaded: a tile of 64 x 64 has 64, one of 128 x 64 has 85


def missed_tensor_cores(seen: Observation, kernel: CompiledKernel) -> Iterator[Symptom]:
    missed = [matmul for matmul in kernel.products if not matmul.instruction]
    flops, traffic = sum(matmul.flops for matmul in missed), moved(kernel.transfers)
    if traffic and flops / PLAIN_FLOPS >= _HEAVY_SHARE * traffic:
        worst = max(missed, key=lambda matmul: matmul.flops)
        what = "A product of two broadcast blocks" if worst.by_hand else "This tl.dot"
        evidence = (
            f"{what} compiles to plain multiplies and adds. {kernel.name} makes {flops / traffic:.0f} such operations "
            "for each byte that it has to move."
        )
        yield Symptom("tensor-cores", evidence, worst.line, flops / PLAIN_FLOPS / (seen.cost + traffic))


def older_instruction(seen: Observation, kernel: CompiledKernel) -> Iterator[Symptom]:
    older = [matmul for matmul in kernel.products if matmul.instruction == "mma"]
    is_all = len(older) == sum(not matmul.by_hand for matmul in kernel.products)
    if older and is_all and seen.chip.target == "sm_90" and is_bound_by_arithmetic(kernel):
        evidence = "This tl.dot compiles to mma, and only wgmma reaches the full rate of sm_90's tensor cores."
        line = max(older, key=lambda matmul: matmul.flops).line
        yield Symptom("tensor-cores", evidence, line, seen.gain(cost_of(kernel), 1.5))


def small_tiles(seen: Observation, kernel: CompiledKernel) -> Iterator[Symptom]:
    matmuls = [matmul for matmul in kernel.products if matmul.instruction]
    loaded = sum(transfer.bytes / transfer.element_bytes for transfer in kernel.transfers if transfer.kind == "load")
    if not (loaded and len(matmuls) == len(kernel.products) and arithmetic_of(kernel) > 2 * moved(kernel.transfers)):
        return
    if (reuse := sum(matmul.flops for matmul in matmuls) / loaded) < _LEAST_REUSE:
        evidence = (
            f"{kernel.name} makes {reuse:.0f} operations for each element that it loads, where a tile of 128 x 128 "
            "makes 128: the tensor cores wait for the L2."
        )
        line = max(matmuls, key=lambda matmul: matmul.flops).line
        yield Symptom("small-tiles", evidence, line, seen.gain(cost_of(kernel), 128 / max(reuse, 1)))
