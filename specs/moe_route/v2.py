"""Routes a tile of tokens in each program.

A thread then holds several logits of one token, and most comparisons need no other thread.
Traffic: as v1.
"""

import torch
import triton
import triton.language as tl


@triton.jit
def route(
    logits_ptr, weights_ptr, experts_ptr, M, E,
    K: tl.constexpr, BLOCK_M: tl.constexpr, BLOCK_E: tl.constexpr, BLOCK_K: tl.constexpr,
):  # fmt: skip
    offs_m = tl.program_id(0).to(tl.int64) * BLOCK_M + tl.arange(0, BLOCK_M)[:, None]
    offs_e, offs_k = tl.arange(0, BLOCK_E)[None, :], tl.arange(0, BLOCK_K)[None, :]
    logits = tl.load(logits_ptr + offs_m * E + offs_e, (offs_m < M) & (offs_e < E), other=-float("inf")).to(tl.float32)
    odds = tl.exp(logits - tl.max(logits, 1, keep_dims=True))
    ranks = tl.where(offs_e < E, tl.where(odds == odds, odds, 2.0), -1.0)  # a NaN comes first, so that it shows
    weights, experts = tl.zeros([BLOCK_M, BLOCK_K], tl.float32), tl.zeros([BLOCK_M, BLOCK_K], tl.int32)
    for place in tl.static_range(K):
        best, expert = tl.max(ranks, 1, return_indices=True)
        weights = tl.where(offs_k == place, tl.where(best < 2, best, float("nan"))[:, None], weights)
        experts = tl.where(offs_k == place, expert[:, None], experts)
        ranks = tl.where(offs_e == expert[:, None], -1.0, ranks)
    inside = (offs_m < M) & (offs_k < K)
    tl.store(weights_ptr + offs_m * K + offs_k, weights / tl.sum(weights, 1, keep_dims=True), inside)
    tl.store(experts_ptr + offs_m * K + offs_k, experts, inside)


def solve(logits, k):
    M, E = logits.shape
    outs = logits.new_empty(M, k, dtype=torch.float32), logits.new_empty(M, k, dtype=torch.int64)
    block_e = triton.next_power_of_2(E)
    block_m = min(2048 // block_e, 128)
    route[(triton.cdiv(M, block_m),)](logits.contiguous(), *outs, M, E, k, block_m, block_e, triton.next_power_of_2(k))
    return outs
