"""Dropout with seven rounds of Philox.

Seven are the fewest with which Philox passes the BigCrush tests; the usual ten add a margin that a mask does not need.
Traffic: one read and one write. A tensor that is not contiguous is copied first, which is another of each.
"""

import torch
import triton
import triton.language as tl

BLOCK = 4096
ROUNDS = tl.constexpr(7)


@triton.jit(do_not_specialize=["threshold", "seed"])
def dropout(x_ptr, out_ptr, N, threshold, scale, seed, BLOCK: tl.constexpr):
    block = tl.program_id(0).to(tl.int64)
    offs = block * BLOCK + tl.arange(0, BLOCK)
    x = tl.load(x_ptr + offs, offs < N).to(tl.float32)
    a, b, c, d = tl.randint4x(seed, block * (BLOCK // 4) + tl.arange(0, BLOCK // 4), ROUNDS)
    bits = tl.interleave(tl.interleave(a, b), tl.interleave(c, d)).to(tl.uint32, bitcast=True)
    tl.store(out_ptr + offs, tl.where(bits >= threshold.to(tl.uint32), x * scale, 0.0), offs < N)


def forward(x, p, seed):
    out, scale = x.new_empty(x.shape), 1 / (1 - p) if p < 1 else 0.0
    threshold = min(round(p * 2**32), 2**32 - 1)
    dropout[(triton.cdiv(x.numel(), BLOCK),)](x.contiguous(), out, x.numel(), threshold, scale, seed, BLOCK)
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
