"""x * P(Z < x) for a standard normal Z, by erf or by its approximation through tanh.

Both come from libdevice, which works out each for small and for large arguments and then picks one. In half precision
that is enough arithmetic to rival the time of the loads.
Traffic: one read and one write, and another of each for a view with gaps or repeats.
"""

import torch
import triton
import triton.language as tl
from triton.language.extra import libdevice

BLOCK = 2048


@triton.jit
def exact_share(x):
    return 0.5 + 0.5 * tl.erf(x * 0.7071067811865476)


@triton.jit
def tanh_share(x):
    return 0.5 + 0.5 * libdevice.tanh(0.7978845608028654 * (x + 0.044715 * x * x * x))


@triton.jit
def gelu(x_ptr, out_ptr, N, TANH: tl.constexpr, BLOCK: tl.constexpr):
    offs = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    x = tl.load(x_ptr + offs, offs < N).to(tl.float32)
    tl.store(out_ptr + offs, x * (tanh_share(x) if TANH else exact_share(x)), offs < N)


def forward(x, approximate):
    out = torch.empty_like(x)
    dense = x if x.stride() == out.stride() else out.copy_(x)
    gelu[(triton.cdiv(x.numel(), BLOCK),)](dense, out, x.numel(), approximate == "tanh", BLOCK)
    return out


# The backward pass saves x. The slope is the share plus x times the share's own slope, its density.
# Traffic: one read of x and of the upstream gradient, and one write.


@triton.jit
def gradient(x_ptr, dy_ptr, dx_ptr, N, TANH: tl.constexpr, BLOCK: tl.constexpr):
    offs = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    x = tl.load(x_ptr + offs, offs < N).to(tl.float32)
    dy = tl.load(dy_ptr + offs, offs < N).to(tl.float32)
    if TANH:
        share = tanh_share(x)
        density = share * (1 - share) * 2 * 0.7978845608028654 * (1 + 3 * 0.044715 * x * x)
    else:
        share = exact_share(x)
        density = 0.3989422804014327 * tl.exp(-0.5 * x * x)
    tl.store(dx_ptr + offs, dy * (share + x * density), offs < N)


def laid_like(tensor, model):
    return tensor if tensor.stride() == model.stride() else torch.empty_like(model).copy_(tensor)


class GELU(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, approximate):
        ctx.save_for_backward(x)
        ctx.is_tanh = approximate == "tanh"
        return forward(x, approximate)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx, dy):
        (x,) = ctx.saved_tensors
        dx = torch.empty_like(x)
        gradient[(triton.cdiv(x.numel(), BLOCK),)](
            laid_like(x, dx), laid_like(dy, dx), dx, x.numel(), ctx.is_tanh, BLOCK
        )
        return dx, None


def solve(x, approximate):
    is_training = torch.is_grad_enabled() and x.requires_grad
    return (GELU.apply if is_training else forward)(x, approximate)
