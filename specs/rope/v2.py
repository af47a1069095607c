"""Rotary embedding with a tile of heads to a program.

The channels are an axis of the tile and their number is a constant, so heads of 80 or 112 get wide loads too.
Traffic: one read and one write of q and of k. The angles are few, and come from the cache.
"""

import torch
import triton
import triton.language as tl

PAIRS_PER_TILE = 1024


@triton.jit
def turn_tile(
    x_ptr,
    cos_ptr,
    sin_ptr,
    out_ptr,
    rows,
    S,
    H,
    HALF: tl.constexpr,
    BLOCK_R: tl.constexpr,
    BLOCK_D: tl.constexpr,
    BACK: tl.constexpr,
):
    offs_r = tl.program_id(0).to(tl.int64) * BLOCK_R + tl.arange(0, BLOCK_R)[:, None]
    offs_d = tl.arange(0, BLOCK_D)[None, :]
    inside = (offs_r < rows) & (offs_d < HALF)
    offs = offs_r * 2 * HALF + offs_d
    a = tl.load(x_ptr + offs, inside).to(tl.float32)
    b = tl.load(x_ptr + offs + HALF, inside).to(tl.float32)
    angle = offs_r // H % S * HALF + offs_d
    cos = tl.load(cos_ptr + angle, inside).to(tl.float32)
    sin = tl.load(sin_ptr + angle, inside).to(tl.float32)
    sin = -sin if BACK else sin
    tl.store(out_ptr + offs, a * cos - b * sin, inside)
    tl.store(out_ptr + offs + HALF, b * cos + a * sin, inside)


def turn(x, cos, sin, back):
    B, S, H, D = x.shape
    out, rows, block_d = x.new_empty(x.shape), B * S * H, triton.next_power_of_2(D // 2)
    block_r = max(PAIRS_PER_TILE // block_d, 1)
    turn_tile[(triton.cdiv(rows, block_r),)](x.contiguous(), cos, sin, out, rows, S, H, D // 2, block_r, block_d, back)
    return out


def forward(q, k, cos, sin, back=False):
    cos, sin = cos.contiguous(), sin.contiguous()
    return turn(q, cos, sin, back), turn(k, cos, sin, back)


# The backward pass is the same kernel, which negates the sines as it loads them.
# Traffic: one read and one write of each upstream gradient.


class Rope(torch.autograd.Function):
    @staticmethod
    def forward(ctx, q, k, cos, sin):
        ctx.save_for_backward(cos, sin)
        return forward(q, k, cos, sin)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx, dq, dk):
        return *forward(dq, dk, *ctx.saved_tensors, back=True), None, None


def solve(q, k, cos, sin):
    is_training = torch.is_grad_enabled() and (q.requires_grad or k.requires_grad)
    return (Rope.apply if is_training else forward)(q, k, cos, sin)
