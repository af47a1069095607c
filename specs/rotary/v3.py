"""Rotary embedding of q and k in one launch.

The first programs take q and the rest k, so the GPU does not drain between the two.
Traffic: as v2.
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
    tile, x_ptr, cos_ptr, sin_ptr, out_ptr, rows, H, strides, S, angles,
    HALF: tl.constexpr, BLOCK_R: tl.constexpr, BLOCK_D: tl.constexpr, BACK: tl.constexpr,
):  # fmt: skip
    """A row is one head of one token. The tables have `angles` rows."""
    offs_r = tile.to(tl.int64) * BLOCK_R + tl.arange(0, BLOCK_R)[:, None]
    offs_d = tl.arange(0, BLOCK_D)[None, :]
    inside, token = (offs_r < rows) & (offs_d < HALF), offs_r // H
    starts = token // S * strides[0] + token % S * strides[1] + offs_r % H * strides[2]
    a, b = load_halves(x_ptr + starts + offs_d, HALF, inside)
    angle = token % angles * 2 * HALF + offs_d
    cos_a, cos_b = load_halves(cos_ptr + angle, HALF, inside)
    sin_a, sin_b = load_halves(sin_ptr + angle, HALF, inside)
    if BACK:
        sin_a, sin_b = -sin_b, -sin_a
    tl.store(out_ptr + offs_r * 2 * HALF + offs_d, a * cos_a - b * sin_a, inside)
    tl.store(out_ptr + offs_r * 2 * HALF + HALF + offs_d, b * cos_b + a * sin_b, inside)


@triton.jit(do_not_specialize=["tokens", "H", "G", "S", "angles"])
def turn_both(
    q_ptr, k_ptr, cos_ptr, sin_ptr, q_out_ptr, k_out_ptr, tokens, H, G, q_strides, k_strides, S, angles,
    HALF: tl.constexpr, BLOCK_R: tl.constexpr, BLOCK_D: tl.constexpr, BACK: tl.constexpr,
):  # fmt: skip
    q_rows, k_rows = tokens.to(tl.int64) * H, tokens.to(tl.int64) * G
    tile, q_tiles = tl.program_id(0), tl.cdiv(q_rows, BLOCK_R)
    if tile < q_tiles:
        turn_tile(
            tile, q_ptr, cos_ptr, sin_ptr, q_out_ptr, q_rows, H, q_strides, S, angles, HALF, BLOCK_R, BLOCK_D, BACK
        )
    else:
        turn_tile(
            tile - q_tiles, k_ptr, cos_ptr, sin_ptr, k_out_ptr, k_rows, G, k_strides, S, angles,
            HALF, BLOCK_R, BLOCK_D, BACK,
        )  # fmt: skip


def forward(q, k, cos, sin, back=False):
    (B, S, H, D), G = q.shape, k.shape[2]
    q, k = (x if x.stride(3) == 1 else x.contiguous() for x in (q, k))
    outs, block_d = (q.new_empty(q.shape), k.new_empty(k.shape)), triton.next_power_of_2(D // 2)
    block_r = max(PAIRS_PER_TILE // block_d, 1)
    sizes = B * S, H, G, q.stride()[:3], k.stride()[:3], S, len(cos) * S
    tiles = triton.cdiv(B * S * H, block_r) + triton.cdiv(B * S * G, block_r)
    turn_both[(tiles,)](q, k, cos.contiguous(), sin.contiguous(), *outs, *sizes, D // 2, block_r, block_d, back)
    return outs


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
