"""Softmax in three sweeps: exp(x - max) / sum(exp(x - max)) along each row.

A program takes one row and walks it a block at a time, for the maximum, for the sum, and to write.
Traffic: three reads and one write of x.
"""

import torch
import triton
import triton.language as tl

BLOCK_N = 1024


@triton.jit
def load_logits(row_ptr, offs_n, N):
    return tl.load(row_ptr + offs_n, offs_n < N, other=float("-inf")).to(tl.float32)


@triton.jit
def softmax_three_sweeps(x_ptr, out_ptr, N, BLOCK_N: tl.constexpr):
    row_start = tl.program_id(0).to(tl.int64) * N
    x_ptr += row_start
    out_ptr += row_start
    lanes = tl.arange(0, BLOCK_N)

    peaks = tl.full((BLOCK_N,), float("-inf"), tl.float32)
    for start in range(0, N, BLOCK_N):
        peaks = tl.maximum(peaks, load_logits(x_ptr, start + lanes, N))
    peak = tl.max(peaks)

    sums = tl.zeros((BLOCK_N,), tl.float32)
    for start in range(0, N, BLOCK_N):
        sums += tl.exp(load_logits(x_ptr, start + lanes, N) - peak)
    scale = 1 / tl.sum(sums)

    for start in range(0, N, BLOCK_N):
        offs_n = start + lanes
        tl.store(out_ptr + offs_n, tl.exp(load_logits(x_ptr, offs_n, N) - peak) * scale, offs_n < N)


def forward(x, dim):
    M, N = x.shape
    out = x.new_empty(M, N)
    softmax_three_sweeps[(M,)](x.contiguous(), out, N, BLOCK_N)
    return out


# The backward pass saves the result y. The gradient is y * (dy - sum(y * dy)): a sweep for the sum, and one to write.
# Traffic: two reads of y and of dy, and one write.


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
        offs_n = start + lanes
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
        gradient_sweeping[(M,)](y, dy, dx, N, BLOCK_N)
        return dx, None


def solve(x, dim):
    is_training = torch.is_grad_enabled() and x.requires_grad
    return (Softmax.apply if is_training else forward)(x, dim)
