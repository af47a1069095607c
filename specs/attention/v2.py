"""Attention that masks only the tiles on the edge, and starts the longest tiles first.

A whole tile of keys below the diagonal needs no mask. With `causal` the last queries see the most keys, so they start
first and the short tiles fill the gaps at the end. That order spans a band of heads, whose keys and values fit the L2.
The scale and the change of base are one factor before exp2. It comes after the subtraction: fused with that, a row's
highest weight would miss 1 by a rounding of its score, which may be large.
Traffic: as v1, with half as many tiles of queries.
"""

import math

import torch
import triton
import triton.language as tl

BAND = tl.constexpr(8)  # 16 MiB of keys and values at S = 4096 and D = 128
LOG2_E = tl.constexpr(math.log2(math.e))

# block_m must be a multiple of block_n. `queries` and `keys` are for the two backward kernels: a program's own rows,
# those of a step, the warps and the stages.
CONFIGS = [
    {"block_m": 128, "block_n": 128, "warps": 8, "stages": 3, "queries": [128, 64, 8, 3], "keys": [64, 64, 4, 2]},
    {"block_m": 128, "block_n": 64, "warps": 8, "stages": 3, "queries": [128, 32, 4, 3], "keys": [128, 64, 8, 2]},
    {"block_m": 64, "block_n": 64, "warps": 4, "stages": 3, "queries": [64, 64, 4, 2], "keys": [64, 64, 4, 2]},
]
WIDE_HEADS = {"block_m": 64, "block_n": 64, "warps": 4, "stages": 2, "queries": [64, 32, 4, 2], "keys": [32, 32, 8, 2]}
# Exact products miss the tensor cores.
FLOAT32 = {"block_m": 32, "block_n": 32, "warps": 8, "stages": 1, "queries": [32, 32, 8, 1], "keys": [32, 32, 8, 1]}
# For GPUs other than Hopper, by the most bytes in a head. These fit 99 KB.
COMPACT = {
    256: {"block_m": 64, "block_n": 64, "warps": 4, "stages": 2, "queries": [64, 32, 4, 2], "keys": [64, 32, 4, 2]},
    512: {"block_m": 32, "block_n": 32, "warps": 8, "stages": 1, "queries": [32, 32, 8, 1], "keys": [32, 32, 8, 1]},
    1024: {"block_m": 16, "block_n": 16, "warps": 8, "stages": 1, "queries": [16, 16, 8, 1], "keys": [16, 16, 8, 1]},
}


