"""Raises on the host where torch would assert on a GPU, which would end the judge's CUDA context."""

from collections.abc import Iterator
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from kernelmill.verify.oracle.operators import Call

_ALONG_DIM = {
    "gather", "index_add", "index_copy", "index_reduce", "index_select", "scatter", "scatter_add", "scatter_reduce",
}  # fmt: skip
_DIVISIONS = {"div", "floor_divide", "fmod", "remainder"}


class Guarded(TorchDispatchMode):
    """Also notes the names of the operators that it sees."""

    def __init__(self) -> None:
        super().__init__()
        self.names: set[str] = set()

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        call = Call(func, list(args), kwargs or {})
        self.names.add(call.name)
        guard(call)
        return call()


def guard(call: Call) -> None:
    for values, low, high in _bounded(call):
        if values.numel() and not values.is_meta and not bool(((values >= low) & (values <= high)).all()):
            raise IndexError(f"{call.name} gets a value outside its bounds of {low} to {high}")
    if call.name == "_assert_async" and not (call.args[0].is_meta or bool(call.args[0])):
        raise AssertionError(call.get("assert_msg") or "a value is not as asserted")
    if call.name in _DIVISIONS and (call.name != "div" or call.get("rounding_mode")):
        _guard_division(*call.args[:2])


def _bounded(call: Call) -> Iterator[tuple[torch.Tensor, float, float]]:
    """Each operand that has bounds, with those."""
    name, first = call.name, call.args[0] if call.args else torch.empty(0)
    if name in ("index", "index_put"):
        dim = 0
        for index in call.args[1]:
            is_mask = index is not None and index.dtype in (torch.bool, torch.uint8)
            if index is not None and not is_mask and dim < first.ndim:
                yield index.long(), -first.shape[dim], first.shape[dim] - 1
            dim += index.ndim if is_mask else 1
    elif name in _ALONG_DIM or name == "index_fill":
        size = first.shape[call.get("dim")] if first.ndim else 1
        yield call.get("index").long(), -size if name == "index_fill" else 0, size - 1
    elif name in ("take", "put"):
        yield call.get("index"), -first.numel(), first.numel() - 1
    elif name in ("embedding", "_embedding_bag", "_embedding_bag_forward_only"):
        yield call.get("indices").long(), 0, len(first) - 1
    elif name in ("nll_loss_forward", "nll_loss2d_forward"):
        target = call.get("target").long()
        yield target.where(target != call.get("ignore_index"), 0), 0, first.shape[min(first.ndim - 1, 1)] - 1
    elif name == "binary_cross_entropy":
        yield from ((operand, 0, 1) for operand in call.args[:2])
    elif name == "multinomial":
        yield first, 0, torch.finfo(first.dtype).max
    elif name == "repeat_interleave":
        yield first.long(), 0, torch.inf


def _guard_division(dividend: Any, divisor: Any) -> None:
    """A GPU gives any value for these, and a CPU may end the process."""
    dividend, divisor = torch.as_tensor(dividend), torch.as_tensor(divisor)
    if any(operand.is_floating_point() or operand.is_complex() or operand.is_meta for operand in (dividend, divisor)):
        return
    if bool((divisor == 0).any()):
        raise ZeroDivisionError("an integer is divided by zero")
    if dividend.dtype.is_signed and bool(((dividend == torch.iinfo(dividend.dtype).min) & (divisor == -1)).any()):
        raise OverflowError("the lowest integer is divided by -1")
