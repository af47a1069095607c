"""Stops a call whose indices or lengths are out of range before its kernel uses them. It is imported at first use."""

from collections.abc import Sequence
from typing import Any

import torch
import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

from kernelmill.export.runtime.limits import IndexRange

_BLOCK = 1024


@triton.jit(debug=True)  # type: ignore[untyped-decorator]
def assert_in_range(index_ptrs, failed_ptr, counts, lows, highs, markers, BLOCK: tl.constexpr, EARLY: tl.constexpr):  # type: ignore[no-untyped-def]
    if EARLY:
        gdc_wait()
        gdc_launch_dependents()
    offs = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    for at in tl.static_range(len(index_ptrs)):
        index = tl.load(index_ptrs[at] + offs, offs < counts[at], other=0)
        allowed = (offs >= counts[at]) | ((index >= lows[at]) & (index <= highs[at]))
        for marker in tl.static_range(len(markers[at])):
            allowed |= index == markers[at][marker]
        if failed_ptr is None:
            tl.device_assert(allowed, "an index or a length is out of range")
        else:
            tl.store(failed_ptr + at + 0 * offs, 1, ~allowed)


def check_indices(ranges: Sequence[IndexRange], names: Sequence[str], values: Sequence[Any]) -> None:
    """On a GPU it asserts there, as torch does, and the host does not wait. The interpreter has no such assert.

    One launch checks all inputs. From sm_90 on it overlaps its neighbours, or it would break a chain of early launches.
    """
    checks = []
    for at, low, high, markers in ranges:
        if (indices := values[at]) is not None and indices.numel():
            limits = torch.iinfo(indices.dtype)
            if low > limits.min or high < limits.max:
                bounds = max(low, limits.min), min(high, limits.max)
                checks.append((names[at], indices.contiguous(), indices.numel(), *bounds, tuple(markers)))
    if not checks:
        return
    names, tensors, counts, lows, highs, allowed = zip(*checks, strict=True)
    failed = tensors[0].new_zeros(len(checks)) if triton.knobs.runtime.interpret else None
    target = triton.runtime.driver.active.get_current_target() if failed is None else None
    early = {"launch_pdl": True} if target and target.backend == "cuda" and target.arch >= 90 else {}
    grid = (triton.cdiv(max(counts), _BLOCK),)
    assert_in_range[grid](tensors, failed, counts, lows, highs, allowed, _BLOCK, bool(early), **early)
    if failed is not None and 1 in (flags := failed.tolist()):
        at = flags.index(1)
        raise IndexError(
            f"{names[at]} holds a value that is out of bounds: it has to be from {lows[at]} to {highs[at]}"
        )
