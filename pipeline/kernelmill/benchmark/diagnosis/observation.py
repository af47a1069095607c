"""What is known of one version on one workload, and a rough model of where its time goes.

The model counts in bytes, and turns operations into the bytes that take as long. It only weighs a flaw against the
rest of the call: no report shows it as a time.
"""

import math
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property

from kernelmill.records.measurement import Chip, CompiledKernel, Timing, Transfer, Work

# The operations that take as long as a byte on an H200, with and without the tensor cores, and likewise for a launch.
TENSOR_CORE_FLOPS, PLAIN_FLOPS = 185, 12
LAUNCH_BYTES = 5e6

_REACHED_SHARE = 0.1


@dataclass(frozen=True)
class Symptom:
    kind: str  # also its topic in knowledge/findings.md
    evidence: str
    line: int | None
    gain: float  # the share of the call that the model puts down to it


@dataclass(frozen=True)
class Observation:
    kernels: list[CompiledKernel]
    chip: Chip
    weight: float = 1.0
    timing: Timing | None = None
    work: Work | None = None
    rival_us: float | None = None  # the least time of any baseline or version
    allows_torch: bool = False  # the spec leaves some of the arithmetic to torch
    counted_ratio: float | None = None  # without a GPU: bytes moved over the least possible
    counted_launches: int = 0  # likewise, torch's among them; 0 unless the interpreter ran the workload at its own size

    @cached_property
    def transfers(self) -> list[Transfer]:
        return [transfer for kernel in self.kernels for transfer in kernel.transfers]

    @cached_property
    def is_followed(self) -> bool:
        """Whether every kernel's transfers are known. Those that miss most of a tensor may be steered by its data."""
        return bool(self.kernels) and all(
            sum(transfer.bytes for transfer in kernel.transfers) > _REACHED_SHARE * kernel.argument_bytes
            for kernel in self.kernels
        )

    @cached_property
    def cost(self) -> float:
        least = self.work.bytes if self.work else max((kernel.argument_bytes for kernel in self.kernels), default=0)
        return max(sum(map(cost_of, self.kernels)), 0 if self.is_followed else least, 1)

    @cached_property
    def is_small(self) -> bool:
        """Whether one launch takes longer than the least work."""
        if self.work:
            return self.work.bound == "launch"
        once = {(t.tensor, t.kind): t.tensor_bytes for t in self.transfers}
        arithmetic = sum(map(arithmetic_of, self.kernels))
        return self.is_followed and max(min(sum(once.values()), self.cost), arithmetic) < LAUNCH_BYTES

    def gain(self, part: float, slowdown: float) -> float:
        """If that part of the cost takes so many times as long as the model has it."""
        lost = part * (slowdown - 1)
        return lost / (self.cost + lost)


def programs_of(kernel: CompiledKernel) -> int:
    return math.prod(kernel.grid) * kernel.cluster


def moved(transfers: Iterable[Transfer]) -> int:
    """Bytes, where a cache serves all that one sweep asks of a tensor beyond its size."""
    asked, sizes = Counter[tuple[int, int, str]](), {}
    for transfer in transfers:
        asked[transfer.tensor, transfer.sweep, transfer.kind] += transfer.bytes
        sizes[transfer.tensor] = transfer.tensor_bytes
    return sum(min(size, sizes[tensor]) for (tensor, _, _), size in asked.items())


def arithmetic_of(kernel: CompiledKernel) -> float:
    return sum(p.flops / (TENSOR_CORE_FLOPS if p.instruction else PLAIN_FLOPS) for p in kernel.products)


def cost_of(kernel: CompiledKernel) -> float:
    return max(moved(kernel.transfers), arithmetic_of(kernel))


def is_bound_by_arithmetic(kernel: CompiledKernel) -> bool:
    return arithmetic_of(kernel) > moved(kernel.transfers)
