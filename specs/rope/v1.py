"""Rotary embedding with one pair of channels to a lane.

Each lane finds its head and its position by division. The compiler sees through that, and loads 16 bytes at a time,
only if it knows D/2 to be a multiple of 16.
Traffic: one read and one write of q and of k. The angles are few, and come from the cache.
"""

import torch
import triton
import triton.language as tl

BLOCK = 1024


@triton.jit
def turn_pairs(x_ptr, cos_ptr, sin_ptr, out_ptr, pairs, S, H, half, BLOCK: tl.constexpr):
    pair = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    inside = pair < pairs
    row, channel = pair // half, pair % half
    angle = row // H % S * half + channel
    cos = tl.load(cos_ptr + angle, inside).to(tl.float32)
    sin = tl.load(sin_ptr + angle, inside).to(tl.float32)
    offs = row * 2 * half + channel
    a = tl.load(x_ptr + offs, inside).to(tl.float32)
    b = tl.load(x_ptr + offs + half, inside).to(tl.float32)
    tl.store(out_ptr + offs, a * cos - b * sin, inside)
    tl.store(out_ptr + offs + half, b * cos + a * sin, inside)


def turn(x, cos, sin):
    _, S, H, D = x.shape
    out, pairs = x.new_empty(x.shape), x.numel() // 2
    turn_pairs[(triton.cdiv(pairs, BLOCK),)](x.contiguous(), cos, sin, out, pairs, S, H, D // 2, BLOCK)
    return out


def forward(q, k, cos, sin):
    cos, sin = cos.contiguous(), sin.contiguous()
    return turn(q, cos, sin), turn(k, cos, sin)


# The backward pass turns the upstream gradients back, by the same angles with the sines negated.
# Traffic: one read and one write of each upstream gradient.


@triton.jit
def negate(x_ptr, out_ptr, N, BLOCK: tl.constexpr):
    offs = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    tl.store(out_ptr + offs, -tl.load(x_ptr + offs, offs < N).to(tl.float32), offs < N)


class Rope(torch.autograd.Function):
    @staticmethod
    def forward(ctx, q, k, cos, sin):
        ctx.save_for_backward(cos, sin)
        return forward(q, k, cos, sin)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx, dq, dk):
        cos, sin = ctx.saved_tensors
        back = sin.new_empty(sin.shape)
        negate[(triton.cdiv(sin.numel(), BLOCK),)](sin.contiguous(), back, sin.numel(), BLOCK)
        return *forward(dq, dk, cos, back), None, None


def solve(q, k, cos, sin):
    is_training = torch.is_grad_enabled() and (q.requires_grad or k.requires_grad)
    return (Rope.apply if is_training else forward)(q, k, cos, sin)
