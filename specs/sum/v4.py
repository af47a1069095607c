"""A split sum whose second launch starts while the first is still running.

v3 spends a launch on zeroing its counters. Here a second launch adds the parts, as in v2, and from sm_90 on it is
already on the GPU when the first one ends. CONFIGS vary the tiles of a sum over the first axis. With narrow tiles,
a few thousand columns fill the GPU without a split.
Traffic: one read of x. The parts are a few thousandths of that, and stay in the L2.
"""

import torch
import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

MANY_ROWS = 2048  # enough to fill the card with a program for each
FEWEST_STEPS = 4  # of a program, for a split to be worth its second pass

CONFIGS = [
    {"columns": 64, "tile": 4096, "warps": 4, "programs_per_sm": 4},
    {"columns": 64, "tile": 4096, "warps": 8, "programs_per_sm": 2},
    {"columns": 128, "tile": 4096, "warps": 8, "programs_per_sm": 4},
    {"columns": 32, "tile": 8192, "warps": 32, "programs_per_sm": 1},
    {"columns": 32, "tile": 16384, "warps": 16, "programs_per_sm": 1},
    {"columns": 16, "tile": 4096, "warps": 16, "programs_per_sm": 2},
]
DEFAULT = CONFIGS[0]


@triton.jit
def sum_spans(
    x_ptr, out_ptr, K, R, span, stride_k, stride_r,
    BLOCK_K: tl.constexpr, BLOCK_R: tl.constexpr, UNROLL: tl.constexpr, WAITS: tl.constexpr, SIGNALS: tl.constexpr,
):  # fmt: skip
    if WAITS:
        gdc_wait()
    if SIGNALS:
        gdc_launch_dependents()
    offs_k = tl.program_id(0).to(tl.int64) * BLOCK_K + tl.arange(0, BLOCK_K)
    first = tl.program_id(1).to(tl.int64) * span
    last = tl.minimum(first + span, R)
    total = tl.zeros([BLOCK_K, BLOCK_R], tl.float32)
    for start in tl.range(first, last, BLOCK_R, loop_unroll_factor=UNROLL):
        offs_r = start.to(tl.int64) + tl.arange(0, BLOCK_R)[None, :]
        inside = (offs_k[:, None] < K) & (offs_r < last)
        total += tl.load(x_ptr + offs_k[:, None] * stride_k + offs_r * stride_r, inside, other=0.0).to(tl.float32)
    tl.store(out_ptr + tl.program_id(1) * K + offs_k, tl.sum(total, 1), offs_k < K)


def as_rows(x, dim):
    """A view [kept, reduced]."""
    return x.reshape(1, x.numel()) if dim is None else x.T if dim == 0 else x


def tile_for(x, config):
    """Long in the direction in which x lies in memory."""
    (K, R), tile = (triton.next_power_of_2(max(size, 1)) for size in x.shape), config["tile"]
    if x.stride(1) == 1 and K >= MANY_ROWS and tile <= R:
        return 1, tile // FEWEST_STEPS
    block_k = min(K, config["columns"] if x.stride(0) < x.stride(1) else tile // min(R, tile))
    return block_k, min(R, tile // block_k)


def span_for(x, block_k, block_r, config):
    """How much of a row one program takes, so that there are enough programs to fill the card."""
    K, R = x.shape
    wanted = config["programs_per_sm"] * torch.cuda.get_device_properties(x.device).multi_processor_count
    splits = max(wanted // max(triton.cdiv(K, block_k), 1), 1)
    return block_r * max(triton.cdiv(R, splits * block_r), FEWEST_STEPS)


def sum_into(out, x, config=DEFAULT, waits=False):
    (K, R), (block_k, block_r) = x.shape, tile_for(x, config)
    span = span_for(x, block_k, block_r, config)
    splits = max(triton.cdiv(R, span), 1)
    parts = x.new_empty(splits, K, dtype=torch.float32) if splits > 1 else out
    signals = splits > 1 and torch.cuda.get_device_capability(x.device) >= (9, 0)
    unroll = FEWEST_STEPS if FEWEST_STEPS * block_r <= R else 1  # keeps that many steps' loads in flight
    sum_spans[triton.cdiv(K, block_k), splits](
        x, parts, K, R, span, *x.stride(), block_k, block_r, unroll, waits, signals,
        num_warps=config["warps"], launch_pdl=waits,
    )  # fmt: skip
    return sum_into(out, parts.T, waits=signals) if splits > 1 else out


def solve(x, dim, config=None):
    x = as_rows(x, dim)
    config = config if config and x.stride(0) < x.stride(1) else DEFAULT
    return sum_into(x.new_empty(() if dim is None else len(x)), x, config)
