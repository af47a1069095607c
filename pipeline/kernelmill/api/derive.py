"""A spec from the tensors of one call and the function that takes them."""

import contextlib
import itertools
from collections.abc import Callable, Collection, Mapping
from typing import Any

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

from kernelmill.api.axes import Axis, Change, find_axes
from kernelmill.authoring.derive.calls import is_index
from kernelmill.authoring.derive.draft import dtype_of, outputs_of
from kernelmill.authoring.derive.integers import Sample, integer_values
from kernelmill.errors import UsageError
from kernelmill.spec.expression import evaluate
from kernelmill.verify.behaviour import Draws
from kernelmill.verify.oracle.operators import BATCH_NORMS, Call, tensors_in

Inputs = dict[str, Any]

_TRIED_SIZE = 16  # along each axis, for a call that needs values
_MOST_ELEMENTS = 2**28  # so that a strided layout of them spans less than 2^31
_FAR_INTEGERS = -3, 2**24
_WIDEST, _WIDE_ROW = 2**15 + 1, 2**12 + 1  # just past the blocks that kernels often take a row in


class _CountingUpdates(TorchDispatchMode):
    """Torch does not count what a batch norm writes, nor always what an operator on lists does."""

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        call = Call(func, list(args), kwargs or {})
        is_training = call.name in BATCH_NORMS and call.get("training")
        statistics = tensors_in([call.get("running_mean"), call.get("running_var")] if is_training else [])
        torch.autograd.graph.increment_version([*call.written(), *statistics])
        return call()


