"""How far a float32 sum may be off, by the number and the kind of its terms."""

import math
from collections.abc import Callable

import torch

from kernelmill.verify.oracle.operators import Call, tensors_in

LANES = 32  # the fewest that share a row's sum
FLOAT32, FLOAT64 = 2.0**-24, 2.0**-53  # the most that one rounding changes a number, as a share of it

_LONGEST_CHAIN = 2**16  # the most additions that are made one after another
_TERMS_PER_STEP = 16  # that tensor cores add at once
_LARGE = 2**20


def finite_sizes(values: torch.Tensor) -> torch.Tensor:
    """With 0 for inf and NaN."""
    return values.abs().nan_to_num_(nan=0.0, posinf=0.0)


def is_large_and_finite(values: torch.Tensor) -> bool:
    """One read of a large tensor can save many. For a small one, waiting for the answer would cost more."""
    return values.numel() > _LARGE and values.itemsize > 1 and bool(torch.stack(values.aminmax()).isfinite().all())


def on_floats(call: Call, change: Callable[[torch.Tensor], torch.Tensor]) -> list[torch.Tensor]:
    changed = call.with_tensors(lambda tensor: change(tensor) if tensor.is_floating_point() else tensor)
    return [finite_sizes(tensor) for tensor in tensors_in(changed()) if tensor.is_floating_point()]


def growth(call: Call, result: torch.Tensor) -> float:
    """How many roundings of its result an operator is off by, if its terms have like signs."""
    if torch.Tag.pointwise in call.func.tags or not (given := call.tensors()):
        return 1
    if call.name == "convolution":
        return chain(math.prod(given[1].shape[1:]))
    if call.name == "convolution_backward":
        return chain(given[0].numel() / given[0].shape[1])
    if call.role == "matmul":
        return chain([tensor for tensor in given if tensor.is_floating_point()][-2].shape[-1])
    largest = max(given, key=torch.Tensor.numel)
    if largest.numel() != result.numel():
        return chain(largest.numel() / max(result.numel(), 1))
    return chain(max(largest.shape, default=1) / (1 if call.name.startswith("cum") else LANES))


def chain(terms: float) -> float:
    """The typical error of a sum that is taken term by term."""
    return max(math.sqrt(min(terms, _LONGEST_CHAIN)) / 8, 1)


def as_chain(call: Call, sign: int, *, is_cut: bool) -> object:
    """Equal terms are all rounded the same way as they are added. With `is_cut`, tensor cores truncate a matmul's sum.

    Each error is a share of the running sum, which on its way to the result wanders by the root of the terms' squares.
    """
    sums = [on_floats(call, change) for change in (torch.ones_like, _repeated, torch.square)]
    result = call()
    results = [tensor for tensor in tensors_in(result) if tensor.is_floating_point()]
    for tensor, count, alike, squares in zip(results, *sums, strict=True):
        divisor = max(call.args[0].numel() / max(tensor.numel(), 1), 1) if call.name == "mean" else 1
        terms = count * divisor / _lanes_of(call)
        roundings = terms.clamp(max=_LONGEST_CHAIN) * (alike / count).nan_to_num_(0).sqrt_() / 2
        roundings += (is_cut and call.role == "matmul") * terms / _TERMS_PER_STEP
        tensor.addcmul_(roundings, finite_sizes(tensor) + (squares / divisor).sqrt_(), value=sign * FLOAT32)
    return result


def _lanes_of(call: Call) -> int:
    """Among which its terms are shared out. A sum down the columns may be one loop."""
    if call.name not in ("mean", "sum"):
        return 1
    dims = call.get("dim")
    return LANES if not dims or {-1, call.args[0].ndim - 1} & {*dims} else 1


def _repeated(values: torch.Tensor) -> torch.Tensor:
    """1 where a value other than 0 equals a neighbour along any dimension."""
    narrow, is_same = values.float(), torch.full_like(values, values.numel() == 1, dtype=torch.bool)
    for dim in (dim for dim, size in enumerate(values.shape) if size > 1):
        is_same |= narrow == narrow.roll(1, dim)
    return (is_same & (narrow != 0)).to(values.dtype)
