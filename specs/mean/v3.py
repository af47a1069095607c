"""A split mean whose parts are stored, and added up by the same kernel in a second launch.

Nothing has to be zeroed, every call gives the same bits, and a mean that needs no split is a single launch.
Traffic: one read of x. The parts are a few thousandths of that, and stay in the L2.
"""

import torch
import triton
import triton.language as tl

TILE = 4096
PROGRAMS_PER_SM = 4
MANY_ROWS = 2048  # enough to fill the card with a program for each
FEWEST_STEPS = 4  # of a program, for a split to be worth its second pass


@triton.jit
def sum_tile(x_ptr, offs_k, K, first, last, stride_k, stride_r, BLOCK_R: tl.constexpr, UNROLL: tl.constexpr):
    """The sums of x[offs_k, first:last]."""
    total = tl.zeros([offs_k.shape[0], BLOCK_R], tl.float32)
    for start in tl.range(first, last, BLOCK_R, loop_unroll_factor=UNROLL):
        offs_r = start.to(tl.int64) + tl.arange(0, BLOCK_R)[None, :]
        inside = (offs_k[:, None] < K) & (offs_r < last)
        total += tl.load(x_ptr + offs_k[:, None] * stride_k + offs_r * stride_r, inside, other=0.0).to(tl.float32)
    return tl.sum(total, 1)


@triton.jit
def sum_spans(
    x_ptr, out_ptr, K, R, span, count, stride_k, stride_r,
    BLOCK_K: tl.constexpr, BLOCK_R: tl.constexpr, UNROLL: tl.constexpr = 1,
):  # fmt: skip
    offs_k = tl.program_id(0).to(tl.int64) * BLOCK_K + tl.arange(0, BLOCK_K)
    first = tl.program_id(1).to(tl.int64) * span
    total = sum_tile(x_ptr, offs_k, K, first, tl.minimum(first + span, R), stride_k, stride_r, BLOCK_R, UNROLL)
    tl.store(out_ptr + tl.program_id(1) * K + offs_k, total / count, offs_k < K)


def as_rows(x, dim):
    """A view [kept, reduced]."""
    return x.reshape(1, x.numel()) if dim is None else x.T if dim == 0 else x


def tile_for(x):
    """Long in the direction in which x lies in memory."""
    K, R = (triton.next_power_of_2(max(size, 1)) for size in x.shape)
    block_k = min(K, 128) if x.stride(0) < x.stride(1) else min(K, TILE // min(R, TILE))
    return block_k, TILE // block_k


def span_for(x, block_k, block_r):
    """How much of a row one program takes, so that there are enough programs to fill the card."""
    K, R = x.shape
    wanted = PROGRAMS_PER_SM * torch.cuda.get_device_properties(x.device).multi_processor_count
    splits = max(wanted // max(triton.cdiv(K, block_k), 1), 1)
    return block_r * max(triton.cdiv(R, splits * block_r), FEWEST_STEPS)


def sum_into(out, x, count):
    (K, R), (block_k, block_r) = x.shape, tile_for(x)
    if x.stride(1) == 1 and K >= MANY_ROWS and R >= TILE:  # small programs, with four steps' loads in flight
        sum_spans[(K,)](x, out, K, R, R, count, *x.stride(), 1, TILE // FEWEST_STEPS, FEWEST_STEPS)
        return out
    span = span_for(x, block_k, block_r)
    grid = triton.cdiv(K, block_k), max(triton.cdiv(R, span), 1)
    if grid[1] == 1:
        sum_spans[grid](x, out, K, R, span, count, *x.stride(), block_k, block_r, num_warps=8)
        return out
    parts = x.new_empty(grid[1], K, dtype=torch.float32)
    sum_spans[grid](x, parts, K, R, span, 1, *x.stride(), block_k, block_r, num_warps=8)
    return sum_into(out, parts.T, count)


def solve(x, dim):
    x = as_rows(x, dim)
    return sum_into(x.new_empty(() if dim is None else len(x)), x, x.shape[1])
