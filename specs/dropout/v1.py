"""Dropout whose mask is a function of the seed and the place, so that none has to be stored.

tl.rand runs Philox for each element and throws three of its four numbers away. That costs more than the memory does.
Traffic: one read and one write. A tensor that is not contiguous is copied first, which is another of each.
"""

import torch
import triton
import triton.language as tl

BLOCK = 1024


@triton.jit(do_not_specialize=["seed"])
def dropout(x_ptr, out_ptr, N, p, scale, seed, BLOCK: tl.constexpr):
    offs = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    x = tl.load(x_ptr + offs, offs < N).to(tl.float32)
    tl.store(out_ptr + offs, tl.where(tl.rand(seed, offs) >= p, x * scale, 0.0), offs < N)


def forward(x, p, seed):
    out, scale = x.new_empty(x.shape), 1 / (1 - p) if p < 1 else 0.0
    dropout[(triton.cdiv(x.numel(), BLOCK),)](x.contiguous(), out, x.numel(), p, scale, seed, BLOCK)
    return out


# The backward pass saves no mask: it drops from the upstream gradient with the same seed.
# Traffic: one read and one write.


class Dropout(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, p, seed):
        ctx.p, ctx.seed = p, seed
        return forward(x, p, seed)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx, dy):
        return forward(dy, ctx.p, ctx.seed), None, None


def solve(x, p, seed):
    is_training = torch.is_grad_enabled() and x.requires_grad
    return (Dropout.apply if is_training else forward)(x, p, seed)
