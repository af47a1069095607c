"""Follows one program through a kernel's IR, working out its addresses and masks from the launch's own arguments.

No memory is read: whatever a load returns counts as zero, and so does every float. That makes a workload of any size
cheap to follow, and errs towards too little traffic where the data decides the path.
"""

import math
import re
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from kernelmill.execution.inspection.mlir import Operation
from kernelmill.records.measurement import SECTOR_BYTES, Direction

TENSOR_SHIFT = 44  # an address is its tensor's number, from 1, above this many bits of offset
DOTS = ("tt.dot", "tt.dot_scaled", "ttng.warp_group_dot", "ttng.tc_gen5_mma", "ttng.tc_gen5_mma_scaled")

_MOST_TRIPS = 4  # that are followed in a `for`; they stand for the rest
_MOST_STEPS = 64  # of a `while`, whose length is not known at its start
_MOST_OPERATIONS = 200_000  # for a tally

_BINARY: dict[str, Callable[[Any, Any], Any]] = {
    "addi": np.add, "subi": np.subtract, "muli": np.multiply, "andi": np.bitwise_and, "ori": np.bitwise_or,
    "xori": np.bitwise_xor, "shli": np.left_shift, "shrsi": np.right_shift, "shrui": np.right_shift,
    "minsi": np.minimum, "minui": np.minimum, "maxsi": np.maximum, "maxui": np.maximum,
    "remsi": np.fmod, "remui": np.fmod, "divui": np.floor_divide, "divsi": lambda a, b: (a - np.fmod(a, b)) // b,
}  # fmt: skip
_COMPARE = {
    "eq": np.equal, "ne": np.not_equal, "lt": np.less, "le": np.less_equal, "gt": np.greater, "ge": np.greater_equal,
}  # fmt: skip
# Values are kept in any shape that broadcasts to their own, so these change nothing.
_UNCHANGED = {
    "tt.splat", "tt.broadcast", "tt.bitcast", "tt.int_to_ptr", "tt.ptr_to_int", "tt.make_tensor_descriptor",
    "arith.extsi", "arith.extui", "arith.trunci", "arith.index_cast", "ttg.convert_layout",
}  # fmt: skip
# With the mask's place among the operands.
_BY_POINTER: dict[str, tuple[Direction, int]] = {
    "tt.load": ("load", 1), "tt.store": ("store", 2), "tt.atomic_rmw": ("atomic", 2), "tt.atomic_cas": ("atomic", 3),
    "ttg.async_copy_global_to_local": ("load", 2),
}  # fmt: skip
_BY_DESCRIPTOR: dict[str, Direction] = {
    "tt.descriptor_load": "load", "tt.descriptor_store": "store", "tt.descriptor_reduce": "atomic",
    "ttng.async_tma_copy_global_to_local": "load", "ttng.async_tma_copy_local_to_global": "store",
}  # fmt: skip
_ELEMENT_BITS = re.compile(r"(?:ptr<|tensordesc<(?:tensor<)?(?:\d+x)+)[a-z]+(\d+)")


class CannotFollow(Exception):
    pass


@dataclass(frozen=True)
class Site:
    """An operation that reaches one tensor."""

    operation: Operation
    direction: Direction
    tensor: int
    loop: Operation | None  # the innermost


@dataclass
class Tally:
    """Sums over the programs that were followed."""

    used: dict[Site, float] = field(default_factory=lambda: defaultdict(float))  # bytes
    fetched: dict[Site, float] = field(default_factory=lambda: defaultdict(float))  # the same in whole sectors
    flops: dict[Operation, float] = field(default_factory=lambda: defaultdict(float))  # of dots and outer products
    operations: int = 0


