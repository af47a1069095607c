"""Decode attention with one program to a head, which keeps a running softmax over blocks of tokens.

Traffic: each head reads its group's keys and values, so H / G reads of the cache.
"""

import triton
import triton.language as tl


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
    sequence, head, offs_d = tl.program_id(0) // H, tl.program_id(0) % H, tl.arange(0, BLOCK_D)
    q = tl.load(q_ptr + tl.program_id(0) * D + offs_d, offs_d < D, other=0.0).to(tl.float32) * D**-0.5
    end = tl.load(lengths_ptr + sequence)
    top, total, out = -float("inf"), 0.0, tl.zeros([BLOCK_D], tl.float32)
    for start in range(0, end, BLOCK_S):
        offs_s = start + tl.arange(0, BLOCK_S)
        offs = rows_of(pages_ptr + sequence * L, offs_s, end, head // (H // G), G, Z)[:, None] * D + offs_d
        inside = (offs_s[:, None] < end) & (offs_d < D)
        k, v = tl.load(k_ptr + offs, inside, other=0.0), tl.load(v_ptr + offs, inside, other=0.0)
        scores = tl.where(offs_s < end, tl.sum(k * q, 1), -float("inf"))
        new_top = tl.maximum(top, tl.max(scores))
        odds, shrink = tl.exp(scores - new_top), tl.exp(top - new_top)
        top, total, out = new_top, total * shrink + tl.sum(odds), out * shrink + tl.sum(odds[:, None] * v, 0)
    tl.store(out_ptr + tl.program_id(0) * D + offs_d, out / total, offs_d < D)


def solve(q, k_cache, v_cache, pages, lengths):
    (B, H, D), (_, Z, G, _), L = q.shape, k_cache.shape, pages.shape[1]
    tensors, out = (q.contiguous(), k_cache, v_cache, pages.contiguous(), lengths.contiguous()), q.new_empty(q.shape)
    attend[(B * H,)](*tensors, out, H, G, L, D, Z, 64, triton.next_power_of_2(D))
    return out
