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

# block_m must be a multiple of block_n. `backward` is a program's own rows, those of a step, the warps and the stages.
CONFIGS = [
    {"block_m": 128, "block_n": 128, "warps": 8, "stages": 3, "backward": [128, 64, 8, 2]},
    {"block_m": 128, "block_n": 64, "warps": 8, "stages": 3, "backward": [128, 32, 8, 3]},
    {"block_m": 64, "block_n": 64, "warps": 4, "stages": 3, "backward": [64, 64, 4, 2]},
]
# Exact products miss the tensor cores.
FLOAT32 = {"block_m": 32, "block_n": 32, "warps": 8, "stages": 2, "backward": [32, 32, 8, 1]}


@triton.jit
def place_of(tile, heads, S, BLOCK_M: tl.constexpr):
    """Its head and first query. Tiles are numbered from the last queries of BAND heads up, and band after band."""
    tiles = tl.cdiv(S, BLOCK_M)
    first = tile // (BAND * tiles) * BAND
    width = tl.minimum(heads - first, BAND)
    within = tile % (BAND * tiles)
    return first + within % width, (tiles - 1 - within // width) * BLOCK_M


@triton.jit
def absorb(scores, v, peak, mass, total):
    """Adds one tile of keys to each row's highest score, sum of weights and weighted values."""
    SCALE: tl.constexpr = LOG2_E * v.shape[1] ** -0.5
    higher = tl.maximum(peak, tl.max(scores, 1))
    weights = tl.exp2((scores - higher[:, None]) * SCALE)
    fade = tl.exp2((peak - higher) * SCALE)
    mass = mass * fade + tl.sum(weights, 1)
    return higher, mass, tl.dot(weights.to(v.dtype), v, total * fade[:, None], input_precision="ieee")


@triton.jit(do_not_specialize=["heads", "S"])
def attend(
    q_ptr,
    k_ptr,
    v_ptr,
    out_ptr,
    lse_ptr,
    heads,
    S,
    group,
    CAUSAL: tl.constexpr,
    D: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
):
    head, top = place_of(tl.program_id(0), heads, S, BLOCK_M)
    origin = head.to(tl.int64) * S * D
    shared = (head // group).to(tl.int64) * S * D
    k_ptr, v_ptr = k_ptr + shared, v_ptr + shared
    offs_m = top + tl.arange(0, BLOCK_M)[:, None]
    offs_d = tl.arange(0, D)[None, :]
    q = tl.load(q_ptr + origin + (offs_m * D + offs_d), offs_m < S, other=0.0)

    peak = tl.full((BLOCK_M,), float("-inf"), tl.float32)
    mass = tl.zeros((BLOCK_M,), tl.float32)
    total = tl.zeros((BLOCK_M, D), tl.float32)
    edge = top if CAUSAL else S // BLOCK_N * BLOCK_N
    for start in range(0, edge, BLOCK_N):
        offs = (start + tl.arange(0, BLOCK_N)[:, None]) * D + offs_d
        scores = tl.dot(q, tl.load(k_ptr + offs).T, input_precision="ieee")
        peak, mass, total = absorb(scores, tl.load(v_ptr + offs), peak, mass, total)
    for start in tl.range(edge, tl.minimum(top + BLOCK_M, S) if CAUSAL else S, BLOCK_N, num_stages=1):
        offs_n = start + tl.arange(0, BLOCK_N)
        k = tl.load(k_ptr + (offs_n[:, None] * D + offs_d), offs_n[:, None] < S, other=0.0)
        v = tl.load(v_ptr + (offs_n[:, None] * D + offs_d), offs_n[:, None] < S, other=0.0)
        seen = offs_n[None, :] <= offs_m if CAUSAL else offs_n[None, :] < S
        scores = tl.where(seen, tl.dot(q, k.T, input_precision="ieee"), float("-inf"))
        peak, mass, total = absorb(scores, v, peak, mass, total)
    tl.store(out_ptr + origin + (offs_m * D + offs_d), total * (1 / mass)[:, None], offs_m < S)
    if lse_ptr is not None:
        lse = peak * (LOG2_E * D**-0.5) + tl.log2(mass)
        tl.store(lse_ptr + head.to(tl.int64) * S + offs_m, lse[:, None], offs_m < S)


def default_config(q):
    """Small tiles if the large ones would leave SMs idle."""
    B, H, S, _ = q.shape
    sms = torch.cuda.get_device_properties(q.device).multi_processor_count
    return CONFIGS[0] if B * H * triton.cdiv(S, CONFIGS[0]["block_m"]) >= sms else CONFIGS[-1]


def forward(q, k, v, causal, config=None, lse=None):
    """If it is given `lse`, it fills in the base-2 logarithm of each row's sum of exponentials."""
    B, H, S, D = q.shape
    config = FLOAT32 if q.dtype == torch.float32 else config or default_config(q)
    block_m, block_n = config["block_m"], config["block_n"]
    inputs, out = [x.contiguous() for x in (q, k, v)], q.new_empty(q.shape)
    attend[(B * H * triton.cdiv(S, block_m),)](
        *inputs, out, lse, B * H, S, H // k.shape[1], causal, D, block_m, block_n,
        num_warps=config["warps"], num_stages=config["stages"],
    )  # fmt: skip
    return out


# The backward pass also masks only on the edge, and starts the longest tiles first.
# Traffic: as in v1, with half as many tiles.


@triton.jit
def load_rows(ptr, head, start, S, ROWS: tl.constexpr, D: tl.constexpr):
    offs = start + tl.arange(0, ROWS)[:, None]
    return tl.load(ptr + head.to(tl.int64) * S * D + (offs * D + tl.arange(0, D)), offs < S, other=0.0)


@triton.jit
def store_rows(ptr, head, start, S, rows):
    D: tl.constexpr = rows.shape[1]
    offs = start + tl.arange(0, rows.shape[0])[:, None]
    tl.store(ptr + head.to(tl.int64) * S * D + (offs * D + tl.arange(0, D)), rows, offs < S)


@triton.jit
def add_keys(dq, q, dout, lse, mean, k, v, seen):
    SCALE: tl.constexpr = LOG2_E * q.shape[1] ** -0.5
    weights = tl.exp2(tl.dot(q, k.T, input_precision="ieee") * SCALE - lse[:, None])
    if seen is not None:
        weights = tl.where(seen, weights, 0.0)
    slopes = weights * (tl.dot(dout, v.T, input_precision="ieee") - mean[:, None])
    return tl.dot(slopes.to(k.dtype), k, dq, input_precision="ieee")


@triton.jit(do_not_specialize=["heads", "S"])
def query_gradients(
    q_ptr, k_ptr, v_ptr, out_ptr, dout_ptr, dq_ptr, lse_ptr, mean_ptr, heads, S, group,
    CAUSAL: tl.constexpr, D: tl.constexpr, OWN: tl.constexpr, STEP: tl.constexpr,
):  # fmt: skip
    """Also stores each row's mean slope, which is the product of its result and that result's gradient."""
    head, top = place_of(tl.program_id(0), heads, S, OWN)
    offs_m = top + tl.arange(0, OWN)
    q, dout = load_rows(q_ptr, head, top, S, OWN, D), load_rows(dout_ptr, head, top, S, OWN, D)
    mean = tl.sum(dout.to(tl.float32) * load_rows(out_ptr, head, top, S, OWN, D), 1)
    tl.store(mean_ptr + head.to(tl.int64) * S + offs_m, mean, offs_m < S)
    lse = tl.load(lse_ptr + head.to(tl.int64) * S + offs_m, offs_m < S, other=0.0)

    dq = tl.zeros((OWN, D), tl.float32)
    edge = top if CAUSAL else S // STEP * STEP
    for start in range(0, edge, STEP):
        k, v = load_rows(k_ptr, head // group, start, S, STEP, D), load_rows(v_ptr, head // group, start, S, STEP, D)
        dq = add_keys(dq, q, dout, lse, mean, k, v, None)
    for start in tl.range(edge, tl.minimum(top + OWN, S) if CAUSAL else S, STEP, num_stages=1):
        offs_n = start + tl.arange(0, STEP)[None, :]
        k, v = load_rows(k_ptr, head // group, start, S, STEP, D), load_rows(v_ptr, head // group, start, S, STEP, D)
        dq = add_keys(dq, q, dout, lse, mean, k, v, offs_n <= offs_m[:, None] if CAUSAL else offs_n < S)
    store_rows(dq_ptr, head, top, S, (dq * D**-0.5))


@triton.jit
def add_queries(dk, dv, k, v, q, dout, lse_ptr, mean_ptr, offs_m, S, seen):
    """Queries past the end are zeros, and so are their gradients, so they add nothing."""
    SCALE: tl.constexpr = LOG2_E * q.shape[1] ** -0.5
    lse, mean = tl.load(lse_ptr + offs_m, offs_m < S, other=0.0), tl.load(mean_ptr + offs_m, offs_m < S, other=0.0)
    weights = tl.exp2(tl.dot(k, q.T, input_precision="ieee") * SCALE - lse[None, :])
    if seen is not None:
        weights = tl.where(seen, weights, 0.0)
    dv = tl.dot(weights.to(q.dtype), dout, dv, input_precision="ieee")
    slopes = weights * (tl.dot(v, dout.T, input_precision="ieee") - mean[None, :])
    return tl.dot(slopes.to(q.dtype), q, dk, input_precision="ieee"), dv


@triton.jit(do_not_specialize=["heads", "S"])
def key_gradients(
    q_ptr, k_ptr, v_ptr, dout_ptr, dk_ptr, dv_ptr, lse_ptr, mean_ptr, heads, S, group,
    CAUSAL: tl.constexpr, D: tl.constexpr, OWN: tl.constexpr, STEP: tl.constexpr,
):  # fmt: skip
    shared, mirrored = place_of(tl.program_id(0), heads, S, OWN)
    top = (S - 1) // OWN * OWN - mirrored  # the first keys are seen by the most queries
    offs_n = top + tl.arange(0, OWN)[:, None]
    k, v = load_rows(k_ptr, shared, top, S, OWN, D), load_rows(v_ptr, shared, top, S, OWN, D)

    dk, dv = tl.zeros((OWN, D), tl.float32), tl.zeros((OWN, D), tl.float32)
    for member in range(group):
        head, row = shared * group + member, (shared * group + member).to(tl.int64) * S
        if CAUSAL:
            for start in tl.range(top, tl.minimum(top + OWN, S), STEP, num_stages=1):
                offs_m = start + tl.arange(0, STEP)
                q, dout = load_rows(q_ptr, head, start, S, STEP, D), load_rows(dout_ptr, head, start, S, STEP, D)
                dk, dv = add_queries(dk, dv, k, v, q, dout, lse_ptr + row, mean_ptr + row, offs_m, S, offs_n <= offs_m)
        for start in range(top + OWN if CAUSAL else 0, S, STEP):
            offs_m = start + tl.arange(0, STEP)
            q, dout = load_rows(q_ptr, head, start, S, STEP, D), load_rows(dout_ptr, head, start, S, STEP, D)
            dk, dv = add_queries(dk, dv, k, v, q, dout, lse_ptr + row, mean_ptr + row, offs_m, S, None)
    store_rows(dk_ptr, shared, top, S, (dk * D**-0.5))
    store_rows(dv_ptr, shared, top, S, dv)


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
        (B, H, S, D), G = q.shape, k.shape[1]
        dq, dk, dv, mean = (x.new_empty(x.shape) for x in (q, k, v, lse))
        config = FLOAT32 if q.dtype == torch.float32 else ctx.config or default_config(q)
        own, step, warps, stages = config["backward"]
        tiles, options = triton.cdiv(S, own), {"num_warps": warps, "num_stages": stages}
        rest = S, H // G, ctx.causal, D, own, step
        query_gradients[(B * H * tiles,)](q, k, v, out, dout, dq, lse, mean, B * H, *rest, **options)
        key_gradients[(B * G * tiles,)](q, k, v, dout, dk, dv, lse, mean, B * G, *rest, **options)
        return dq, dk, dv, None, None


def solve(q, k, v, causal, config=None):
    is_training = torch.is_grad_enabled() and (q.requires_grad or k.requires_grad or v.requires_grad)
    return (Attention.apply if is_training else forward)(q, k, v, causal, config)
