"""Quantises a tile of short rows, and multiplies by the reciprocal of the scale.

At three bytes to a value there is little time for arithmetic, and a division is several instructions.
Traffic: as v2.
"""

import torch
import triton
import triton.language as tl

REQUIRES = "sm_89"
LONGEST_ON_CHIP = 32768
CONFIGS = [{"tile": tile, "per_thread": per_thread} for tile in (4096, 2048) for per_thread in (32, 16)]


@triton.jit
def magnitude(x):
    """The bits of abs(x), which are in the same order. A NaN is the largest, where tl.max would pass it over."""
    return x.to(tl.int32, bitcast=True) & 0x7FFFFFFF


@triton.jit
def scale_for(largest):
    return tl.maximum(largest.to(tl.float32, bitcast=True), 1e-12, tl.PropagateNan.ALL) / 448


@triton.jit
def quantize_sweeping(x_ptr, out_ptr, scale_ptr, N, BLOCK_N: tl.constexpr):
    row_start = tl.program_id(0).to(tl.int64) * N
    largest = tl.zeros([BLOCK_N], tl.int32)
    for start in range(0, N, BLOCK_N):
        offs_n = start + tl.arange(0, BLOCK_N)
        x = tl.load(x_ptr + row_start + offs_n, offs_n < N, other=0.0).to(tl.float32)
        largest = tl.maximum(largest, magnitude(x))
    scale = scale_for(tl.max(largest))
    tl.store(scale_ptr + tl.program_id(0), scale)

    for start in range(0, N, BLOCK_N):
        offs_n = start + tl.arange(0, BLOCK_N)
        x = tl.load(x_ptr + row_start + offs_n, offs_n < N).to(tl.float32)
        tl.store(out_ptr + row_start + offs_n, x * (1 / scale), offs_n < N)


@triton.jit
def quantize_on_chip(x_ptr, out_ptr, scale_ptr, M, N, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr):
    offs_m = tl.program_id(0).to(tl.int64) * BLOCK_M + tl.arange(0, BLOCK_M)[:, None]
    offs_n = tl.arange(0, BLOCK_N)[None, :]
    inside = (offs_m < M) & (offs_n < N)
    x = tl.load(x_ptr + offs_m * N + offs_n, inside, other=0.0).to(tl.float32)
    scale = scale_for(tl.max(magnitude(x), 1, keep_dims=True))
    tl.store(out_ptr + offs_m * N + offs_n, x * (1 / scale), inside)
    tl.store(scale_ptr + offs_m, scale, offs_m < M)


def solve(x, config=None):
    M, N = x.shape
    x, outs = x.contiguous(), (x.new_empty(M, N, dtype=torch.float8_e4m3fn), x.new_empty(M, dtype=torch.float32))
    if N > LONGEST_ON_CHIP:
        quantize_sweeping[(M,)](x, *outs, N, BLOCK_N=8192, num_warps=16)
        return outs
    config, block_n = config or CONFIGS[0], max(triton.next_power_of_2(N), 64)
    block_m = max(config["tile"] // block_n, 1)
    warps = min(block_m * block_n // (32 * config["per_thread"]), 16)
    quantize_on_chip[(triton.cdiv(M, block_m),)](x, *outs, M, N, block_m, block_n, num_warps=warps)
    return outs
