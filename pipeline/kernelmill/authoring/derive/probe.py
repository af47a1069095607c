"""Calls a reference on the CPU with one number all over an integer input, and watches what it does with that."""

import bisect
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

Inputs = dict[str, Any]

_REACH = 64  # a bound is looked for up to this many times the longest dimension
_FEWER = 0.75  # short of 1, since an element may get its old value by chance
# For `position OP value`, how far past the last position the value still changes the outcome.
_COMPARISONS = {"lt": 1, "ge": 1, "le": 0, "gt": 0, "eq": 0, "ne": 0}
_MIRRORED = {"lt": "gt", "gt": "lt", "le": "ge", "ge": "le"}
_OVERWRITES = {"index_put", "_index_put_impl", "index_copy", "scatter"}
_ACCUMULATES = {"index_add", "index_reduce", "scatter_add", "scatter_reduce"}


@dataclass(frozen=True)
class Limit:
    highest: int  # of the values that mean anything to the reference
    is_silent: bool  # it takes higher ones too, as it would a length that only makes a mask


class Probe:
    """`blanks` gives the inputs' shapes and dtypes, and the scalars. Integer inputs that are not `given` hold ones."""

    def __init__(self, run: Callable[[Inputs], Any], blanks: Inputs, given: Mapping[str, torch.Tensor]) -> None:
        self._run, generator = run, torch.Generator().manual_seed(0)
        self._tensors = {
            name: (torch.rand(blank.shape, generator=generator) + 1).to(blank.dtype)
            for name, blank in blanks.items()
            if isinstance(blank, torch.Tensor)
        } | dict(given)
        self._inputs = blanks | self._tensors

    def outcome(self, fills: Mapping[str, int | torch.Tensor]) -> list[torch.Tensor] | None:
        """The results, and then all the other tensors as it leaves them. None if it raises."""
        own = {name: tensor.clone() for name, tensor in self._tensors.items()}
        try:
            own |= {name: own[name].copy_(torch.as_tensor(value)) for name, value in fills.items()}
            results = [leaf for leaf in tree_leaves(self._run(self._inputs | own)) if isinstance(leaf, torch.Tensor)]
        except Exception:
            return None
        return [*results, *(tensor for name, tensor in own.items() if name not in fills)]

    def tells_apart(self, name: str, one: int, other: int) -> bool:
        """Whether it takes both values, and they give different results."""
        first, second = self.outcome({name: one}), self.outcome({name: other})
        return first is not None and second is not None and not all(map(_same, first, second))

    def is_defined(self, name: str, value: int) -> bool:
        found = self.outcome({name: value})
        return found is not None and not any(tensor.double().isnan().any() for tensor in found)

    def limit(self, name: str, largest_seen: int) -> Limit | None:
        """None if no size bounds its values, or if they decide a result's shape."""
        shapes = [[tensor.shape for tensor in self.outcome({name: value}) or ()] for value in (1, 2)]
        if not shapes[0] or shapes[0] != shapes[1]:
            return None
        longest = max(size for tensor in self._tensors.values() for size in (1, *tensor.shape))
        values = range(min(max(_REACH * longest, 4 * largest_seen), torch.iinfo(self._tensors[name].dtype).max))
        with _Extents(values[-1]) as extents:
            is_silent = self.outcome({name: values[-1]}) is not None
        if is_silent:
            return Limit(min(extents.found), is_silent=True) if extents.found else None
        refused = bisect.bisect_left(values, True, lo=3, key=lambda value: self.outcome({name: value}) is None)
        return Limit(refused - 1, is_silent=False)

    def is_overwritten_through(self, name: str, highest: int) -> bool:
        """Whether its values choose where something is stored, so that two equal ones would collide."""
        own = self._tensors[name]
        with _Stores(own.numel(), highest) as stores:
            by_equal = self._count_changes(name, highest)
        by_distinct = self._count_changes(name, torch.arange(own.numel()).view(own.shape) % (highest + 1))
        return stores.overwrites_there or (by_equal < _FEWER * by_distinct and not stores.accumulates)

    def _count_changes(self, name: str, values: int | torch.Tensor) -> int:
        """Of the elements of the other inputs."""
        before = [tensor for other, tensor in self._tensors.items() if other != name]
        pairs = zip(reversed(before), reversed(self.outcome({name: values}) or []), strict=False)
        return sum(int((old.double() != new.double()).sum()) for old, new in pairs)


def _same(one: torch.Tensor, other: torch.Tensor) -> bool:
    return one.shape == other.shape and torch.allclose(one.double(), other.double(), 0, 0, equal_nan=True)


class _Extents(TorchDispatchMode):
    """Where a value far past all sizes is held against positions or ends a slice, notes the last that would matter."""

    def __init__(self, value: int) -> None:
        super().__init__()
        self._value, self.found = value, list[int]()

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = func.overloadpacket.__name__
        if name == "slice":
            shifts = [self._shift(end) for end in args[2:4]]
            self.found += [args[0].shape[args[1]] - shift for shift in shifts if shift is not None]
        elif name in _COMPARISONS:
            for positions, value, test in (*args[:2], name), (args[1], args[0], _MIRRORED.get(name, name)):
                if (shift := self._shift(value)) is not None and (last := _last_position(positions)):
                    self.found.append(last + _COMPARISONS[test] - shift)
        return func(*args, **(kwargs or {}))

    def _shift(self, value: Any) -> int | None:
        """What has been added to the value, at most. None if this is something else."""
        if isinstance(value, torch.Tensor) and value.numel() and not value.is_floating_point():
            value = int(value.max())
        is_near = type(value) is int and abs(value - self._value) < self._value // 4
        return value - self._value if is_near else None


def _last_position(value: Any) -> int | None:
    """Of a tensor that holds 0, 1, 2 and so on."""
    if not isinstance(value, torch.Tensor) or value.dtype not in (torch.int32, torch.int64):
        return None
    distinct = value.unique().tolist()
    return len(distinct) - 1 if distinct == list(range(len(distinct))) and distinct else None


class _Stores(TorchDispatchMode):
    def __init__(self, count: int, value: int) -> None:
        super().__init__()
        self._count, self._value = count, value
        self.overwrites_there = False  # a scatter takes the input as it is
        self.accumulates = False

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = func.overloadpacket.__name__.removesuffix("_")
        named = dict(zip((each.name for each in func._schema.arguments), args, strict=False)) | (kwargs or {})
        if name in _OVERWRITES and not (named.get("accumulate") or named.get("reduce")):
            keys = [key for key in tree_leaves(named.get("indices", named.get("index"))) if key is not None]
            is_one_to_a_row = name == "scatter" and keys[0].shape[named["dim"]] == 1
            self.overwrites_there |= len(keys) == 1 and not is_one_to_a_row and self._is_the_input(keys[0])
        elif name in _OVERWRITES or name in _ACCUMULATES:
            self.accumulates = True
        return func(*args, **(kwargs or {}))

    def _is_the_input(self, key: torch.Tensor) -> bool:
        return key.numel() >= self._count and bool((key == self._value).all())
