"""A spec from the tensors of one call and the function that takes them."""

import contextlib
import itertools
from collections.abc import Callable, Collection, Mapping
from typing import Any

import torch

from kernelmill.api.axes import Axis, Change, find_axes
from kernelmill.authoring.derive.draft import dtype_of, outputs_of
from kernelmill.errors import UsageError
from kernelmill.verify.behaviour import Draws

Inputs = dict[str, Any]

_TRIED_SIZE = 16  # along each axis, for a call that needs values
_WIDEST, _WIDE_ROW = 2**15 + 1, 2**12 + 1  # just past the blocks that kernels often take a row in


class Derivation:
    """`content` holds the spec's keys. Its `make_inputs` has to give the inputs in `kept` and `following`."""

    def __init__(self, reference: Callable[[Inputs], Any], inputs: Inputs, keywords: Collection[str]) -> None:
        self._reference, self._inputs = reference, inputs
        self.tensors = {name: value for name, value in inputs.items() if isinstance(value, torch.Tensor)}
        self.dtype = dtype_of(max(self.tensors.values(), key=torch.is_floating_point))
        self._device: str | None = "meta"
        mutates, self.is_random = self._watch_the_example()
        indices = {name: bound for name in self.tensors if (bound := self._index_bound(name, mutates))}
        self.kept = [name for name in self.tensors if self._is_structured(name) and name not in indices]
        self.axes: dict[str, Axis] = {} if self.kept else find_axes(inputs, self._takes)
        self._extents = {
            place: name if factor == 1 else f"{factor}*{name}"
            for name, axis in self.axes.items()
            for place, factor in axis.places.items()
        }
        self.following = [(name, at, axis) for (name, at), axis in self._extents.items() if name not in self.tensors]
        values: dict[str, Any] = self._float_values() | {
            name: {"index": self._extent_for(name, bound)} for name, bound in indices.items()
        }
        is_row_wise = any(
            all(any(name == own for own, _ in axis.places) for axis in self.axes.values()) for name in self.tensors
        )
        self.content: dict[str, Any] = {
            "inputs": {name: self._input(name, values.get(name)) | {"keyword": name in keywords} for name in inputs},
            "dtypes": [self.dtype],
            "axes": {name: axis.limits | {"max": self._largest(axis, is_row_wise)} for name, axis in self.axes.items()},
            "mutates": mutates,
        }

    def _input(self, name: str, values: Any) -> dict[str, Any]:
        if name not in self.tensors:
            return {"value": self._inputs[name]}
        tensor = self.tensors[name]
        found: dict[str, Any] = {"shape": [self._extents.get((name, at), size) for at, size in enumerate(tensor.shape)]}
        found |= {"values": values} if values else {}
        found |= {"dtype": dtype_of(tensor)} if dtype_of(tensor) != self.dtype or isinstance(values, dict) else {}
        order = sorted(range(tensor.ndim), key=lambda at: -tensor.stride()[at])
        return found | (
            {"layout": {"order": order}} if not tensor.is_contiguous() and tensor.permute(order).is_contiguous() else {}
        )

    def _largest(self, axis: Axis, is_row_wise: bool) -> int:
        """Beyond the example, since a kernel that is right only up to its block size should say so."""
        wish = max(min(2 * axis.size + 1, _WIDEST), _WIDE_ROW if is_row_wise else 0)
        return (
            wish
            if wish > axis.size and self._takes(axis.at(wish - wish % axis.limits.get("multiple_of", 1)))
            else axis.size
        )

    def _watch_the_example(self) -> tuple[list[str], bool]:
        """The inputs that the reference changes, and whether it draws random numbers."""
        for self._device in "meta", None:
            inputs, draws = self._resized({}), Draws()
            before = {name: inputs[name]._version for name in self.tensors}
            try:
                with draws:
                    result = self._reference(inputs)
            except Exception as error:
                if self._device:  # it may need values
                    continue
                raise UsageError(f"the reference fails on the example: {type(error).__name__}: {error}") from error
            outputs_of(result)
            return [name for name in self.tensors if inputs[name]._version != before[name]], draws.seen
        raise AssertionError

    def _takes(self, change: Change) -> bool:
        with contextlib.suppress(Exception):
            self._reference(self._resized(change))
            return True
        return False

    def _resized(self, change: Change, *, with_values: bool = False) -> Inputs:
        inputs: Inputs = {
            name: list(value) if isinstance(value, list) else value for name, value in self._inputs.items()
        }
        for (name, at), size in change.items():
            if name not in self.tensors:
                inputs[name] = size if at < 0 else [*inputs[name][:at], size, *inputs[name][at + 1 :]]
        for name, tensor in self.tensors.items():
            shape = [change.get((name, at), size) for at, size in enumerate(tensor.shape)]
            if self._device and not with_values:
                inputs[name] = torch.empty(shape, dtype=tensor.dtype, device="meta")
            elif change and self._is_structured(name):
                inputs[name] = tensor.new_zeros(shape)  # an index out of range would end the caller's CUDA context
            else:
                overlap = tuple(map(slice, map(min, shape, tensor.shape)))
                inputs[name] = tensor.new_zeros(shape)
                inputs[name][overlap] = tensor.detach()[overlap]
        return inputs

    def _is_structured(self, name: str) -> bool:
        """Beside floats, an int32 or int64 is an index, a length or an offset, which not just any number could be."""
        return self.tensors[name].dtype in (torch.int32, torch.int64) and "float" in self.dtype

    def _index_bound(self, name: str, mutates: list[str]) -> int | None:
        """The size that it indexes, if random indices would do as well: not for offsets, or for slots to write to."""
        tensor = self.tensors[name]
        if not self._is_structured(name) or mutates or tensor.numel() < 2 or tensor.min() < 0:
            return None
        if tensor.ndim and bool((tensor.diff() >= 0).all()):
            return None
        top = int(tensor.max())
        sizes = {size for other in self.tensors.values() if other.is_floating_point() for size in other.shape}
        bounds = sorted((size for size in sizes if top < size), key=lambda size: (size in tensor.shape, size))
        return bounds[0] if bounds and bounds[0] <= 2 * top + 2 else top + 1 if bounds else None

    def _extent_for(self, name: str, bound: int) -> str | int:
        """A bound that is no tensor's size stays a number, and then no size may fall below it."""
        places = [
            (other, at)
            for other, tensor in self.tensors.items()
            for at, size in enumerate(tensor.shape)
            if size == bound
        ]
        named = sorted(
            (self._extents[place] for place in places if place in self._extents),
            key=lambda axis: axis in self._extents_of(name),
        )
        for label, axis in self.axes.items():
            if not named and axis.size >= bound and label not in self._extents_of(name):
                axis.limits["min"] = max(axis.limits.get("min", 1), bound)
        return named[0] if named else bound

    def _extents_of(self, name: str) -> list[str]:
        return [extent for (own, _), extent in self._extents.items() if own == name]

    def _float_values(self) -> dict[str, str]:
        """Any real values, unless the example has a kind of values without which the reference gives NaN."""
        floats = {
            name: tensor for name, tensor in self.tensors.items() if tensor.is_floating_point() and tensor.numel()
        }
        small = dict(itertools.chain(*(axis.at(_small(axis)).items() for axis in self.axes.values())))
        found = {name: "logits" for name, tensor in floats.items() if bool(tensor.float().isneginf().any())}
        for name in [name for name, tensor in floats.items() if bool((tensor.float() >= 0).all())]:
            inputs = self._resized(small, with_values=True)
            if self._gives_nan(inputs | {name: (-1 - inputs[name].float()).to(floats[name].dtype)}) > self._gives_nan(
                inputs
            ):
                sums = floats[name].float().sum(-1)
                found[name] = "probabilities" if torch.allclose(sums, torch.ones_like(sums), atol=0.02) else "positive"
        return found

    def _gives_nan(self, inputs: Mapping[str, Any]) -> bool:
        """On the CPU, where a value that torch refuses raises."""
        try:
            result = self._reference({n: v.cpu().clone() if n in self.tensors else v for n, v in inputs.items()})
        except Exception:
            return True
        return any(bool(output.float().isnan().any()) for output in outputs_of(result))


def _small(axis: Axis) -> int:
    step = axis.limits.get("multiple_of", 1)
    return min(axis.size, max(-(-axis.limits.get("min", 1) // step) * step, -(-_TRIED_SIZE // step) * step))
