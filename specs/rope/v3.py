"""Rotary embedding of q and k in one launch.

The first programs take q and the rest k. The card no longer drains between the two, and a decoding step, which is all
launch, has one launch less.
Traffic: one read and one write of q and of k. The angles are few, and come from the cache.
"""

import torch
import triton
import triton.language as tl

PAIRS_PER_TILE = 1024


@triton.jit
def turn_tile(
    tile,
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
    offs_r = tile.to(tl.int64) * BLOCK_R + tl.arange(0, BLOCK_R)[:, None]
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


@triton.jit
def turn_both(
    q_ptr,
    k_ptr,
    cos_ptr,
    sin_ptr,
    q_out_ptr,
    k_out_ptr,
    q_rows,
    k_rows,
    S,
    H,
    G,
    HALF: tl.constexpr,
    BLOCK_R: tl.constexpr,
    BLOCK_D: tl.constexpr,
    BACK: tl.constexpr,
):
    tile, q_tiles = tl.program_id(0), tl.cdiv(q_rows, BLOCK_R)
    if tile < q_tiles:
        turn_tile(tile, q_ptr, cos_ptr, sin_ptr, q_out_ptr, q_rows, S, H, HALF, BLOCK_R, BLOCK_D, BACK)
    else:
        turn_tile(tile - q_tiles, k_ptr, cos_ptr, sin_ptr, k_out_ptr, k_rows, S, G, HALF, BLOCK_R, BLOCK_D, BACK)


def forward(q, k, cos, sin, back=False):
    (B, S, H, D), G = q.shape, k.shape[2]
    inputs = [x.contiguous() for x in (q, k, cos, sin)]
    outs, rows = (q.new_empty(q.shape), k.new_empty(k.shape)), (B * S * H, B * S * G)
    block_d = triton.next_power_of_2(D // 2)
    block_r = max(PAIRS_PER_TILE // block_d, 1)
    tiles = sum(triton.cdiv(count, block_r) for count in rows)
    turn_both[(tiles,)](*inputs, *outs, *rows, S, H, G, D // 2, block_r, block_d, back)
    return outs


# The backward pass is the same launch, with the sines negated.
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
