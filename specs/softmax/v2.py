"""Softmax that finds the maximum and the sum in one sweep.

When a block raises the maximum, the sum so far is scaled down to match. The writing sweep runs backwards, to
begin with the blocks that are most likely to be still in the L2.
Traffic: two reads and one write of x.
"""

import torch
import triton
import triton.language as tl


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
    out = x.new_empty(M, N)
    block_n = min(max(triton.next_power_of_2(N), 1024), 8192)
    softmax_online[(M,)](x.contiguous(), out, N, block_n, num_warps=block_n // 512)
    return out


# The backward pass also writes from the row's end, in blocks that grow with the row.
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
        block_n = min(max(triton.next_power_of_2(N), 1024), 8192)
        gradient_sweeping[(M,)](y, dy, dx, N, block_n, num_warps=block_n // 512)
        return dx, None


def solve(x, dim):
    is_training = torch.is_grad_enabled() and x.requires_grad
    return (Softmax.apply if is_training else forward)(x, dim)
