"""Rules on how a kernel's programs fill the GPU."""

import math
from collections.abc import Iterator

from kernelmill.benchmark.diagnosis.observation import (
    LAUNCH_BYTES,
    Observation,
    Symptom,
    cost_of,
    is_bound_by_arithmetic,
    programs_of,
)
from kernelmill.benchmark.phrases import counted
from kernelmill.records.measurement import CompiledKernel

_BUSY_SHARE = 0.75
_FEW_WARPS = 4  # on a multiprocessor: one for each of its schedulers
_ROOMY = 4  # programs that would fit on one
_EVEN_ENOUGH = 0.8
_HARMLESS_BYTES = 64  # the sine and cosine keep a small array on the stack
_REGISTER_BYTES = 4


def too_few(seen: Observation, kernel: CompiledKernel) -> Iterator[Symptom]:
    programs, processors = programs_of(kernel), seen.chip.processors
    if not (_is_long(kernel) and programs and kernel.warps and kernel.resident):
        return
    has = f"{kernel.name} has {counted(programs, 'program')} for {processors} multiprocessors"
    waits_for_loads = not (kernel.tma or is_bound_by_arithmetic(kernel))
    if programs < _BUSY_SHARE * processors:
        evidence, slowdown = f"{has}, so {1 - programs / processors:.0%} of them are idle.", processors / programs
    elif programs * kernel.warps <= _FEW_WARPS * processors and kernel.resident >= _ROOMY and waits_for_loads:
        evidence = f"{has}, each of which has room for {kernel.resident}: too few loads are in flight."
        slowdown = 2
    else:
        return
    yield Symptom("too-few-programs", evidence, _grid_line(kernel), seen.gain(cost_of(kernel), slowdown))


def last_wave(seen: Observation, kernel: CompiledKernel) -> Iterator[Symptom]:
    programs, processors = programs_of(kernel), seen.chip.processors
    if not (_is_long(kernel) and kernel.resident):
        return
    # Programs on one multiprocessor share its arithmetic, but hardly slow each other's loads.
    wave = processors * (1 if is_bound_by_arithmetic(kernel) else kernel.resident)
    used = programs / processors / max(math.ceil(programs / processors), 1)
    if programs > wave and used <= _EVEN_ENOUGH:
        waves = math.ceil(programs / wave)
        evidence = (
            f"{kernel.name} runs its {programs} programs in {waves} waves of {wave}, and the last has only "
            f"{programs - (waves - 1) * wave}: the multiprocessors are idle {1 - used:.0%} of the time."
        )
        yield Symptom("last-wave", evidence, _grid_line(kernel), seen.gain(cost_of(kernel), 1 / used))


def alone(seen: Observation, kernel: CompiledKernel) -> Iterator[Symptom]:
    """A program with no loop loads, computes and stores in turn, so only a second can keep the memory busy."""
    has_loop = any(transfer.loop_line for transfer in kernel.transfers)
    is_queued = programs_of(kernel) >= 2 * seen.chip.processors
    if kernel.resident == 1 and is_queued and _is_long(kernel) and not has_loop and not kernel.products:
        evidence = (
            f"Only one program of {kernel.name} fits on a multiprocessor, with {kernel.registers} registers in each of "
            f"{counted(kernel.warps or 0, 'warp')} and {kernel.shared_bytes} bytes of shared memory. Nothing loads "
            "while it computes."
        )
        yield Symptom("occupancy", evidence, _largest_block_line(kernel), seen.gain(cost_of(kernel), 1.3))


def spills(seen: Observation, kernel: CompiledKernel) -> Iterator[Symptom]:
    if kernel.spilled_bytes > _HARMLESS_BYTES:
        evidence = (
            f"Each thread of {kernel.name} spills {kernel.spilled_bytes} bytes beyond its {kernel.registers} registers."
        )
        slowdown = 1.2 + 2 * kernel.spilled_bytes / (_REGISTER_BYTES * max(kernel.registers, 1))
        part = cost_of(kernel) or seen.cost / len(seen.kernels)
        yield Symptom("spills", evidence, _largest_block_line(kernel), seen.gain(part, slowdown))


def _is_long(kernel: CompiledKernel) -> bool:
    """Whether each launch has more to do than to start."""
    return cost_of(kernel) / kernel.launches >= LAUNCH_BYTES


def _grid_line(kernel: CompiledKernel) -> int | None:
    return kernel.launch_line or kernel.line


def _largest_block_line(kernel: CompiledKernel) -> int | None:
    if kernel.products:
        return max(kernel.products, key=lambda matmul: matmul.flops).line or kernel.line
    return max(kernel.transfers, key=lambda transfer: transfer.block).line if kernel.transfers else kernel.line