@triton.jit
def place_of(tile, heads, S, BLOCK_M: tl.constexpr):
    """Its head and first query. Tiles are numbered from the last queries of BAND heads up, and band after band."""
    tiles = tl.cdiv(S, BLOCK_M)
    first = tile // (BAND * tiles) * BAND
    width = tl.minimum(heads - first, BAND)
    within = tile % (BAND * tiles)
    return first + within % width, (tiles - 1 - within // width) * BLOCK_M


@triton.jit
def edge_of(top, ROWS: tl.constexpr, STEP: tl.constexpr, S, CAUSAL: tl.constexpr):
    """For a tile of queries: where the keys that need a mask begin and end, and the last key that each query sees."""
    begin, end, last = S // STEP * STEP, S, tl.full((ROWS, 1), S - 1, tl.int32)
    if CAUSAL:
        begin, end = tl.minimum(top, begin), tl.minimum(top + ROWS, S)
        last = tl.minimum(top + tl.arange(0, ROWS)[:, None], last)
    return begin, end, last


@triton.jit
def absorb(scores, v, peak, mass, total, rate):
    """Adds one tile of keys to each row's highest score, sum of weights and weighted values."""
    higher = tl.maximum(peak, tl.max(scores, 1))
    weights = tl.exp2((scores - higher[:, None]) * rate)
    fade = tl.exp2((peak - higher) * rate)
    mass = mass * fade + tl.sum(weights, 1)
    return higher, mass, tl.dot(weights.to(v.dtype), v, total * fade[:, None], input_precision="ieee")


@triton.jit
def load_rows(ptr, head, start, S, D, ROWS: tl.constexpr, BLOCK_D: tl.constexpr):
    offs, offs_d = start + tl.arange(0, ROWS)[:, None], tl.arange(0, BLOCK_D)
    return tl.load(ptr + head.to(tl.int64) * S * D + (offs * D + offs_d), (offs < S) & (offs_d < D), other=0.0)


@triton.jit
def store_rows(ptr, head, start, S, D, rows):
    offs, offs_d = start + tl.arange(0, rows.shape[0])[:, None], tl.arange(0, rows.shape[1])
    tl.store(ptr + head.to(tl.int64) * S * D + (offs * D + offs_d), rows, (offs < S) & (offs_d < D))


@triton.jit
def load_both(one_ptr, other_ptr, head, start, S, D, ROWS: tl.constexpr, BLOCK_D: tl.constexpr):
    return load_rows(one_ptr, head, start, S, D, ROWS, BLOCK_D), load_rows(other_ptr, head, start, S, D, ROWS, BLOCK_D)


@triton.jit(do_not_specialize=["heads", "T", "S", "group"])
def attend(
    q_ptr, k_ptr, v_ptr, out_ptr, lse_ptr, heads, T, S, D, group, scale,
    CAUSAL: tl.constexpr, BLOCK_D: tl.constexpr, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr,
):  # fmt: skip
    head, top = place_of(tl.program_id(0), heads, T, BLOCK_M)
    q, rate = load_rows(q_ptr, head, top, T, D, BLOCK_M, BLOCK_D), LOG2_E * scale

    peak = tl.full((BLOCK_M,), float("-inf"), tl.float32)
    mass = tl.zeros((BLOCK_M,), tl.float32)
    total = tl.zeros((BLOCK_M, BLOCK_D), tl.float32)
    edge, end, last = edge_of(top, BLOCK_M, BLOCK_N, S, CAUSAL)
    for start in range(0, edge, BLOCK_N):
        k, v = load_both(k_ptr, v_ptr, head // group, start, S, D, BLOCK_N, BLOCK_D)
        peak, mass, total = absorb(tl.dot(q, k.T, input_precision="ieee"), v, peak, mass, total, rate)
    for start in tl.range(edge, end, BLOCK_N, num_stages=1):
        k, v = load_both(k_ptr, v_ptr, head // group, start, S, D, BLOCK_N, BLOCK_D)
        scores = tl.dot(q, k.T, input_precision="ieee")
        scores = tl.where(start + tl.arange(0, BLOCK_N) <= last, scores, float("-inf"))
        peak, mass, total = absorb(scores, v, peak, mass, total, rate)
    store_rows(out_ptr, head, top, T, D, total * (1 / mass)[:, None])
    if lse_ptr is not None:
        offs_m = top + tl.arange(0, BLOCK_M)
        tl.store(lse_ptr + head.to(tl.int64) * T + offs_m, peak * rate + tl.log2(mass), offs_m < T)


def tiling(q, config):
    """By default, small tiles if the large ones would leave SMs idle."""
    B, H, T, D = q.shape
    if torch.cuda.get_device_capability(q.device) != (9, 0):
        most = max(triton.next_power_of_2(D * q.itemsize), 128 * q.itemsize)
        return config if config and most == 256 else COMPACT[most]
    if q.dtype == torch.float32 or D > 128:
        return FLOAT32 if q.dtype == torch.float32 else WIDE_HEADS
    sms = torch.cuda.get_device_properties(q.device).multi_processor_count
    return config or (CONFIGS[0] if T > 64 and B * H * triton.cdiv(T, 128) >= sms else CONFIGS[-1])


def forward(q, k, v, causal, config=None, lse=None):
    """If it is given `lse`, it fills in the base-2 logarithm of each row's sum of exponentials."""
    (B, H, T, D), (_, G, S, _), config = q.shape, k.shape, tiling(q, config)
    block_m, block_n = config["block_m"], config["block_n"]
    inputs, out = [x.contiguous() for x in (q, k, v)], q.new_empty(q.shape)
    attend[(B * H * triton.cdiv(T, block_m),)](
        *inputs, out, lse, B * H, T, S, D, H // G, D**-0.5, causal, triton.next_power_of_2(D), block_m, block_n,
        num_warps=config["warps"], num_stages=config["stages"],
    )  # fmt: skip
    return out


# The backward pass also masks only on the edge, and starts the longest tiles first.
# Traffic: as in v1, with half as many tiles.


@triton.jit
def add_keys(dq, q, dout, lse, mean, k, v, rate, seen):
    weights = tl.exp2(tl.dot(q, k.T, input_precision="ieee") * rate - lse[:, None])
    if seen is not None:
        weights = tl.where(seen, weights, 0.0)
    slopes = weights * (tl.dot(dout, v.T, input_precision="ieee") - mean[:, None])
    return tl.dot(slopes.to(k.dtype), k, dq, input_precision="ieee")


@triton.jit(do_not_specialize=["heads", "T", "S", "group"])
def query_gradients(
    q_ptr, k_ptr, v_ptr, out_ptr, dout_ptr, dq_ptr, lse_ptr, mean_ptr, heads, T, S, D, group, scale,
    CAUSAL: tl.constexpr, BLOCK_D: tl.constexpr, OWN: tl.constexpr, STEP: tl.constexpr,
):  # fmt: skip
    """Also stores each row's mean slope, which is the product of its result and that result's gradient."""
    head, top = place_of(tl.program_id(0), heads, T, OWN)
    offs_m, rate = top + tl.arange(0, OWN), LOG2_E * scale
    q, dout = load_both(q_ptr, dout_ptr, head, top, T, D, OWN, BLOCK_D)
    mean = tl.sum(dout.to(tl.float32) * load_rows(out_ptr, head, top, T, D, OWN, BLOCK_D), 1)
    tl.store(mean_ptr + head.to(tl.int64) * T + offs_m, mean, offs_m < T)
    lse = tl.load(lse_ptr + head.to(tl.int64) * T + offs_m, offs_m < T, other=0.0)

    dq = tl.zeros((OWN, BLOCK_D), tl.float32)
    edge, end, last = edge_of(top, OWN, STEP, S, CAUSAL)
    for start in range(0, edge, STEP):
        k, v = load_both(k_ptr, v_ptr, head // group, start, S, D, STEP, BLOCK_D)
        dq = add_keys(dq, q, dout, lse, mean, k, v, rate, None)
    for start in tl.range(edge, end, STEP, num_stages=1):
        k, v = load_both(k_ptr, v_ptr, head // group, start, S, D, STEP, BLOCK_D)
        dq = add_keys(dq, q, dout, lse, mean, k, v, rate, start + tl.arange(0, STEP) <= last)
    store_rows(dq_ptr, head, top, T, D, dq * scale)


@triton.jit
def add_queries(dk, dv, k, v, q, dout, lse_ptr, mean_ptr, offs_m, T, rate, seen):
    """Queries past the end are zeros, and so are their gradients, so they add nothing."""
    lse, mean = tl.load(lse_ptr + offs_m, offs_m < T, other=0.0), tl.load(mean_ptr + offs_m, offs_m < T, other=0.0)
    weights = tl.exp2(tl.dot(k, q.T, input_precision="ieee") * rate - lse[None, :])
    if seen is not None:
        weights = tl.where(seen, weights, 0.0)
    dv = tl.dot(weights.to(q.dtype), dout, dv, input_precision="ieee")
    slopes = weights * (tl.dot(v, dout.T, input_precision="ieee") - mean[None, :])
    return tl.dot(slopes.to(q.dtype), q, dk, input_precision="ieee"), dv


@triton.jit(do_not_specialize=["heads", "T", "S", "group"])
def key_gradients(
    q_ptr, k_ptr, v_ptr, dout_ptr, dk_ptr, dv_ptr, lse_ptr, mean_ptr, heads, T, S, D, group, scale,
    CAUSAL: tl.constexpr, BLOCK_D: tl.constexpr, OWN: tl.constexpr, STEP: tl.constexpr,
):  # fmt: skip
    shared, mirrored = place_of(tl.program_id(0), heads, S, OWN)
    top = (S - 1) // OWN * OWN - mirrored  # the first keys are seen by the most queries
    offs_n, rate = top + tl.arange(0, OWN)[:, None], LOG2_E * scale
    k, v = load_both(k_ptr, v_ptr, shared, top, S, D, OWN, BLOCK_D)

    dk, dv = tl.zeros((OWN, BLOCK_D), tl.float32), tl.zeros((OWN, BLOCK_D), tl.float32)
    for member in range(group):
        head = shared * group + member
        lses, means = lse_ptr + head.to(tl.int64) * T, mean_ptr + head.to(tl.int64) * T
        if CAUSAL:
            for start in tl.range(top, tl.minimum(top + OWN, T), STEP, num_stages=1):
                offs_m = start + tl.arange(0, STEP)
                q, dout = load_both(q_ptr, dout_ptr, head, start, T, D, STEP, BLOCK_D)
                dk, dv = add_queries(dk, dv, k, v, q, dout, lses, means, offs_m, T, rate, offs_n <= offs_m)
        for start in range(top + OWN if CAUSAL else 0, T, STEP):
            offs_m = start + tl.arange(0, STEP)
            q, dout = load_both(q_ptr, dout_ptr, head, start, T, D, STEP, BLOCK_D)
            dk, dv = add_queries(dk, dv, k, v, q, dout, lses, means, offs_m, T, rate, None)
    store_rows(dk_ptr, shared, top, S, D, dk * scale)
    store_rows(dv_ptr, shared, top, S, D, dv)


class Attention(torch.autograd.Function):
    @staticmethod
    def forward(ctx, q, k, v, causal, config):
        lse = q.new_empty(q.shape[:3], dtype=torch.float32)
        out = forward(q, k, v, causal, config, lse)
        ctx.save_for_backward(q, k, v, out, lse)
        ctx.causal, ctx.config = causal, config
        return out

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx, dout):
        q, k, v, out, lse, dout = (x.contiguous() for x in (*ctx.saved_tensors, dout))
        (B, H, T, D), (_, G, S, _), config = q.shape, k.shape, tiling(q, ctx.config)
        dq, dk, dv, mean = (x.new_empty(x.shape) for x in (q, k, v, lse))
        sizes = T, S, D, H // G, D**-0.5, ctx.causal, triton.next_power_of_2(D)
        own, step, warps, stages = config["queries"]
        query_gradients[(B * H * triton.cdiv(T, own),)](
            q, k, v, out, dout, dq, lse, mean, B * H, *sizes, own, step, num_warps=warps, num_stages=stages
        )
        own, step, warps, stages = config["keys"]
        key_gradients[(B * G * triton.cdiv(S, own),)](
            q, k, v, dout, dk, dv, lse, mean, B * G, *sizes, own, step, num_warps=warps, num_stages=stages
        )
        return dq, dk, dv, None, None


def solve(q, k, v, causal, config=None):
    is_training = torch.is_grad_enabled() and (q.requires_grad or k.requires_grad or v.requires_grad)
    return (Attention.apply if is_training else forward)(q, k, v, causal, config)
