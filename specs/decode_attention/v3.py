"""Decode attention that splits each sequence among programs when there are too few groups to fill the GPU.

The host does not know the lengths, so it fixes the number of splits and each program works out its own share. A second
kernel merges them. From sm_90 on, each kernel is launched while the one before it drains.
Traffic: as v2, and one write and one read of each split's result in float32.
"""

import torch
import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

HEADS = tl.constexpr(16)
MOST_SPLITS = 64
CONFIGS = [  # the lookup of pages takes stages too: five hold two tiles of keys and values, and seven hold three
    {"tile": 8192, "warps": 4, "stages": 5, "per_sm": 2},
    {"tile": 4096, "warps": 2, "stages": 5, "per_sm": 4},
    {"tile": 4096, "warps": 2, "stages": 7, "per_sm": 2},
    {"tile": 16384, "warps": 4, "stages": 5, "per_sm": 1},
    {"tile": 8192, "warps": 4, "stages": 3, "per_sm": 4},
]


@triton.jit
def rows_of(pages_ptr, offs_s, end, group, G, Z: tl.constexpr):
    """Which rows of the cache hold those tokens' heads."""
    pages = tl.load(pages_ptr + offs_s // Z, offs_s < end, other=0).to(tl.int64)
    return (pages * Z + offs_s % Z) * G + group


@triton.jit(do_not_specialize=["H", "G", "L"])
def attend(
    q_ptr, k_ptr, v_ptr, pages_ptr, lengths_ptr, out_ptr, stats_ptr, H, G, L,
    D: tl.constexpr, Z: tl.constexpr, BLOCK_S: tl.constexpr, BLOCK_D: tl.constexpr, EARLY: tl.constexpr,
):  # fmt: skip
    """With a `stats_ptr`, it leaves its split's sums for `merge`."""
    if EARLY:
        gdc_wait()
        gdc_launch_dependents()
    sequence, group = tl.program_id(0) // G, tl.program_id(0) % G
    members, offs_d = tl.program_id(1) * HEADS + tl.arange(0, HEADS), tl.arange(0, BLOCK_D)
    heads = tl.program_id(0) * (H // G) + members
    own = (members[:, None] < H // G) & (offs_d < D)
    q = tl.load(q_ptr + heads[:, None] * D + offs_d, own, other=0.0)
    length, split, splits = tl.load(lengths_ptr + sequence), tl.program_id(2), tl.num_programs(2)
    span = tl.cdiv(length, splits * BLOCK_S) * BLOCK_S
    end = tl.minimum(length, (split + 1) * span)
    top, total = tl.full([HEADS], -float("inf"), tl.float32), tl.zeros([HEADS], tl.float32)
    out = tl.zeros([HEADS, BLOCK_D], tl.float32)
    for start in range(split * span, end, BLOCK_S):
        offs_s = start + tl.arange(0, BLOCK_S)
        offs = rows_of(pages_ptr + sequence * L, offs_s, end, group, G, Z)[:, None] * D + offs_d
        inside = (offs_s[:, None] < end) & (offs_d < D)
        k, v = tl.load(k_ptr + offs, inside, other=0.0), tl.load(v_ptr + offs, inside, other=0.0)
        scores = tl.where(offs_s < end, tl.dot(q, k.T) * D**-0.5, -float("inf"))
        new_top = tl.maximum(top, tl.max(scores, 1))
        odds, shrink = tl.exp(scores - new_top[:, None]), tl.exp(top - new_top)
        top, total = new_top, total * shrink + tl.sum(odds, 1)
        out = tl.dot(odds.to(v.dtype), v, out * shrink[:, None])
    if stats_ptr is None:
        tl.store(out_ptr + heads[:, None] * D + offs_d, out / total[:, None], own)
    else:
        parts = heads * splits + split
        tl.store(out_ptr + parts[:, None] * D + offs_d, out, own)
        tl.store(stats_ptr + 2 * parts, top, members < H // G)
        tl.store(stats_ptr + 2 * parts + 1, total, members < H // G)


@triton.jit(do_not_specialize=["splits"])
def merge(
    parts_ptr, stats_ptr, out_ptr, splits,
    D: tl.constexpr, BLOCK_P: tl.constexpr, BLOCK_D: tl.constexpr, EARLY: tl.constexpr,
):  # fmt: skip
    if EARLY:
        gdc_wait()
        gdc_launch_dependents()
    head, offs_p, offs_d = tl.program_id(0), tl.arange(0, BLOCK_P), tl.program_id(1) * BLOCK_D + tl.arange(0, BLOCK_D)
    parts, inside = head * splits + offs_p, offs_p < splits
    outs = tl.load(parts_ptr + parts[:, None] * D + offs_d, inside[:, None] & (offs_d < D), other=0.0)
    tops = tl.load(stats_ptr + 2 * parts, inside, other=-float("inf"))
    totals = tl.load(stats_ptr + 2 * parts + 1, inside, other=0.0)
    shrink = tl.exp(tops - tl.max(tops))
    tl.store(out_ptr + head * D + offs_d, tl.sum(outs * shrink[:, None], 0) / tl.sum(totals * shrink), offs_d < D)


def solve(q, k_cache, v_cache, pages, lengths, config=None):
    (B, H, D), (_, Z, G, _), L = q.shape, k_cache.shape, pages.shape[1]
    tensors, out = (q.contiguous(), k_cache, v_cache, pages.contiguous(), lengths.contiguous()), q.new_empty(q.shape)
    config, block_d = config or CONFIGS[0], triton.next_power_of_2(D)
    block_s, tiles = config["tile"] // block_d, triton.cdiv(H // G, HEADS.value)
    wanted = config["per_sm"] * torch.cuda.get_device_properties(q.device).multi_processor_count
    splits = max(min(wanted // (B * G * tiles), triton.cdiv(L * Z, block_s), MOST_SPLITS), 1)
    parts, stats = out, None
    if splits > 1:
        parts, stats = (q.new_empty(B * H, splits, width, dtype=torch.float32) for width in (D, 2))
    early = torch.cuda.get_device_capability(q.device) >= (9, 0)
    attend[B * G, tiles, splits](
        *tensors, parts, stats, H, G, L, D, Z, block_s, block_d, early,
        num_warps=config["warps"], num_stages=config["stages"], launch_pdl=early,
    )  # fmt: skip
    if splits > 1:
        grid = B * H, triton.cdiv(D, 32)
        merge[grid](parts, stats, out, splits, D, MOST_SPLITS, 32, early, num_warps=2, launch_pdl=early)
    return out
