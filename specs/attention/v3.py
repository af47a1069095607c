"""Attention fed by the tensor memory accelerator.

TMA computes the addresses and fills what lies past a head's end with zeros, so the loop is left with the products and
the softmax. It follows strides too: heads that are views of a [B, S, H, D] projection are read in place. An input whose
rows are not dense, or do not begin on 16 bytes, is copied first.
Traffic: as v2.
"""

import math

import torch
import triton
import triton.language as tl
from triton.tools.tensor_descriptor import TensorDescriptor

REQUIRES = "sm_90"

BAND = tl.constexpr(8)  # 16 MiB of keys and values at S = 4096 and D = 128
LOG2_E = tl.constexpr(math.log2(math.e))

# A program's warps take their softmax together. Where two programs fit an SM, the other's products fill that gap.
# block_m must be a multiple of block_n. `backward` is a program's own rows, those of a step, the warps and the stages.
CONFIGS = [
    {"block_m": 128, "block_n": 128, "warps": 8, "stages": 3, "backward": [128, 64, 8, 2]},
    {"block_m": 128, "block_n": 128, "warps": 8, "stages": 2, "backward": [128, 64, 8, 3]},
    {"block_m": 128, "block_n": 64, "warps": 8, "stages": 3, "backward": [128, 32, 8, 3]},
    {"block_m": 128, "block_n": 64, "warps": 4, "stages": 2, "backward": [64, 32, 4, 3]},
    {"block_m": 64, "block_n": 64, "warps": 4, "stages": 2, "backward": [64, 64, 4, 3]},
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
def load_rows(desc, b, h, start):
    return desc.load([b, h, start, 0]).reshape(desc.block_shape[2], desc.block_shape[3])


@triton.jit
def absorb(scores, v, peak, mass, total):
    """Adds one tile of keys to each row's highest score, sum of weights and weighted values."""
    SCALE: tl.constexpr = LOG2_E * v.shape[1] ** -0.5
    higher = tl.maximum(peak, tl.max(scores, 1))
    weights = tl.exp2((scores - higher[:, None]) * SCALE)
    fade = tl.exp2((peak - higher) * SCALE)
    mass = mass * fade + tl.sum(weights, 1)
    return higher, mass, tl.dot(weights.to(v.dtype), v, total * fade[:, None], input_precision="ieee")


@triton.jit(do_not_specialize=["heads", "H", "S"])
def attend(q_desc, k_desc, v_desc, out_desc, lse_ptr, heads, H, S, group, CAUSAL: tl.constexpr):
    BLOCK_M: tl.constexpr = q_desc.block_shape[2]
    BLOCK_N: tl.constexpr = k_desc.block_shape[2]
    D: tl.constexpr = q_desc.block_shape[3]
    head, top = place_of(tl.program_id(0), heads, S, BLOCK_M)
    b, h = head // H, head % H
    q = load_rows(q_desc, b, h, top)

    peak = tl.full((BLOCK_M,), float("-inf"), tl.float32)
    mass = tl.zeros((BLOCK_M,), tl.float32)
    total = tl.zeros((BLOCK_M, D), tl.float32)
    edge = top if CAUSAL else S // BLOCK_N * BLOCK_N
    for start in range(0, edge, BLOCK_N):
        scores = tl.dot(q, load_rows(k_desc, b, h // group, start).T, input_precision="ieee")
        peak, mass, total = absorb(scores, load_rows(v_desc, b, h // group, start), peak, mass, total)
    for start in range(edge, tl.minimum(top + BLOCK_M, S) if CAUSAL else S, BLOCK_N):
        offs_n = start + tl.arange(0, BLOCK_N)[None, :]
        seen = offs_n <= top + tl.arange(0, BLOCK_M)[:, None] if CAUSAL else offs_n < S
        scores = tl.dot(q, load_rows(k_desc, b, h // group, start).T, input_precision="ieee")
        scores = tl.where(seen, scores, float("-inf"))
        peak, mass, total = absorb(scores, load_rows(v_desc, b, h // group, start), peak, mass, total)
    out = (total * (1 / mass)[:, None]).to(out_desc.dtype)
    out_desc.store([b, h, top, 0], out.reshape(1, 1, BLOCK_M, D))
    if lse_ptr is not None:
        offs_m = top + tl.arange(0, BLOCK_M)
        tl.store(lse_ptr + head.to(tl.int64) * S + offs_m, peak * (LOG2_E * D**-0.5) + tl.log2(mass), offs_m < S)


def suited(x):
    *outer, inner = x.stride()
    if inner != 1 or x.data_ptr() % 16 or any(not stride or stride * x.itemsize % 16 for stride in outer):
        return x.new_empty(x.shape).copy_(x)
    return x


def tiles_of(x, rows):
    x = suited(x)
    return TensorDescriptor(x, list(x.shape), list(x.stride()), [1, 1, rows, x.shape[3]])


def default_config(q):
    """Small tiles if the large ones would leave SMs idle."""
    B, H, S, _ = q.shape
    sms = torch.cuda.get_device_properties(q.device).multi_processor_count
    return CONFIGS[0] if B * H * triton.cdiv(S, CONFIGS[0]["block_m"]) >= sms else CONFIGS[-1]


def forward(q, k, v, causal, config=None, lse=None):
    """If it is given `lse`, it fills in the base-2 logarithm of each row's sum of exponentials."""
    B, H, S, _ = q.shape
    config = FLOAT32 if q.dtype == torch.float32 else config or default_config(q)
    block_m, block_n, out = config["block_m"], config["block_n"], q.new_empty(q.shape)
    descs = tiles_of(q, block_m), tiles_of(k, block_n), tiles_of(v, block_n), tiles_of(out, block_m)
    attend[(B * H * triton.cdiv(S, block_m),)](
        *descs, lse, B * H, H, S, H // k.shape[1], causal, num_warps=config["warps"], num_stages=config["stages"]
    )
    return out


# The backward pass is fed in the same way.
# Traffic: as in v2.


@triton.jit
def add_keys(dq, q, dout, lse, mean, k, v, seen):
    SCALE: tl.constexpr = LOG2_E * q.shape[1] ** -0.5
    weights = tl.exp2(tl.dot(q, k.T, input_precision="ieee") * SCALE - lse[:, None])
    if seen is not None:
        weights = tl.where(seen, weights, 0.0)
    slopes = weights * (tl.dot(dout, v.T, input_precision="ieee") - mean[:, None])
    return tl.dot(slopes.to(k.dtype), k, dq, input_precision="ieee")


@triton.jit(do_not_specialize=["heads", "H", "S"])
def query_gradients(
    q_desc, k_desc, v_desc, out_desc, dout_desc, dq_desc, lse_ptr, mean_ptr, heads, H, S, group,
    CAUSAL: tl.constexpr, D: tl.constexpr, OWN: tl.constexpr, STEP: tl.constexpr,
):  # fmt: skip
    """Also stores each row's mean slope, which is the product of its result and that result's gradient."""
    head, top = place_of(tl.program_id(0), heads, S, OWN)
    b, h = head // H, head % H
    offs_m = top + tl.arange(0, OWN)
    q, dout = load_rows(q_desc, b, h, top), load_rows(dout_desc, b, h, top)
    mean = tl.sum(dout.to(tl.float32) * load_rows(out_desc, b, h, top), 1)
    tl.store(mean_ptr + head.to(tl.int64) * S + offs_m, mean, offs_m < S)
    lse = tl.load(lse_ptr + head.to(tl.int64) * S + offs_m, offs_m < S, other=0.0)

    dq = tl.zeros((OWN, D), tl.float32)
    edge = top if CAUSAL else S // STEP * STEP
    for start in range(0, edge, STEP):
        k, v = load_rows(k_desc, b, h // group, start), load_rows(v_desc, b, h // group, start)
        dq = add_keys(dq, q, dout, lse, mean, k, v, None)
    for start in tl.range(edge, tl.minimum(top + OWN, S) if CAUSAL else S, STEP, num_stages=1):
        offs_n = start + tl.arange(0, STEP)[None, :]
        k, v = load_rows(k_desc, b, h // group, start), load_rows(v_desc, b, h // group, start)
        dq = add_keys(dq, q, dout, lse, mean, k, v, offs_n <= offs_m[:, None] if CAUSAL else offs_n < S)
    dq_desc.store([b, h, top, 0], (dq * D**-0.5).to(dq_desc.dtype).reshape(1, 1, OWN, D))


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


@triton.jit(do_not_specialize=["heads", "G", "S"])
def key_gradients(
    q_desc, k_desc, v_desc, dout_desc, dk_desc, dv_desc, lse_ptr, mean_ptr, heads, G, S, group,
    CAUSAL: tl.constexpr, D: tl.constexpr, OWN: tl.constexpr, STEP: tl.constexpr,
):  # fmt: skip
    shared, mirrored = place_of(tl.program_id(0), heads, S, OWN)
    top = (S - 1) // OWN * OWN - mirrored  # the first keys are seen by the most queries
    b, g = shared // G, shared % G
    offs_n = top + tl.arange(0, OWN)[:, None]
    k, v = load_rows(k_desc, b, g, top), load_rows(v_desc, b, g, top)

    dk, dv = tl.zeros((OWN, D), tl.float32), tl.zeros((OWN, D), tl.float32)
    for member in range(group):
        h, row = g * group + member, (shared * group + member).to(tl.int64) * S
        if CAUSAL:
            for start in tl.range(top, tl.minimum(top + OWN, S), STEP, num_stages=1):
                offs_m = start + tl.arange(0, STEP)
                q, dout = load_rows(q_desc, b, h, start), load_rows(dout_desc, b, h, start)
                dk, dv = add_queries(dk, dv, k, v, q, dout, lse_ptr + row, mean_ptr + row, offs_m, S, offs_n <= offs_m)
        for start in range(top + OWN if CAUSAL else 0, S, STEP):
            offs_m = start + tl.arange(0, STEP)
            q, dout = load_rows(q_desc, b, h, start), load_rows(dout_desc, b, h, start)
            dk, dv = add_queries(dk, dv, k, v, q, dout, lse_ptr + row, mean_ptr + row, offs_m, S, None)
    dk_desc.store([b, g, top, 0], (dk * D**-0.5).to(dk_desc.dtype).reshape(1, 1, OWN, D))
    dv_desc.store([b, g, top, 0], dv.to(dv_desc.dtype).reshape(1, 1, OWN, D))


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
        q, k, v, out, lse = ctx.saved_tensors
        q, k, v, dout = map(suited, (q, k, v, dout))
        (B, H, S, D), G = q.shape, k.shape[1]
        dq, dk, dv, mean = (x.new_empty(x.shape) for x in (q, k, v, lse))
        config = FLOAT32 if q.dtype == torch.float32 else ctx.config or default_config(q)
        own, step, warps, stages = config["backward"]
        tiles, options = triton.cdiv(S, own), {"num_warps": warps, "num_stages": stages}
        rest = S, H // G, ctx.causal, D, own, step
        descs = map(tiles_of, (q, k, v, out, dout, dq), (own, step, step, own, own, own))
        query_gradients[(B * H * tiles,)](*descs, lse, mean, B * H, H, *rest, **options)
        descs = map(tiles_of, (q, k, v, dout, dk, dv), (step, own, own, step, own, own))
        key_gradients[(B * G * tiles,)](*descs, lse, mean, B * G, G, *rest, **options)
        return dq, dk, dv, None, None


def solve(q, k, v, causal, config=None):
    is_training = torch.is_grad_enabled() and (q.requires_grad or k.requires_grad or v.requires_grad)
    return (Attention.apply if is_training else forward)(q, k, v, causal, config)
