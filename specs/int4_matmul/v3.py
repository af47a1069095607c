"""An int4 matmul with K split among programs, so that every SM has loads in flight.

A second kernel adds the float32 planes in a fixed order. From sm_90 on, each is launched while the one before drains.
Traffic: as v1, and one write and one read of the planes.
"""

import torch
import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

GROUP = tl.constexpr(128)
MOST_SPLITS = 8
CONFIGS = [
    {"block_n": 64, "warps": 4, "stages": 4, "per_sm": 4},
    {"block_n": 64, "warps": 4, "stages": 6, "per_sm": 1},
    {"block_n": 64, "warps": 4, "stages": 4, "per_sm": 7},
    {"block_n": 128, "warps": 4, "stages": 4, "per_sm": 4},
    {"block_n": 128, "warps": 8, "stages": 5, "per_sm": 2},
    {"block_n": 128, "warps": 4, "stages": 3, "per_sm": 7},
]


@triton.jit
def levels_of(nibbles, dtype: tl.constexpr):
    BASE: tl.constexpr = 128 if dtype == tl.bfloat16 else 1024  # where the dtype's last bit is worth 1
    BITS: tl.constexpr = 0x4300 if dtype == tl.bfloat16 else 0x6400
    return (nibbles.to(tl.uint16) | BITS).to(dtype, bitcast=True) - (BASE + 8)


@triton.jit
def multiply(
    x_ptr, packed_ptr, scales_ptr, zeros_ptr, out_ptr, M, N, K, span,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, EARLY: tl.constexpr,
):  # fmt: skip
    """Works out a tile of the transposed result, over `span` groups."""
    if EARLY:
        gdc_wait()
        gdc_launch_dependents()
    offs_m, offs_n = tl.arange(0, BLOCK_M)[:, None], tl.program_id(0) * BLOCK_N + tl.arange(0, BLOCK_N)[:, None]
    rows, groups = tl.minimum(offs_n, N - 1), K // GROUP
    total = tl.zeros([BLOCK_N, BLOCK_M], tl.float32)
    first = tl.program_id(1) * span
    last = tl.minimum(first + span, groups) - 1
    scale, zero = tl.load(scales_ptr + rows * groups + first), tl.load(zeros_ptr + rows * groups + first)
    for group in range(first, last + 1):
        x = tl.load(x_ptr + offs_m * K + group * GROUP + tl.arange(0, GROUP), offs_m < M, other=0.0)
        even, odd = x.reshape(BLOCK_M, GROUP // 2, 2).split()
        packed = tl.load(packed_ptr + (rows * groups + group) * (GROUP // 2) + tl.arange(0, GROUP // 2))
        coming = rows * groups + tl.minimum(group + 1, last)  # Triton does not pipeline loads this narrow
        next_scale, next_zero = tl.load(scales_ptr + coming), tl.load(zeros_ptr + coming)
        total = tl.dot(tl.fma(levels_of(packed >> 4, x.dtype), scale, zero), even.T, total)
        total = tl.dot(tl.fma(levels_of(packed & 15, x.dtype), scale, zero), odd.T, total)
        scale, zero = next_scale, next_zero
    tl.store(out_ptr + (tl.program_id(1) * M + offs_m.T) * N + offs_n, total, (offs_m.T < M) & (offs_n < N))


@triton.jit(do_not_specialize=["splits"])
def add_planes(planes_ptr, out_ptr, size, splits, BLOCK_P: tl.constexpr, BLOCK: tl.constexpr, EARLY: tl.constexpr):
    if EARLY:
        gdc_wait()
        gdc_launch_dependents()
    offs_p, offs = tl.arange(0, BLOCK_P)[:, None], tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    planes = tl.load(planes_ptr + offs_p * size + offs, (offs_p < splits) & (offs < size), other=0.0)
    tl.store(out_ptr + offs, tl.sum(planes, 0), offs < size)


def solve(x, packed, scales, zeros, config=None):
    (M, K), (N, groups), config = x.shape, scales.shape, config or CONFIGS[0]
    tiles, block_m = triton.cdiv(N, config["block_n"]), max(triton.next_power_of_2(M), 8)
    wanted = config["per_sm"] * torch.cuda.get_device_properties(x.device).multi_processor_count
    span = triton.cdiv(groups, max(min(wanted // tiles, MOST_SPLITS), 1))
    out, splits = x.new_empty(M, N), triton.cdiv(groups, span)
    planes = x.new_empty(splits, M, N, dtype=torch.float32) if splits > 1 else out
    early = torch.cuda.get_device_capability(x.device) >= (9, 0)
    multiply[tiles, splits](
        x.contiguous(), packed, scales, zeros, planes, M, N, K, span, block_m, config["block_n"], early,
        num_warps=config["warps"], num_stages=config["stages"], launch_pdl=early,
    )  # fmt: skip
    if splits > 1:
        add_planes[(triton.cdiv(M * N, 512),)](planes, out, M * N, splits, MOST_SPLITS, 512, early, launch_pdl=early)
    return out
