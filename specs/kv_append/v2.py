"""Rope and the write into the cache, with a tile of heads to a program.

One head is too little for a warp to load 16 bytes in each lane, and its angles are as many bytes as half of it.
Traffic: one read and one write of q, k and v, and a token's angles for each tile.
"""

import triton
import triton.language as tl

HEADS = 8


@triton.jit
def turn(from_ptrs, to_ptrs, cos, sin, inside, HALF: tl.constexpr):
    a, b = tl.load(from_ptrs, inside).to(tl.float32), tl.load(from_ptrs + HALF, inside).to(tl.float32)
    tl.store(to_ptrs, a * cos - b * sin, inside)
    tl.store(to_ptrs + HALF, b * cos + a * sin, inside)


@triton.jit(do_not_specialize=["H", "G"])
def append(
    q_ptr, k_ptr, v_ptr, cos_ptr, sin_ptr, positions_ptr, k_cache_ptr, v_cache_ptr, slots_ptr, out_ptr,
    q_strides, k_strides, v_strides, H, G, HALF: tl.constexpr, BLOCK_H: tl.constexpr, BLOCK_D: tl.constexpr,
):  # fmt: skip
    """The first programs of a token take its queries, and the rest its keys and values."""
    token, tile, q_tiles = tl.program_id(0).to(tl.int64), tl.program_id(1), tl.cdiv(H, BLOCK_H)
    offs_h, offs_d = tl.arange(0, BLOCK_H)[:, None].to(tl.int64), tl.arange(0, BLOCK_D)[None, :]
    angles, slot = tl.load(positions_ptr + token) * HALF + offs_d, tl.load(slots_ptr + token)
    cos = tl.load(cos_ptr + angles, offs_d < HALF).to(tl.float32)
    sin = tl.load(sin_ptr + angles, offs_d < HALF).to(tl.float32)
    if tile < q_tiles:
        head = tile * BLOCK_H + offs_h
        inside = (head < H) & (offs_d < HALF)
        q_ptrs = q_ptr + token * q_strides[0] + head * q_strides[1] + offs_d
        turn(q_ptrs, out_ptr + (token * H + head) * 2 * HALF + offs_d, cos, sin, inside, HALF)
    else:
        group = (tile - q_tiles) * BLOCK_H + offs_h
        inside = (group < G) & (offs_d < HALF)
        places = (slot * G + group) * 2 * HALF + offs_d
        v_ptrs = v_ptr + token * v_strides[0] + group * v_strides[1] + offs_d
        first, second = tl.load(v_ptrs, inside), tl.load(v_ptrs + HALF, inside)
        turn(k_ptr + token * k_strides[0] + group * k_strides[1] + offs_d, k_cache_ptr + places, cos, sin, inside, HALF)
        tl.store(v_cache_ptr + places, first, inside)
        tl.store(v_cache_ptr + places + HALF, second, inside)


def solve(q, k, v, cos, sin, positions, k_cache, v_cache, slots):
    (T, H, D), G, out = q.shape, k.shape[1], q.new_empty(q.shape)
    tensors = q, k, v, cos, sin, positions.contiguous(), k_cache, v_cache, slots.contiguous(), out
    strides, block_d = (x.stride()[:2] for x in (q, k, v)), triton.next_power_of_2(D // 2)
    grid = T, triton.cdiv(H, HEADS) + triton.cdiv(G, HEADS)
    append[grid](*tensors, *strides, H, G, D // 2, HEADS, block_d, num_warps=2)
    return out
