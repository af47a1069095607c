"""The facts of each kernel that one call launches."""

import math
from collections.abc import Sequence

from kernelmill.execution.devices.interpreter.compiler import Launch, resources_of
from kernelmill.execution.inspection import compile_times
from kernelmill.execution.inspection.facts import facts_in
from kernelmill.execution.inspection.listings import listing_of
from kernelmill.execution.inspection.places import definition_line, launch_line
from kernelmill.execution.inspection.transfers import Survey, largest_argument
from kernelmill.records.listing import Listing
from kernelmill.records.measurement import Chip, CompiledKernel

_REGISTER_UNIT, _RESERVED_SHARED_BYTES = 256, 1024  # for a warp; for a program


def describe(
    launches: Sequence[Launch], chip: Chip, *, autotuned: bool
) -> tuple[list[CompiledKernel], dict[str, Listing]]:
    """In the order of their first launches, and the listings by the kernels' keys."""
    by_key: dict[str, list[Launch]] = {}
    for launch in launches:
        by_key.setdefault(launch.kernel.hash[:16], []).append(launch)
    kernels, listings, survey = [], {}, Survey(launches)
    for key, own in by_key.items():
        largest = max(own, key=lambda launch: math.prod(launch.grid))
        resources, metadata = resources_of(largest.kernel), largest.kernel.metadata
        listings[key] = listing_of(largest.kernel)
        transfers, flops = survey.of(own, listings[key])
        resident = resident_programs(resources, metadata.num_warps, chip)
        facts = {
            "key": key,
            "line": definition_line(largest.function),
            "launch_line": launch_line(largest.function),
            "grid": list(largest.grid),
            "cluster": metadata.num_ctas,
            "launches": len(own),
            "warps": metadata.num_warps,
            "stages": metadata.num_stages,
            "resident": resident,
            "occupancy": round(resident * metadata.num_warps * chip.warp_size / chip.threads, 3),
            "argument_bytes": largest_argument(largest),
            "transfers": transfers,
            "compile_s": compile_times.seconds_for(largest.kernel),
            "autotuned": autotuned,
        }
        kernels.append(resources.model_copy(update=facts | facts_in(listings[key], flops)))
    return kernels, listings


def resident_programs(kernel: CompiledKernel, warps: int, chip: Chip) -> int:
    """How many fit on one multiprocessor at a time, by NVIDIA's rules."""
    per_warp = math.ceil(max(kernel.registers, 1) * chip.warp_size / _REGISTER_UNIT) * _REGISTER_UNIT
    by_registers = chip.registers // 4 // per_warp * 4 // warps  # a warp's lie in one quarter of the file
    by_shared = (chip.shared_bytes + _RESERVED_SHARED_BYTES) // (kernel.shared_bytes + _RESERVED_SHARED_BYTES)
    return min(chip.programs, chip.threads // (warps * chip.warp_size), by_registers, by_shared)
