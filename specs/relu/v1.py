"""max(x, 0), over the tensor as one vector.

A comparison keeps a NaN, as torch does; tl.maximum would turn it into 0.
Traffic: one read and one write. A tensor that is not contiguous is copied first, which is another of each.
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
    out = x.new_empty(x.shape)
    relu[(triton.cdiv(x.numel(), BLOCK),)](x.contiguous(), out, x.numel(), BLOCK)
    return out


# The backward pass saves the result, which the next layer keeps anyway.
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
        gradient[(triton.cdiv(y.numel(), BLOCK),)](y, dy.contiguous(), dx, y.numel(), BLOCK)
        return dx


def solve(x):
    is_training = torch.is_grad_enabled() and x.requires_grad
    return (ReLU.apply if is_training else forward)(x)
