"""Stops a call whose indices or lengths are out of range before its kernel uses them. It is imported at first use."""

from collections.abc import Sequence
from typing import Any

import torch
import triton
import triton.language as tl

_BLOCK = 1024


@triton.jit(debug=True, do_not_specialize=["count", "low", "high"])  # type: ignore[untyped-decorator]
def assert_in_range(index_ptr, failed_ptr, count, low, high, markers, BLOCK: tl.constexpr):  # type: ignore[no-untyped-def]
    offs = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    index = tl.load(index_ptr + offs, offs < count, other=0)
    allowed = (offs >= count) | ((index >= low) & (index <= high))
    for at in tl.static_range(len(markers)):
        allowed |= index == markers[at]
    if failed_ptr is None:
        tl.device_assert(allowed, "an index or a length is out of range")
    else:
        tl.store(failed_ptr + 0 * offs, 1, ~allowed)


def check_indices(name: str, indices: torch.Tensor, low: int, high: int, markers: Sequence[Any]) -> None:
    """On a GPU it asserts there, as torch does, and the host does not wait. The interpreter has no such assert."""
    limits = torch.iinfo(indices.dtype)
    if not (count := indices.numel()) or (low <= limits.min and high >= limits.max):
        return
    low, high = max(low, limits.min), min(high, limits.max)
    failed = indices.new_zeros(1) if triton.knobs.runtime.interpret else None
    grid = (triton.cdiv(count, _BLOCK),)
    assert_in_range[grid](indices.contiguous(), failed, count, low, high, tuple(markers), _BLOCK)
    if failed is not None and failed.item():
        raise IndexError(f"{name} holds a value that is out of bounds: it has to be from {low} to {high}")
