"""Routes one token in each program: takes the likeliest expert k times, and strikes it out each time.

The softmax needs no sum, since that cancels when the weights are scaled.
Traffic: one read of the logits, and one write of the results.
"""

import torch
import triton
import triton.language as tl


@triton.jit
def route(logits_ptr, weights_ptr, experts_ptr, E, K: tl.constexpr, BLOCK_E: tl.constexpr, BLOCK_K: tl.constexpr):
    token, offs_e, offs_k = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK_E), tl.arange(0, BLOCK_K)
    logits = tl.load(logits_ptr + token * E + offs_e, offs_e < E, other=-float("inf")).to(tl.float32)
    odds = tl.exp(logits - tl.max(logits))
    ranks = tl.where(offs_e < E, tl.where(odds == odds, odds, 2.0), -1.0)  # a NaN comes first, so that it shows
    weights, experts = tl.zeros([BLOCK_K], tl.float32), tl.zeros([BLOCK_K], tl.int32)
    for place in tl.static_range(K):
        best, expert = tl.max(ranks, 0, return_indices=True)
        weights = tl.where(offs_k == place, tl.where(best < 2, best, float("nan")), weights)
        experts = tl.where(offs_k == place, expert, experts)
        ranks = tl.where(offs_e == expert, -1.0, ranks)
    tl.store(weights_ptr + token * K + offs_k, weights / tl.sum(weights), offs_k < K)
    tl.store(experts_ptr + token * K + offs_k, experts, offs_k < K)


def solve(logits, k):
    M, E = logits.shape
    outs = logits.new_empty(M, k, dtype=torch.float32), logits.new_empty(M, k, dtype=torch.int64)
    blocks = triton.next_power_of_2(E), triton.next_power_of_2(k)
    route[(M,)](logits.contiguous(), *outs, E, k, *blocks, num_warps=1)
    return outs
