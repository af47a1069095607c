"""Decode attention with the heads of a group in one program, as the rows of a matmul.

Traffic: one read of the cache up to each length, for every 16 heads of a group.
"""

import triton
import triton.language as tl

HEADS = tl.constexpr(16)


@triton.jit
def rows_of(pages_ptr, offs_s, end, group, G, Z: tl.constexpr):
    """Which rows of the cache hold those tokens' heads."""
    pages = tl.load(pages_ptr + offs_s // Z, offs_s < end, other=0).to(tl.int64)
    return (pages * Z + offs_s % Z) * G + group


@triton.jit(do_not_specialize=["H", "G", "L"])
def attend(
    q_ptr, k_ptr, v_ptr, pages_ptr, lengths_ptr, out_ptr, H, G, L,
    D: tl.constexpr, Z: tl.constexpr, BLOCK_S: tl.constexpr, BLOCK_D: tl.constexpr,
):  # fmt: skip
    sequence, group = tl.program_id(0) // G, tl.program_id(0) % G
    members, offs_d = tl.program_id(1) * HEADS + tl.arange(0, HEADS), tl.arange(0, BLOCK_D)
    heads = tl.program_id(0) * (H // G) + members
    own = (members[:, None] < H // G) & (offs_d < D)
    q = tl.load(q_ptr + heads[:, None] * D + offs_d, own, other=0.0)
    end = tl.load(lengths_ptr + sequence)
    top, total = tl.full([HEADS], -float("inf"), tl.float32), tl.zeros([HEADS], tl.float32)
    out = tl.zeros([HEADS, BLOCK_D], tl.float32)
    for start in range(0, end, BLOCK_S):
        offs_s = start + tl.arange(0, BLOCK_S)
        offs = rows_of(pages_ptr + sequence * L, offs_s, end, group, G, Z)[:, None] * D + offs_d
        inside = (offs_s[:, None] < end) & (offs_d < D)
        k, v = tl.load(k_ptr + offs, inside, other=0.0), tl.load(v_ptr + offs, inside, other=0.0)
        scores = tl.where(offs_s < end, tl.dot(q, k.T) * D**-0.5, -float("inf"))
        new_top = tl.maximum(top, tl.max(scores, 1))
        odds, shrink = tl.exp(scores - new_top[:, None]), tl.exp(top - new_top)
        top, total = new_top, total * shrink + tl.sum(odds, 1)
        out = tl.dot(odds.to(v.dtype), v, out * shrink[:, None])
    tl.store(out_ptr + heads[:, None] * D + offs_d, out / total[:, None], own)


def solve(q, k_cache, v_cache, pages, lengths):
    (B, H, D), (_, Z, G, _), L = q.shape, k_cache.shape, pages.shape[1]
    tensors, out = (q.contiguous(), k_cache, v_cache, pages.contiguous(), lengths.contiguous()), q.new_empty(q.shape)
    block_d = triton.next_power_of_2(D)
    attend[B * G, triton.cdiv(H // G, HEADS.value)](*tensors, out, H, G, L, D, Z, 8192 // block_d, block_d)
    return out
