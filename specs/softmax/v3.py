"""Softmax that holds whole rows in registers.

A row that fits is read once. Short rows go several to a program, which keeps enough loads in flight. A row that
does not fit takes the two sweeps of v2.
Traffic: one read and one write of x, and a second read of rows beyond LONGEST_ON_CHIP.
"""

import torch
import triton
import triton.language as tl

LONGEST_ON_CHIP = 32768  # in float32, half of an SM's registers
SMALLEST_TILE = 2048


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
def load_logits(row_ptr, offs_n, N):
    return tl.load(row_ptr + offs_n, offs_n < N, other=float("-inf")).to(tl.float32)


@triton.jit
def softmax_online(x_ptr, out_ptr, N, BLOCK_N: tl.constexpr):
    row_start = tl.program_id(0).to(tl.int64) * N
    x_ptr += row_start
    out_ptr += row_start
    lanes = tl.arange(0, BLOCK_N)
    blocks = tl.cdiv(N, BLOCK_N)

    peak = -3.4028234e38  # finite, or a first block that is all -inf would give -inf - -inf
    total = 0.0
    for block in range(blocks):
        x = load_logits(x_ptr, block * BLOCK_N + lanes, N)
        higher = tl.maximum(peak, tl.max(x))
        total = total * tl.exp(peak - higher) + tl.sum(tl.exp(x - higher))
        peak = higher

    scale = 1 / total
    for block in range(blocks):
        offs_n = (blocks - 1 - block) * BLOCK_N + lanes
        tl.store(out_ptr + offs_n, tl.exp(load_logits(x_ptr, offs_n, N) - peak) * scale, offs_n < N)


def forward(x, dim):
    M, N = x.shape
    x, out = x.contiguous(), x.new_empty(M, N)
    if N > LONGEST_ON_CHIP:
        softmax_online[(M,)](x, out, N, BLOCK_N=16384, num_warps=16)
        return out
    block_n = max(triton.next_power_of_2(N), 64)
    block_m = max(SMALLEST_TILE // block_n, 1)
    warps = min(block_m * block_n // 512, 16)
    softmax_on_chip[(triton.cdiv(M, block_m),)](x, out, M, N, block_m, block_n, num_warps=warps)
    return out


# The backward pass holds two rows in registers, so they may be half as long.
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
        y = tl.load(y_ptr + row_start + offs_n, offs_n < N).to(tl.float32)
        dy = tl.load(dy_ptr + row_start + offs_n, offs_n < N).to(tl.float32)
        tl.store(dx_ptr + row_start + offs_n, y * (dy - mean), offs_n < N)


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
            gradient_sweeping[(M,)](y, dy, dx, N, BLOCK_N=8192, num_warps=16)
            return dx, None
        block_n = max(triton.next_power_of_2(N), 64)
        block_m = max(SMALLEST_TILE // block_n, 1)
        warps = min(block_m * block_n // 512, 16)
        gradient_on_chip[(triton.cdiv(M, block_m),)](y, dy, dx, M, N, block_m, block_n, num_warps=warps)
        return dx, None


def solve(x, dim):
    is_training = torch.is_grad_enabled() and x.requires_grad
    return (Softmax.apply if is_training else forward)(x, dim)