def element_bytes(operation: Operation) -> int:
    found = _ELEMENT_BITS.search(operation.text)
    return max(int(found[1]) // 8, 1) if found else 1


class Walk:
    """Adds one program to a tally."""

    def __init__(self, tally: Tally, grid: Sequence[int], program: Sequence[int]) -> None:
        self._tally, self._grid, self._program = tally, grid, program
        self._values: dict[str, Any] = {}
        self._broadcasts: set[str] = set()

    def through(self, kernel: Operation, arguments: Sequence[int]) -> None:
        if len(kernel.values) != len(arguments):
            raise CannotFollow("its arguments are not those of the launch")
        self._values.update(zip(kernel.values, arguments, strict=True))
        with np.errstate(all="ignore"):
            self._region(kernel.regions[0], 1.0, None)

    def _read(self, names: Sequence[str]) -> list[Any]:
        return [self._values.get(name, 0) for name in names]

    def _region(self, region: list[Operation], times: float, loop: Operation | None) -> list[Any]:
        """Returns what it yields. `times` is how many runs this one stands for."""
        at = 0
        while at < len(region):
            self._tally.operations += 1
            if self._tally.operations > _MOST_OPERATIONS:
                raise CannotFollow("too many operations")
            operation, at = region[at], at + 1
            if operation.name in ("scf.yield", "scf.condition", "tt.return"):
                return self._read(operation.values)
            if operation.name in ("cf.br", "cf.cond_br"):
                at = self._jump(operation, region)
            else:
                results = self._results(operation, times, loop)
                self._values.update(zip(operation.results, results, strict=False))
        return []

    def _jump(self, operation: Operation, region: list[Operation]) -> int:
        targets = re.findall(r"(\^\w+)(?:\(([^:]*):)?", operation.text)
        label, passed = targets[len(targets) > 1 and not self._read(operation.values)[0]]
        at = next(at for at, other in enumerate(region) if other.name == label)
        self._values.update(zip(region[at].values, self._read(passed.strip().split(", ")), strict=False))
        return at + 1

    def _results(self, operation: Operation, times: float, loop: Operation | None) -> list[Any]:
        name, operands = operation.name, self._read(operation.values)
        if name == "scf.for":
            return self._for(operation, times)
        if name == "scf.while":
            return self._while(operation, times)
        if name == "scf.if":
            branch = operation.regions[:1] if operands[0] else operation.regions[1:]
            return self._region(branch[0], times, loop) if branch else []
        if name in ("tt.call", "ttg.warp_specialize"):
            raise CannotFollow(name)
        if name in _BY_POINTER:
            self._touch(operation, operands, times, loop)
        elif name in _BY_DESCRIPTOR:
            site = Site(operation, _BY_DESCRIPTOR[name], int(operands[0]) >> TENSOR_SHIFT, loop)
            size = math.prod(operation.shapes[0]) * element_bytes(operation)
            self._note(site, times * size, times * size)
        elif name in DOTS:
            a, b = operation.shapes[0], operation.shapes[1 + (name == "tt.dot_scaled" and _scales_a(operation))]
            self._tally.flops[operation] += times * 2 * math.prod(a) * b[-1]
        elif name == "arith.mulf" and self._broadcasts.issuperset(operation.values):
            self._tally.flops[operation] += times * 2 * math.prod(operation.shapes[0])
        elif name == "tt.broadcast":
            self._broadcasts.update(operation.results)
        return [self._value(operation, operands)]

    def _value(self, operation: Operation, operands: list[Any]) -> Any:
        name, text = operation.name, operation.text
        if name in _UNCHANGED:
            return operands[0]
        if function := _BINARY.get(name.removeprefix("arith.")):
            return function(*operands)
        match name:
            case "arith.constant":
                found = re.match(r" (?:dense<)?(-?\d+|true)(?![\w.])", text)
                return 0 if not found else 1 if found[1] == "true" else int(found[1])
            case "arith.cmpi":
                return _COMPARE[text.partition(",")[0][-2:]](*operands).astype(np.int64)
            case "arith.select":
                return np.where(*operands)
            case "tt.addptr":
                return operands[0] + operands[1] * element_bytes(operation)
            case "tt.get_program_id" | "tt.get_num_programs":
                return (self._program if name.endswith("id") else self._grid)["xyz".index(text.split()[0])]
            case "tt.make_range":
                return np.arange(*(int(text.partition(f"{key} = ")[2].split()[0]) for key in ("start", "end")))
            case "tt.expand_dims" | "tt.reshape":
                return np.broadcast_to(operands[0], operation.shapes[0]).reshape(operation.shapes[-1])
            case "tt.trans":
                order = text.partition("array<i32: ")[2].partition(">")[0].split(",")
                return np.broadcast_to(operands[0], operation.shapes[0]).transpose(*map(int, order))
        return 0

    def _for(self, loop: Operation, times: float) -> list[Any]:
        counter, pairs = loop.values[0], loop.values[4:]
        steps = range(*map(int, self._read(loop.values[1:4])))
        carried, weights = self._read(pairs[1::2]), dict.fromkeys(steps[: _MOST_TRIPS - 1], 1.0)
        if len(steps) >= _MOST_TRIPS:
            weights = dict.fromkeys(weights, (len(steps) - 1) / len(weights)) | {steps[-1]: 1.0}  # it may be ragged
        for step, weight in weights.items():
            self._values.update(zip([counter, *pairs[::2]], [step, *carried], strict=True))
            carried = self._region(loop.regions[0], times * weight, loop)
        return carried

    def _while(self, loop: Operation, times: float) -> list[Any]:
        (test, body), carried = loop.regions, self._read(loop.values[1::2])
        for _ in range(_MOST_STEPS):
            self._values.update(zip(loop.values[::2], carried, strict=True))
            goes_on, *passed = self._region(test, times, loop)
            if not goes_on:
                return passed
            self._values.update(zip(body[0].values, passed, strict=False))
            carried = self._region(body, times, loop)
        raise CannotFollow("a long `while`")

    def _touch(self, operation: Operation, operands: list[Any], times: float, loop: Operation | None) -> None:
        direction, mask_at = _BY_POINTER[operation.name]
        pointers, mask = np.broadcast_arrays(operands[0], operands[mask_at] if len(operands) > mask_at else 1)
        places = np.sort(pointers[mask != 0])
        site = Site(operation, direction, int(places[-1] if places.size else pointers.max()) >> TENSOR_SHIFT, loop)
        used, fetched = _distinct(places) * element_bytes(operation), _distinct(places // SECTOR_BYTES) * SECTOR_BYTES
        self._note(site, times * used, times * fetched)

    def _note(self, site: Site, used: float, fetched: float) -> None:
        self._tally.used[site] += used
        self._tally.fetched[site] += fetched


def _distinct(ordered: Any) -> int:
    return int(np.count_nonzero(np.diff(ordered))) + bool(ordered.size)


def _scales_a(dot: Operation) -> bool:
    return dot.text.split()[1] == "scale"
