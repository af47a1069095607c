"""Whether a call is one that the op's kernels were judged for, and which sizes it has."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch._subclasses.fake_tensor import is_fake

from kernelmill.export.runtime.regions import Features, features_of, layout_of
from kernelmill.spec.binding import BATCH, bind_shapes
from kernelmill.spec.expression import evaluate, names_in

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
    bound: str | None = None  # its values are integers below this
    least: str = "0"  # and no smaller than this
    markers: Sequence[str | int] = ()  # or one of these: a number, or the scalar of that name
    rows: bool = False  # its last stride is 1


@dataclass(frozen=True)
class Interval:
    low: float
    high: float

    def __contains__(self, value: float) -> bool:
        return self.low <= value <= self.high


@dataclass(frozen=True)
class ScalarRule:
    name: str
    allowed: Sequence[Any] | Interval


@dataclass(frozen=True)
class Call:
    sizes: dict[str, int]  # by axis, and under "..." the product of the batch dimensions
    dtype: str
    scalars: dict[str, Any]  # each as the spec writes it, so 1.0 may have become 1


class IndexRange(NamedTuple):
    place: int  # of the input
    low: int
    high: int
    markers: list[int]  # the other values that it may hold


@dataclass(frozen=True)
class Limits:
    inputs: Sequence[TensorRule | ScalarRule]
    dtypes: Sequence[str]
    axes: dict[str, Sequence[int]]  # the sizes that each can take, in ascending order
    where: Sequence[str] = ()

    def place(self, values: Sequence[Any]) -> Call:
        """Raises Outside."""
        given = list(zip(self.inputs, values, strict=True))
        tensors = [(rule, value) for rule, value in given if isinstance(rule, TensorRule) and value is not None]
        scalars = {rule.name: _allowed(rule, value) for rule, value in given if isinstance(rule, ScalarRule)}
        if len({tensor.device for _, tensor in tensors}) > 1:
            raise Outside("its inputs are on several devices")
        dtype = self._dtype(tensors)
        for rule, tensor in tensors:
            _check_layout(rule, tensor)
        try:
            shapes = [(rule.name, rule.shape, tensor.shape) for rule, tensor in tensors]
            sizes, batch = bind_shapes(shapes, self.axes, scalars)
            sizes |= {BATCH: math.prod(batch)} if any(BATCH in rule.shape for rule, _ in tensors) else {}
            for relation in self.where:
                if set(names_in(relation)) <= {*sizes, *scalars} and not evaluate(relation, sizes | scalars):
                    raise Outside(f'it breaks the relation "{relation}"')
        except ValueError as error:
            raise Outside(str(error)) from None
        return Call(sizes, dtype, scalars)

    def index_ranges(self, call: Call) -> list[IndexRange]:
        """An axis that no shape of the call tells may have any of its sizes."""
        ends = [{axis: sizes[at] for axis, sizes in self.axes.items()} | call.sizes | call.scalars for at in (0, -1)]
        return [
            IndexRange(
                at,
                min(math.ceil(evaluate(rule.least, known)) for known in ends),
                max(math.floor(evaluate(rule.bound, known)) for known in ends) - 1,
                [m for each in rule.markers if (m := call.scalars.get(str(each), each)) is not None],
            )
            for at, rule in enumerate(self.inputs)
            if isinstance(rule, TensorRule) and rule.bound
        ]

    def features(self, call: Call, values: Sequence[Any]) -> Features:
        given = list(zip(self.inputs, values, strict=True))
        layouts = {
            rule.name: "absent" if value is None else layout_of(value.shape, value.stride())
            for rule, value in given
            if isinstance(rule, TensorRule) and not rule.dense
        }
        choices = {rule.name: call.scalars[rule.name] for rule, _ in given if _is_choice(rule)}
        shapes = [rule.shape for rule in self.inputs if isinstance(rule, TensorRule)]
        return features_of(call.sizes, shapes, call.dtype, choices, layouts)

    def changed(self, values: Sequence[Any]) -> list[torch.Tensor]:
        """The tensors that the op changes."""
        given = zip(self.inputs, values, strict=True)
        return [value for rule, value in given if isinstance(rule, TensorRule) and rule.mutated]

    def floats(self) -> dict[int, Interval]:
        """The ranges of the floats that have one, by their place."""
        scalars = [(at, rule) for at, rule in enumerate(self.inputs) if isinstance(rule, ScalarRule)]
        return {at: rule.allowed for at, rule in scalars if isinstance(rule.allowed, Interval)}

    def unrelated_floats(self) -> dict[int, Interval]:
        """Those of them that no formula uses."""
        tensors = [rule for rule in self.inputs if isinstance(rule, TensorRule)]
        formulas = [*self.where, *(text for rule in tensors for text in (*rule.shape, rule.least, rule.bound or "0"))]
        used = {name for formula in formulas if formula != BATCH for name in names_in(formula)}
        return {at: allowed for at, allowed in self.floats().items() if self.inputs[at].name not in used}

    def _dtype(self, tensors: Sequence[tuple[TensorRule, torch.Tensor]]) -> str:
        names = [(rule, str(tensor.dtype).removeprefix("torch.")) for rule, tensor in tensors]
        common = next((name for rule, name in names if not rule.dtype), self.dtypes[0])
        if common not in self.dtypes:
            raise Outside(f"{common} is not one of {', '.join(self.dtypes)}")
        for rule, name in names:
            if name != (rule.dtype or common):
                raise Outside(f"{rule.name} is {name}, not {rule.dtype or common}")
        return common


def check_size(tensors: Sequence[torch.Tensor], most_elements: int) -> None:
    """Axes are judged at their largest one at a time. Together they could overflow a grid or an offset."""
    for tensor in tensors:
        reach = sum((size - 1) * step for size, step in zip(tensor.shape, tensor.stride(), strict=True))
        if tensor.numel() > most_elements or reach > max(most_elements, _INT32_ELEMENTS):
            raise Outside(f"an input is larger than the largest that was judged, of {most_elements} elements")


def _is_choice(rule: TensorRule | ScalarRule) -> bool:
    return isinstance(rule, ScalarRule) and isinstance(rule.allowed, list) and len(rule.allowed) > 1


def _allowed(rule: ScalarRule, value: Any) -> Any:
    if value not in rule.allowed:
        raise Outside(f"{rule.name} = {value!r} is not a value of the spec's")
    return value if isinstance(rule.allowed, Interval) else rule.allowed[rule.allowed.index(value)]


def _check_layout(rule: TensorRule, tensor: torch.Tensor) -> None:
    if rule.mutated and any(size > 1 and not step for size, step in zip(tensor.shape, tensor.stride(), strict=True)):
        raise Outside(f"{rule.name} is changed in place, and is a broadcast view")
    if rule.rows and tensor.ndim and tensor.numel() and tensor.stride(-1) != 1:
        raise Outside(f"the last stride of {rule.name} is not 1")
    if rule.dense:
        fits = rule.order is None or len(rule.order) == tensor.ndim
        if not (fits and tensor.permute(list(rule.order or range(tensor.ndim))).is_contiguous()):
            raise Outside(f"{rule.name} is not dense in the order that the spec asks for")
        if not is_fake(tensor) and tensor.data_ptr() % 16:
            raise Outside(f"{rule.name} does not begin on 16 bytes")
