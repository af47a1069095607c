"""Whether a call is one that the op's kernels were judged for, and which sizes it has."""

import bisect
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch

from kernelmill.spec.expression import evaluate, names_in

BATCH = "..."
_INT32_ELEMENTS = 2**31 - 1


class Outside(Exception):
    """The call is for torch. The message says why."""


@dataclass(frozen=True)
class TensorRule:
    name: str
    shape: Sequence[str]
    dtype: str | None = None  # None: it follows the others
    dense: bool = False
    order: Sequence[int] | None = None  # of a dense tensor's dimensions, outermost first; None: as they are numbered
    mutated: bool = False
    bound: str | None = None  # its values are indices below this
    markers: Sequence[str | int] = ()  # or one of these: a number, or the scalar of that name


@dataclass(frozen=True)
class ScalarRule:
    name: str
    allowed: Sequence[Any]


@dataclass(frozen=True)
class Call:
    sizes: dict[str, int]  # by axis, and under "..." the product of the batch dimensions
    dtype: str
    scalars: dict[str, Any]  # each as the spec writes it, so 1.0 may have become 1


@dataclass(frozen=True)
class Limits:
    inputs: Sequence[TensorRule | ScalarRule]
    dtypes: Sequence[str]
    axes: dict[str, Sequence[int]]  # the sizes that each can take, in ascending order
    where: Sequence[str] = ()

    def place(self, values: Sequence[Any]) -> Call:
        """Raises Outside."""
        given = list(zip(self.inputs, values, strict=True))
        tensors = [(rule, value) for rule, value in given if isinstance(rule, TensorRule)]
        scalars = {rule.name: _allowed(rule, value) for rule, value in given if isinstance(rule, ScalarRule)}
        if len({tensor.device for _, tensor in tensors}) > 1:
            raise Outside("its inputs are on several devices")
        dtype = self._dtype(tensors)
        for rule, tensor in tensors:
            _check_layout(rule, tensor)
        try:
            sizes = self._sizes(tensors, scalars)
            for relation in self.where:
                if set(names_in(relation)) <= {*sizes, *scalars} and not evaluate(relation, sizes | scalars):
                    raise Outside(f'it breaks the relation "{relation}"')
        except ValueError as error:
            raise Outside(str(error)) from None
        return Call(sizes, dtype, scalars)

    def index_ranges(self, call: Call) -> list[tuple[int, int, list[int]]]:
        """For each input of indices: its place, its bound, and the other values that it may hold."""
        known = {axis: sizes[-1] for axis, sizes in self.axes.items()} | call.sizes | call.scalars
        return [
            (
                at,
                int(evaluate(rule.bound, known)),
                [m for each in rule.markers if (m := known.get(str(each), each)) is not None],
            )
            for at, rule in enumerate(self.inputs)
            if isinstance(rule, TensorRule) and rule.bound
        ]

    def _dtype(self, tensors: Sequence[tuple[TensorRule, torch.Tensor]]) -> str:
        names = [(rule, str(tensor.dtype).removeprefix("torch.")) for rule, tensor in tensors]
        common = next((name for rule, name in names if not rule.dtype), self.dtypes[0])
        if common not in self.dtypes:
            raise Outside(f"{common} is not one of {', '.join(self.dtypes)}")
        for rule, name in names:
            if name != (rule.dtype or common):
                raise Outside(f"{rule.name} is {name}, not {rule.dtype or common}")
        return common

    def _sizes(self, tensors: Sequence[tuple[TensorRule, torch.Tensor]], scalars: dict[str, Any]) -> dict[str, int]:
        extents: list[tuple[str, int]] = []
        batches = set()
        for rule, tensor in tensors:
            fixed = [extent for extent in rule.shape if extent != BATCH]
            leading = tensor.ndim - len(fixed)
            if leading < 0 or (leading and BATCH not in rule.shape):
                raise Outside(f"{rule.name} has the shape {list(tensor.shape)}, not [{', '.join(rule.shape)}]")
            batches |= {tensor.shape[:leading]} if BATCH in rule.shape else set()
            extents += zip(fixed, tensor.shape[leading:], strict=True)
        if len(batches) > 1 or any(0 in batch for batch in batches):
            raise Outside("its batch dimensions differ, or one is empty")
        sizes = {BATCH: math.prod(batches.pop())} if batches else {}
        while extents:
            known = sizes | scalars
            extents.sort(key=lambda entry: (len(set(names_in(entry[0])) - known.keys()), entry[0] not in self.axes))
            sizes |= self._solve(*extents.pop(0), known)
        return sizes

    def _solve(self, extent: str, size: int, known: dict[str, Any]) -> dict[str, int]:
        """The axis, if any, that becomes known when `extent` comes to `size`."""
        if extent not in known and size in self.axes.get(extent, ()):
            return {extent: size}
        unknown = [name for name in names_in(extent) if name not in known]
        if len(unknown) > 1:
            raise Outside(f'no shape tells the axes in "{extent}" apart')
        found = {}
        for axis in unknown:
            ladder = self.axes[axis]
            at = bisect.bisect_left(ladder, float(size), key=lambda rung: evaluate(extent, known | {unknown[0]: rung}))
            found[axis] = ladder[min(at, len(ladder) - 1)]
        if evaluate(extent, known | found) != size:
            raise Outside(f"{extent} = {size} is outside the spec's limits, or does not agree with another input")
        return found


def check_size(tensors: Sequence[torch.Tensor], most_elements: int) -> None:
    """Axes are judged at their largest one at a time. Together they could overflow a grid or an offset."""
    for tensor in tensors:
        reach = sum((size - 1) * step for size, step in zip(tensor.shape, tensor.stride(), strict=True))
        if tensor.numel() > most_elements or reach > max(most_elements, _INT32_ELEMENTS):
            raise Outside(f"an input is larger than the largest that was judged, of {most_elements} elements")


def _allowed(rule: ScalarRule, value: Any) -> Any:
    if value not in rule.allowed:
        raise Outside(f"{rule.name} = {value!r} is not a value of the spec's")
    return rule.allowed[rule.allowed.index(value)]


def _check_layout(rule: TensorRule, tensor: torch.Tensor) -> None:
    if rule.mutated and any(size > 1 and not step for size, step in zip(tensor.shape, tensor.stride(), strict=True)):
        raise Outside(f"{rule.name} is changed in place, and is a broadcast view")
    if rule.dense:
        fits = rule.order is None or len(rule.order) == tensor.ndim
        if not (fits and tensor.permute(list(rule.order or range(tensor.ndim))).is_contiguous()):
            raise Outside(f"{rule.name} is not dense in the order that the spec asks for")
        if tensor.data_ptr() % 16:
            raise Outside(f"{rule.name} does not begin on 16 bytes")
