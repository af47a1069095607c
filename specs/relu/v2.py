"""max(x, 0), in the order of memory.

The op does not care where an element belongs. If the result takes the input's strides, a transposed or channels-last
tensor is one vector too. A view with gaps is gathered into the result and finished there.
Traffic: one read and one write, and another of each for a view with gaps or repeats.
"""

import torch
import triton
import triton.language as tl

BLOCK = 1024


@triton.jit
def relu(x_ptr, out_ptr, N, BLOCK: tl.constexpr):
    offs = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    x = tl.load(x_ptr + offs, offs < N)
    tl.store(out_ptr + offs, tl.where(x < 0, 0, x), offs < N)


def forward(x):
    out = torch.empty_like(x)
    dense = x if x.stride() == out.stride() else out.copy_(x)
    relu[(triton.cdiv(x.numel(), BLOCK),)](dense, out, x.numel(), BLOCK)
    return out


# The backward pass runs in the order of the result's memory.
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
        dx = torch.empty_like(y)
        dense = dy if dy.stride() == dx.stride() else dx.copy_(dy)
        gradient[(triton.cdiv(y.numel(), BLOCK),)](y, dense, dx, y.numel(), BLOCK)
        return dx


def solve(x):
    is_training = torch.is_grad_enabled() and x.requires_grad
    return (ReLU.apply if is_training else forward)(x)
