"""max(x, 0), with blocks measured in bytes.

What keeps the memory busy is the bytes in flight, and with one input there are few. Here each thread starts two loads
of 16 bytes before it waits for either, whatever the dtype.
Traffic: one read and one write, and another of each for a view with gaps or repeats.
"""

import torch
import triton
import triton.language as tl

BLOCK_BYTES = 4 * 32 * 2 * 16  # warps, threads, loads, bytes


@triton.jit
def relu(x_ptr, out_ptr, N, BLOCK: tl.constexpr):
    offs = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    x = tl.load(x_ptr + offs, offs < N)
    tl.store(out_ptr + offs, tl.where(x < 0, 0, x), offs < N)


def forward(x):
    out, block = torch.empty_like(x), BLOCK_BYTES // x.itemsize
    dense = x if x.stride() == out.stride() else out.copy_(x)
    relu[(triton.cdiv(x.numel(), block),)](dense, out, x.numel(), block)
    return out


# The backward pass has two inputs, so one load of each is enough.
# Traffic: one read of the result and of the upstream gradient, and one write.


@triton.jit
def gradient(y_ptr, dy_ptr, dx_ptr, N, BLOCK: tl.constexpr):
    offs = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    y = tl.load(y_ptr + offs, offs < N)
    tl.store(dx_ptr + offs, tl.where(y <= 0, 0, tl.load(dy_ptr + offs, offs < N)), offs < N)


class ReLU(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        y = forward(x)
        ctx.save_for_backward(y)
        return y

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx, dy):
        (y,) = ctx.saved_tensors
        dx, block = torch.empty_like(y), BLOCK_BYTES // 2 // y.itemsize
        dense = dy if dy.stride() == dx.stride() else dx.copy_(dy)
        gradient[(triton.cdiv(y.numel(), block),)](y, dense, dx, y.numel(), block)
        return dx


def solve(x):
    is_training = torch.is_grad_enabled() and x.requires_grad
    return (ReLU.apply if is_training else forward)(x)
