"""Quantises each row in two sweeps: one for its largest value, and one to scale it.

The cast to float8 saturates, so nothing is clamped.
Traffic: two reads of x, and one write at a byte to a value.
"""

import torch
import triton
import triton.language as tl

REQUIRES = "sm_89"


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
        tl.store(out_ptr + row_start + offs_n, x / scale, offs_n < N)


def solve(x):
    M, N = x.shape
    x, outs = x.contiguous(), (x.new_empty(M, N, dtype=torch.float8_e4m3fn), x.new_empty(M, dtype=torch.float32))
    quantize_sweeping[(M,)](x, *outs, N, BLOCK_N=2048)
    return outs
