"""A split sum whose last program adds the parts.

Each program stores its part and draws a ticket. Whoever draws the last one adds the parts, always in the same
order. Each call zeroes counters of its own: shared ones would be wrong as soon as two streams overlap.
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
    x_ptr,
    out_ptr,
    parts_ptr,
    tickets_ptr,
    K,
    R,
    span,
    stride_k,
    stride_r,
    BLOCK_K: tl.constexpr,
    BLOCK_R: tl.constexpr,
    UNROLL: tl.constexpr,
):
    offs_k = tl.program_id(0).to(tl.int64) * BLOCK_K + tl.arange(0, BLOCK_K)
    first = tl.program_id(1).to(tl.int64) * span
    total = sum_tile(x_ptr, offs_k, K, first, tl.minimum(first + span, R), stride_k, stride_r, BLOCK_R, UNROLL)
    if parts_ptr is None:
        tl.store(out_ptr + offs_k, total, offs_k < K)
    else:
        splits = tl.num_programs(1)
        tl.store(parts_ptr + tl.program_id(1) * K + offs_k, total, offs_k < K)
        tl.debug_barrier()  # one thread draws the ticket, which has to come after the stores of all
        if tl.atomic_add(tickets_ptr + tl.program_id(0), 1, sem="acq_rel") == splits - 1:
            tl.store(out_ptr + offs_k, sum_tile(parts_ptr, offs_k, K, 0, splits, 1, K, BLOCK_R, UNROLL), offs_k < K)


def as_rows(x, dim):
    """A view [kept, reduced]."""
    return x.reshape(1, x.numel()) if dim is None else x.T if dim == 0 else x


def tile_for(x):
    """Long in the direction in which x lies in memory."""
    K, R = (triton.next_power_of_2(max(size, 1)) for size in x.shape)
    if x.stride(1) == 1 and K >= MANY_ROWS and R >= TILE:  # 30.9 us for 33.2 at 16384 x 4096 on an H200
        return 1, TILE // FEWEST_STEPS
    block_k = min(K, 64) if x.stride(0) < x.stride(1) else min(K, TILE // min(R, TILE))
    return block_k, TILE // block_k


def span_for(x, block_k, block_r):
    """How much of a row one program takes, so that there are enough programs to fill the card."""
    K, R = x.shape
    wanted = PROGRAMS_PER_SM * torch.cuda.get_device_properties(x.device).multi_processor_count
    splits = max(wanted // max(triton.cdiv(K, block_k), 1), 1)
    return block_r * max(triton.cdiv(R, splits * block_r), FEWEST_STEPS)


def solve(x, dim):
    x = as_rows(x, dim)
    (K, R), (block_k, block_r) = x.shape, tile_for(x)
    out = x.new_empty(() if dim is None else K)
    span = span_for(x, block_k, block_r)
    grid = triton.cdiv(K, block_k), max(triton.cdiv(R, span), 1)
    parts = x.new_empty(grid[1], K, dtype=torch.float32) if grid[1] > 1 else None
    tickets = x.new_zeros(grid[0], dtype=torch.int32) if grid[1] > 1 else None
    unroll = FEWEST_STEPS if FEWEST_STEPS * block_r <= R else 1  # keeps that many steps' loads in flight
    sum_spans[grid](x, out, parts, tickets, K, R, span, *x.stride(), block_k, block_r, unroll)
    return out
