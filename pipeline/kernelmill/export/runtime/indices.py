"""Stops a call whose indices are out of range before its kernel can use them. It is imported at first use."""

from collections.abc import Sequence
from typing import Any

import torch
import triton
import triton.language as tl

_BLOCK = 1024


@triton.jit(debug=True, do_not_specialize=["count", "bound"])  # type: ignore[untyped-decorator]
def assert_in_range(index_ptr, failed_ptr, count, bound, markers, BLOCK: tl.constexpr):  # type: ignore[no-untyped-def]
    offs = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    index = tl.load(index_ptr + offs, offs < count, other=0)
    allowed = (offs >= count) | ((index >= 0) & (index < bound))
    for at in tl.static_range(len(markers)):
        allowed |= index == markers[at]
    if failed_ptr is None:
        tl.device_assert(allowed, "an index is out of range")
    else:
        tl.store(failed_ptr + 0 * offs, 1, ~allowed)


def check_indices(name: str, indices: torch.Tensor, bound: int, markers: Sequence[Any]) -> None:
    """On a GPU it asserts there, as torch does, and the host does not wait. The interpreter has no such assert."""
    if not (count := indices.numel()):
        return
    failed = indices.new_zeros(1) if triton.knobs.runtime.interpret else None
    assert_in_range[(triton.cdiv(count, _BLOCK),)](indices.contiguous(), failed, count, bound, tuple(markers), _BLOCK)
    if failed is not None and failed.item():
        raise IndexError(f"{name} holds an index that is out of bounds: it has to be at least 0 and below {bound}")
