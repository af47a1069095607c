"""What a kernel's launches ask of each tensor, and how much they multiply, from a walk of a few of their programs."""

import math
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any, Literal, TypeVar

import numpy as np
import torch

from kernelmill.execution.devices.interpreter.compiler import Launch
from kernelmill.execution.inspection.mlir import Operation, kernel_in
from kernelmill.execution.inspection.walk import DOTS, TENSOR_SHIFT, CannotFollow, Site, Tally, Walk, element_bytes
from kernelmill.records.listing import Listing
from kernelmill.records.measurement import Transfer

Flops = Counter[tuple[int | None, bool]]  # by line, and whether the matmul is made by hand
Item = TypeVar("Item")

_MOST_LAUNCHES, _MOST_PROGRAMS = 4, 8
_STRIDE = (math.sqrt(5) - 1) / 2  # a sample at multiples of it follows no period of the grid


class Survey:
    """Of one call, whose tensors it numbers."""

    def __init__(self, launches: Sequence[Launch]) -> None:
        self._numbers: dict[int, int] = {}  # by the address of a storage
        self._firsts: list[tuple[Launch, torch.UntypedStorage]] = []
        self._sweeps: dict[tuple[int, Operation | None], int] = {}
        for launch in launches:
            for tensor in _tensors_in(tuple(launch.arguments.values())):
                if (storage := tensor.untyped_storage()).data_ptr() not in self._numbers:
                    self._firsts.append((launch, storage))
                    self._numbers[storage.data_ptr()] = len(self._firsts)

    def of(self, launches: Sequence[Launch], listing: Listing) -> tuple[list[Transfer], Flops]:
        """For all launches of one kernel. Both are empty if its IR holds something that a walk cannot follow."""
        transfers, flops, sample = list[Transfer](), Flops(), _sample(launches, _MOST_LAUNCHES)
        try:
            kernel = kernel_in(listing.stages.get("ttir") or listing.stages["ttgir"])
            for launch in sample:
                tally, scale = self._walk(kernel, launch)
                scale *= len(launches) / len(sample)
                known = [site for site in tally.used if 0 < site.tensor <= len(self._firsts)]
                transfers += [self._transfer(launch, site, tally, scale) for site in known]
                for operation, count in tally.flops.items():
                    flops[operation.line, operation.name not in DOTS] += round(count * scale)
        except (CannotFollow, ArithmeticError, AttributeError, LookupError, TypeError, ValueError) as error:
            print(f"the addresses of {launches[0].kernel.name} could not be followed: {error!r}")
            return [], Flops()
        return transfers, flops

    def _walk(self, kernel: Operation, launch: Launch) -> tuple[Tally, float]:
        """With the factor from the programs that were followed to all."""
        signature, tally = launch.kernel.src.signature, Tally()
        arguments = [word for name, value in launch.arguments.items() for word in self._words(signature[name], value)]
        grid = (*launch.grid, 1, 1, 1)[:3]
        programs = _sample(range(math.prod(grid)), _MOST_PROGRAMS)
        for program in programs:
            Walk(tally, grid, [int(at) for at in np.unravel_index(program, grid, order="F")]).through(kernel, arguments)
        return tally, math.prod(grid) / max(len(programs), 1)

    def _words(self, kind: Any, value: Any) -> Iterator[int]:
        """An argument as the IR's function takes it."""
        if isinstance(kind, tuple):
            for pair in zip(kind, value, strict=True):
                yield from self._words(*pair)
        elif kind != "constexpr":
            tensor = next(_tensors_in(value), None)
            yield self._address(tensor) if tensor is not None else int(value) if isinstance(value, int) else 0
            if kind.startswith("tensordesc"):
                yield from (*value.shape, *value.strides)

    def _address(self, tensor: torch.Tensor) -> int:
        start = tensor.untyped_storage().data_ptr()
        return (self._numbers[start] << TENSOR_SHIFT) + tensor.data_ptr() - start

    def _transfer(self, launch: Launch, site: Site, tally: Tally, scale: float) -> Transfer:
        first, storage = self._firsts[site.tensor - 1]
        origin: Literal["input", "earlier launch", "new"] = "new" if first is launch else "earlier launch"
        names = (
            name
            for name, value in launch.arguments.items()
            if any(tensor.untyped_storage().data_ptr() == storage.data_ptr() for tensor in _tensors_in(value))
        )
        return Transfer(
            kind=site.direction,
            line=site.operation.line,
            argument=next(names, "a tensor"),
            tensor=site.tensor,
            tensor_bytes=storage.nbytes(),
            origin=origin if storage.resizable() else "input",  # an input's storage is a slice of a larger one
            bytes=round(tally.used[site] * scale),
            fetched_bytes=round(tally.fetched[site] * scale),
            block=math.prod(site.operation.shapes[0]),
            element_bytes=element_bytes(site.operation),
            sweep=self._sweeps.setdefault((id(launch), site.loop), len(self._sweeps)),
            loop_line=site.loop.line if site.loop else None,
            tma="tensordesc" in site.operation.text,
        )


def largest_argument(launch: Launch) -> int:
    return max((tensor.nbytes for tensor in _tensors_in(tuple(launch.arguments.values()))), default=0)


def _tensors_in(value: Any) -> Iterator[torch.Tensor]:
    if isinstance(value, torch.Tensor):
        yield value
    elif isinstance(value, tuple):
        for item in value:
            yield from _tensors_in(item)
    elif hasattr(value, "base"):  # a tensor descriptor, or triton.reinterpret's wrapper
        yield from _tensors_in(value.base)


def _sample(items: Sequence[Item], most: int) -> Sequence[Item]:
    if len(items) <= most:
        return items
    return [items[int((part + (part + 1) * _STRIDE % 1) * len(items) / most)] for part in range(most)]