class _NoPointers(TorchFunctionMode):
    """A kernel that is launched on tensors with no memory would end the caller's CUDA context."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is torch.Tensor.data_ptr:
            raise UsageError("the reference launches a kernel of its own: give one in torch, which can run in float64")
        return func(*args, **(kwargs or {}))


class Derivation:
    """`content` holds the spec's keys. Its `make_inputs` has to give the inputs in `kept` and `following`."""

    def __init__(self, reference: Callable[[Inputs], Any], inputs: Inputs, keywords: Collection[str]) -> None:
        self._reference, self._inputs = reference, inputs
        self.tensors = {name: value for name, value in inputs.items() if isinstance(value, torch.Tensor)}
        self.dtype = dtype_of(max(self.tensors.values(), key=torch.is_floating_point))
        self._device: str | None = "meta"
        self._has_floats = "float" in self.dtype
        self._bounded: list[str] = []
        mutates, self.is_random = self._watch_the_example()
        self._bounded = [] if self._has_floats else list(filter(self._refuses_some_values, self.tensors))
        self.axes, self.notes = find_axes(inputs, self._takes)
        structured = [name for name in self.tensors if self._is_structured(name)]
        integers = self._integer_values(structured)
        self.kept = [name for name in structured if name not in integers]
        if self.kept:
            sizes = {name: axis.size for name, axis in self.axes.items()}
            integers = {name: {"index": int(evaluate(found["index"], sizes))} for name, found in integers.items()}
            self.axes, self.notes = {}, []
        self._extents = {
            place: name if factor == 1 else f"{factor}*{name}"
            for name, axis in self.axes.items()
            for place, factor in axis.places.items()
        }
        self.following = [(name, at, axis) for (name, at), axis in self._extents.items() if name not in self.tensors]
        values: dict[str, Any] = self._float_values() | integers
        is_row_wise = any(
            all(any(name == own for own, _ in axis.places) for axis in self.axes.values()) for name in self.tensors
        )
        self.content: dict[str, Any] = {
            "inputs": {name: self._input(name, values.get(name)) | {"keyword": name in keywords} for name in inputs},
            "dtypes": [self.dtype],
            "axes": {name: axis.limits | {"max": self._largest(axis, is_row_wise)} for name, axis in self.axes.items()},
            "mutates": mutates,
        }

    def size_limits(self, stated: Mapping[str, Any]) -> list[str]:
        """Relations that keep a tensor from growing along all its axes until 32-bit offsets overflow.

        It may still be as large as the example, and as the `stated` limits of axes ask.
        """
        largest = {axis: own["max"] for axis, own in self.content["axes"].items()}
        asked, limits = {axis: own.size for axis, own in self.axes.items()}, []
        for axis in asked.keys() & stated.keys():
            sizes = [asked[axis], stated[axis].get("max"), *(stated[axis].get("choice") or ())]
            asked[axis] = max(size for size in sizes if type(size) is int)
        for name, tensor in self.tensors.items():
            count = "*".join(str(self._extents.get((name, at), size)) for at, size in enumerate(tensor.shape)) or "1"
            if evaluate(count, largest) > (most := max(_MOST_ELEMENTS, tensor.numel(), int(evaluate(count, asked)))):
                limits.append(f"{count} <= {most}")
        return list(dict.fromkeys(limits))

    def _input(self, name: str, values: Any) -> dict[str, Any]:
        if name not in self.tensors:
            return {"value": self._inputs[name]}
        tensor = self.tensors[name]
        found: dict[str, Any] = {"shape": [self._extents.get((name, at), size) for at, size in enumerate(tensor.shape)]}
        found |= {"values": values} if values else {}
        found |= {"dtype": dtype_of(tensor)} if dtype_of(tensor) != self.dtype or isinstance(values, dict) else {}
        return found | ({"layout": layout} if (layout := _layout_of(tensor)) else {})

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
            inputs, draws = self._resized({}, self._device), Draws()
            before = {name: inputs[name]._version for name in self.tensors}
            try:
                with draws, _NoPointers(), _CountingUpdates():
                    result = self._reference(inputs)
            except UsageError:
                raise
            except Exception as error:
                if self._device:  # it may need values
                    continue
                raise UsageError(f"the reference fails on the example: {type(error).__name__}: {error}") from error
            self._has_floats |= any(output.is_floating_point() for output in outputs_of(result))
            self._ranks = [output.ndim for output in outputs_of(result)]
            return [name for name in self.tensors if inputs[name]._version != before[name]], draws.seen
        raise AssertionError

    def _takes(self, change: Change) -> bool:
        """Not if that changes its results' ranks, as it may with `squeeze`."""
        with contextlib.suppress(Exception):
            result = self._reference(self._resized(change, self._device))
            return [output.ndim for output in outputs_of(result)] == self._ranks
        return False

    def _resized(self, change: Change, on: str | None) -> Inputs:
        """With no values on "meta", and otherwise with the example's, on its device."""
        inputs: Inputs = {
            name: list(value) if isinstance(value, list) else value for name, value in self._inputs.items()
        }
        for (name, at), size in change.items():
            if name not in self.tensors:
                inputs[name] = size if at < 0 else [*inputs[name][:at], size, *inputs[name][at + 1 :]]
        for name, tensor in self.tensors.items():
            shape = [change.get((name, at), size) for at, size in enumerate(tensor.shape)]
            if on:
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
        return (is_index(self.tensors[name]) and self._has_floats) or name in self._bounded

    def _refuses_some_values(self, name: str) -> bool:
        """As bincount and one_hot do."""
        tensor = self.tensors[name]
        tried = (self._on_the_cpu(self._inputs | {name: torch.full_like(tensor, value)}) for value in _FAR_INTEGERS)
        return is_index(tensor) and None in tried and self._on_the_cpu(self._inputs) is not None

    def _integer_values(self, names: list[str]) -> dict[str, dict[str, Any]]:
        def blanks_at(sizes: dict[str, int]) -> Inputs:
            change = dict(itertools.chain(*(self.axes[axis].at(size).items() for axis, size in sizes.items())))
            return self._resized(change, on="meta")

        sizes = {name: axis.size for name, axis in self.axes.items()}
        limits = {name: axis.limits for name, axis in self.axes.items()}
        own = {name: self.tensors[name].cpu() for name in names}
        found, pinned = integer_values(Sample(self._reference, blanks_at, sizes, limits, own)) if names else ({}, None)
        self.axes = {name: axis for name, axis in self.axes.items() if name != pinned}
        for name in [name for name, values in found.items() if "range" in values and values.get("sorted")]:
            for axis in self.axes.values():  # offsets have two ends
                axis.limits |= {"min": max(axis.limits.get("min", 1), 2)} if (name, 0) in axis.places else {}
        return found

    def _float_values(self) -> dict[str, str]:
        """Any real values, unless the example has a kind of values without which the reference gives NaN."""
        floats = {
            name: tensor for name, tensor in self.tensors.items() if tensor.is_floating_point() and tensor.numel()
        }
        small = dict(itertools.chain(*(axis.at(_small(axis)).items() for axis in self.axes.values())))
        found = {name: "logits" for name, tensor in floats.items() if bool(tensor.float().isneginf().any())}
        for name in [name for name, tensor in floats.items() if bool((tensor.float() >= 0).all())]:
            inputs = self._resized(small, on=None)
            if self._gives_nan(inputs | {name: (-1 - inputs[name].float()).to(floats[name].dtype)}) > self._gives_nan(
                inputs
            ):
                sums = floats[name].float().sum(-1)
                found[name] = "probabilities" if torch.allclose(sums, torch.ones_like(sums), atol=0.02) else "positive"
        return found

    def _gives_nan(self, inputs: Mapping[str, Any]) -> bool:
        outputs = self._on_the_cpu(inputs)
        return outputs is None or any(bool(output.float().isnan().any()) for output in outputs)

    def _on_the_cpu(self, inputs: Mapping[str, Any]) -> list[torch.Tensor] | None:
        """There a value that torch refuses only raises, which gives None."""
        try:
            result = self._reference({n: v.cpu().clone() if n in self.tensors else v for n, v in inputs.items()})
        except Exception:
            return None
        return list(outputs_of(result))


def _layout_of(tensor: torch.Tensor) -> Any:
    """None for a tensor that shows no layout to be expected."""
    order = sorted(range(tensor.ndim), key=lambda at: -tensor.stride()[at])
    if tensor.is_contiguous():
        return None
    if tensor.permute(order).is_contiguous():
        return {"order": order}
    return "rows" if tensor.stride(-1) == 1 and all(tensor.stride()) else None


def _small(axis: Axis) -> int:
    step = axis.limits.get("multiple_of", 1)
    return min(axis.size, max(-(-axis.limits.get("min", 1) // step) * step, -(-_TRIED_SIZE // step) * step))
