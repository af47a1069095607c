"""Softmax whose second sweep comes from the L2.

Each thread keeps a maximum of its own, so the first sweep waits for nothing but its loads, and a few large programs
fill the card. The L2 holds that few rows. The second sweep begins with what was read last, and marks what it is done
with to leave first.
Traffic: one read and one write of x, and a second read of rows beyond LONGEST_ON_CHIP.
"""

import torch
import triton
import triton.language as tl

LONGEST_ON_CHIP = 16384
TILE = 2048
FEWEST_PROGRAMS = 1024  # rows share a program only if there are this many left
GROUP = tl.constexpr(8)  # neighbours that share a maximum: one load of 16 bytes in half precision
LOWEST = tl.constexpr(-3.4028234e38)  # finite, or a first group that is all -inf would give -inf - -inf


@triton.jit
def softmax_on_chip(x_ptr, out_ptr, M, N, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr):
    offs_m = tl.program_id(0).to(tl.int64) * BLOCK_M + tl.arange(0, BLOCK_M)[:, None]
    offs_n = tl.arange(0, BLOCK_N)[None, :]
    offs = offs_m * N + offs_n
    inside = (offs_m < M) & (offs_n < N)
    x = tl.load(x_ptr + offs, inside, other=float("-inf")).to(tl.float32)
    weights = tl.exp(x - tl.max(x, 1, keep_dims=True))
    tl.store(out_ptr + offs, weights * (1 / tl.sum(weights, 1, keep_dims=True)), inside)


@triton.jit
def softmax_long(x_ptr, out_ptr, N, BLOCK_N: tl.constexpr):
    row_start = tl.program_id(0).to(tl.int64) * N
    x_ptr += row_start
    out_ptr += row_start
    lanes = tl.arange(0, BLOCK_N // GROUP)[:, None] * GROUP + tl.arange(0, GROUP)[None, :]

    peaks = tl.full([BLOCK_N // GROUP], LOWEST, tl.float32)
    totals = tl.zeros([BLOCK_N // GROUP], tl.float32)
    for start in range(0, N, BLOCK_N):
        x = tl.load(x_ptr + start + lanes, start + lanes < N, other=float("-inf")).to(tl.float32)
        higher = tl.maximum(peaks, tl.max(x, 1))
        totals = totals * tl.exp(peaks - higher) + tl.sum(tl.exp(x - higher[:, None]), 1)
        peaks = higher
    peak = tl.max(peaks)
    scale = 1 / tl.sum(totals * tl.exp(peaks - peak))

    last = (N - 1) // BLOCK_N * BLOCK_N
    for done in range(0, N, BLOCK_N):
        offs_n = last - done + lanes
        again = tl.load(x_ptr + offs_n, offs_n < N, eviction_policy="evict_first").to(tl.float32)
        tl.store(out_ptr + offs_n, tl.exp(again - peak) * scale, offs_n < N, eviction_policy="evict_first")


def forward(x, dim):
    M, N = x.shape
    x, out = x.contiguous(), x.new_empty(M, N)
    if N > LONGEST_ON_CHIP:
        warps = 16 if N < 65536 else 32
        softmax_long[(M,)](x, out, N, 512 * warps, num_warps=warps)
        return out
    block_n = max(triton.next_power_of_2(N), 64)
    block_m = max(TILE // block_n, 1) if M * block_n >= FEWEST_PROGRAMS * TILE else 1
    warps = max(block_n // 512, 4)
    softmax_on_chip[(triton.cdiv(M, block_m),)](x, out, M, N, block_m, block_n, num_warps=warps)
    return out


# The backward pass also takes its second sweep from the L2.
# Traffic: one read of y and of dy, and one write; a second read of rows beyond 16384.


@triton.jit
def gradient_on_chip(y_ptr, dy_ptr, dx_ptr, M, N, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr):
    offs_m = tl.program_id(0).to(tl.int64) * BLOCK_M + tl.arange(0, BLOCK_M)[:, None]
    offs_n = tl.arange(0, BLOCK_N)[None, :]
    offs = offs_m * N + offs_n
    inside = (offs_m < M) & (offs_n < N)
    y = tl.load(y_ptr + offs, inside, other=0.0).to(tl.float32)
    dy = tl.load(dy_ptr + offs, inside, other=0.0).to(tl.float32)
    tl.store(dx_ptr + offs, y * (dy - tl.sum(y * dy, 1, keep_dims=True)), inside)


@triton.jit
def gradient_sweeping(y_ptr, dy_ptr, dx_ptr, N, BLOCK_N: tl.constexpr):
    row_start = tl.program_id(0).to(tl.int64) * N
    lanes = tl.arange(0, BLOCK_N)
    products = tl.zeros([BLOCK_N], tl.float32)
    for start in range(0, N, BLOCK_N):
        offs_n = start + lanes
        y = tl.load(y_ptr + row_start + offs_n, offs_n < N, other=0.0).to(tl.float32)
        products += y * tl.load(dy_ptr + row_start + offs_n, offs_n < N, other=0.0).to(tl.float32)
    mean = tl.sum(products)

    for start in range(0, N, BLOCK_N):
        offs_n = (N - 1) // BLOCK_N * BLOCK_N - start + lanes
        y = tl.load(y_ptr + row_start + offs_n, offs_n < N, eviction_policy="evict_first").to(tl.float32)
        dy = tl.load(dy_ptr + row_start + offs_n, offs_n < N, eviction_policy="evict_first").to(tl.float32)
        tl.store(dx_ptr + row_start + offs_n, y * (dy - mean), offs_n < N, eviction_policy="evict_first")


class Softmax(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, dim):
        y = forward(x, dim)
        ctx.save_for_backward(y)
        return y

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx, dy):
        (y,) = ctx.saved_tensors
        (M, N), dy, dx = y.shape, dy.contiguous(), torch.empty_like(y)
        if N > 16384:
            gradient_sweeping[(M,)](y, dy, dx, N, BLOCK_N=16384, num_warps=32)
            return dx, None
        block_n = max(triton.next_power_of_2(N), 64)
        block_m = max(TILE // block_n, 1)
        warps = min(block_m * block_n // 512, 16)
        gradient_on_chip[(triton.cdiv(M, block_m),)](y, dy, dx, M, N, block_m, block_n, num_warps=warps)
        return dx, None


def solve(x, dim):
    is_training = torch.is_grad_enabled() and x.requires_grad
    return (Softmax.apply if is_training else forward)(x, dim)
