"""Routes by integer keys, with a logit in the high half and its expert in the low one.

One maximum then finds both. No two keys are equal, so the next is the largest below the last and nothing is struck out.
Only the k chosen logits go through the exponential.
Traffic: as v1.
"""

import torch
import triton
import triton.language as tl

CONFIGS = [{"tile": tile, "warps": warps} for tile in (1024, 2048) for warps in (4, 2)]


@triton.jit
def keys_of(logits, experts, HALF: tl.constexpr, KEY: tl.constexpr):
    """In the order of the logits, and above 0. A NaN of either sign comes first, so that it shows."""
    bits = logits.to(tl.uint16 if HALF == 16 else tl.uint32, bitcast=True).to(KEY)
    sign: tl.constexpr = 1 << HALF - 1
    ordered = tl.where((bits >= sign) & (logits == logits), bits ^ (2 * sign - 1), bits | sign)
    return ordered << HALF | experts.to(KEY)


@triton.jit
def logits_of(keys, dtype: tl.constexpr, HALF: tl.constexpr):
    sign: tl.constexpr = 1 << HALF - 1
    ordered = keys >> HALF
    bits = tl.where(ordered >= sign, ordered ^ sign, ~ordered)
    return bits.to(tl.uint16 if HALF == 16 else tl.uint32).to(dtype, bitcast=True).to(tl.float32)


@triton.jit
def route(
    logits_ptr, weights_ptr, experts_ptr, M, E,
    K: tl.constexpr, BLOCK_M: tl.constexpr, BLOCK_E: tl.constexpr, BLOCK_K: tl.constexpr,
):  # fmt: skip
    offs_m = tl.program_id(0).to(tl.int64) * BLOCK_M + tl.arange(0, BLOCK_M)[:, None]
    offs_e, offs_k = tl.arange(0, BLOCK_E)[None, :], tl.arange(0, BLOCK_K)[None, :]
    logits = tl.load(logits_ptr + offs_m * E + offs_e, (offs_m < M) & (offs_e < E), other=0.0)
    HALF: tl.constexpr = logits.dtype.primitive_bitwidth
    KEY: tl.constexpr = tl.uint32 if HALF == 16 else tl.uint64
    keys = tl.where(offs_e < E, keys_of(logits, offs_e, HALF, KEY), 0)
    last = tl.max(keys, 1, keep_dims=True)
    top, chosen = logits_of(last, logits.dtype, HALF), tl.broadcast_to(last, [BLOCK_M, BLOCK_K])
    for place in tl.static_range(1, K):
        last += tl.max(keys - last, 1, keep_dims=True)  # the differences wrap, so those of the lower keys are largest
        chosen = tl.where(offs_k == place, last, chosen)
    weights = tl.where(offs_k < K, tl.exp(logits_of(chosen, logits.dtype, HALF) - top), 0.0)
    experts = chosen & 0xFFFF
    inside = (offs_m < M) & (offs_k < K)
    tl.store(weights_ptr + offs_m * K + offs_k, weights / tl.sum(weights, 1, keep_dims=True), inside)
    tl.store(experts_ptr + offs_m * K + offs_k, experts, inside)


def solve(logits, k, config=None):
    M, E = logits.shape
    outs = logits.new_empty(M, k, dtype=torch.float32), logits.new_empty(M, k, dtype=torch.int64)
    config, block_e = config or CONFIGS[0], triton.next_power_of_2(E)
    block_m = min(config["tile"] // block_e, 128)
    blocks = block_m, block_e, triton.next_power_of_2(k)
    route[(triton.cdiv(M, block_m),)](logits.contiguous(), *outs, M, E, k, *blocks, num_warps=config["warps"])
    return outs
