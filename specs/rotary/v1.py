"""Rotary embedding with a tile of heads to a program, and a launch each for q and k.

Traffic: one read and one write of q and of k, and another of each for a view. The angles come from the cache.
"""

import torch
import triton
import triton.language as tl

PAIRS_PER_TILE = 1024


@triton.jit
def load_halves(ptrs, step, inside):
    return tl.load(ptrs, inside).to(tl.float32), tl.load(ptrs + step, inside).to(tl.float32)


@triton.jit
def turn_tile(
    tile, x_ptr, cos_ptr, sin_ptr, out_ptr, rows, H, angles,
    HALF: tl.constexpr, BLOCK_R: tl.constexpr, BLOCK_D: tl.constexpr, BACK: tl.constexpr,
):  # fmt: skip
    """A row is one head of one token. The tables have `angles` rows."""
    offs_r = tile.to(tl.int64) * BLOCK_R + tl.arange(0, BLOCK_R)[:, None]
    offs_d = tl.arange(0, BLOCK_D)[None, :]
    inside, token = (offs_r < rows) & (offs_d < HALF), offs_r // H
    a, b = load_halves(x_ptr + offs_r * 2 * HALF + offs_d, HALF, inside)
    angle = token % angles * 2 * HALF + offs_d
    cos_a, cos_b = load_halves(cos_ptr + angle, HALF, inside)
    sin_a, sin_b = load_halves(sin_ptr + angle, HALF, inside)
    if BACK:
        sin_a, sin_b = -sin_b, -sin_a
    tl.store(out_ptr + offs_r * 2 * HALF + offs_d, a * cos_a - b * sin_a, inside)
    tl.store(out_ptr + offs_r * 2 * HALF + HALF + offs_d, b * cos_b + a * sin_b, inside)


@triton.jit(do_not_specialize=["rows", "H", "angles"])
def turn(
    x_ptr, cos_ptr, sin_ptr, out_ptr, rows, H, angles,
    HALF: tl.constexpr, BLOCK_R: tl.constexpr, BLOCK_D: tl.constexpr, BACK: tl.constexpr,
):  # fmt: skip
    turn_tile(tl.program_id(0), x_ptr, cos_ptr, sin_ptr, out_ptr, rows, H, angles, HALF, BLOCK_R, BLOCK_D, BACK)


def turned(x, cos, sin, back):
    B, S, H, D = x.shape
    x, out, block_d = x.contiguous(), x.new_empty(x.shape), triton.next_power_of_2(D // 2)
    block_r, rows = max(PAIRS_PER_TILE // block_d, 1), B * S * H
    turn[(triton.cdiv(rows, block_r),)](x, cos, sin, out, rows, H, len(cos) * S, D // 2, block_r, block_d, back)
    return out


def forward(q, k, cos, sin, back=False):
    cos, sin = cos.contiguous(), sin.contiguous()
    return turned(q, cos, sin, back), turned(k, cos, sin, back)


# The backward pass is the same, with the halves of the sines negated and exchanged.
# Traffic: one read and one write of each upstream gradient.


class Rotary(torch.autograd.Function):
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
    return (Rotary.apply if is_training else forward)(q, k, cos, sin)
