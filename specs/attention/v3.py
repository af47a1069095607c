"""Attention fed by the tensor memory accelerator.

TMA computes the addresses and fills what lies past a head's last row or channel with zeros, so the loop is left with
the products and the softmax. It follows strides too: heads that are views of a [B, S, H, D] projection are read in
place. An input whose rows are not dense, or do not begin on 16 bytes, is copied first. Before Hopper, Triton turns
the descriptors into plain loads.
Traffic: as v2.
"""

import math

import torch
import triton
import triton.language as tl
from triton.tools.tensor_descriptor import TensorDescriptor

BAND = tl.constexpr(8)  # 16 MiB of keys and values at S = 4096 and D = 128
LOG2_E = tl.constexpr(math.log2(math.e))

# A program's warps take their softmax together. Where two programs fit an SM, the other's products fill that gap.
# block_m must be a multiple of block_n. `queries` and `keys` are for the two backward kernels: a program's own rows,
# those of a step, the warps and the stages.
CONFIGS = [
    {"block_m": 128, "block_n": 64, "warps": 4, "stages": 2, "queries": [128, 64, 8, 3], "keys": [64, 64, 4, 2]},
    {"block_m": 128, "block_n": 128, "warps": 8, "stages": 3, "queries": [128, 32, 4, 3], "keys": [64, 64, 4, 2]},
    {"block_m": 128, "block_n": 64, "warps": 8, "stages": 3, "queries": [128, 64, 8, 3], "keys": [128, 64, 8, 3]},
    {"block_m": 64, "block_n": 64, "warps": 4, "stages": 2, "queries": [64, 64, 4, 3], "keys": [64, 64, 4, 3]},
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
def load_rows(desc, b, h, start):
    return desc.load([b, h, start, 0]).reshape(desc.block_shape[2], desc.block_shape[3])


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


@triton.jit(do_not_specialize=["heads", "H", "T", "S", "group"])
def attend(q_desc, k_desc, v_desc, out_desc, lse_ptr, heads, H, T, S, group, scale, CAUSAL: tl.constexpr):
    BLOCK_M: tl.constexpr = q_desc.block_shape[2]
    BLOCK_N: tl.constexpr = k_desc.block_shape[2]
    D: tl.constexpr = q_desc.block_shape[3]
    head, top = place_of(tl.program_id(0), heads, T, BLOCK_M)
    b, h = head // H, head % H
    q, rate = load_rows(q_desc, b, h, top), LOG2_E * scale

    peak = tl.full((BLOCK_M,), float("-inf"), tl.float32)
    mass = tl.zeros((BLOCK_M,), tl.float32)
    total = tl.zeros((BLOCK_M, D), tl.float32)
    edge, end, last = edge_of(top, BLOCK_M, BLOCK_N, S, CAUSAL)
    for start in range(0, edge, BLOCK_N):
        scores = tl.dot(q, load_rows(k_desc, b, h // group, start).T, input_precision="ieee")
        peak, mass, total = absorb(scores, load_rows(v_desc, b, h // group, start), peak, mass, total, rate)
    for start in range(edge, end, BLOCK_N):
        scores = tl.dot(q, load_rows(k_desc, b, h // group, start).T, input_precision="ieee")
        scores = tl.where(start + tl.arange(0, BLOCK_N) <= last, scores, float("-inf"))
        peak, mass, total = absorb(scores, load_rows(v_desc, b, h // group, start), peak, mass, total, rate)
    out = (total * (1 / mass)[:, None]).to(out_desc.dtype)
    out_desc.store([b, h, top, 0], out.reshape(1, 1, BLOCK_M, D))
    if lse_ptr is not None:
        offs_m = top + tl.arange(0, BLOCK_M)
        tl.store(lse_ptr + head.to(tl.int64) * T + offs_m, peak * rate + tl.log2(mass), offs_m < T)


def suited(x):
    *outer, inner = x.stride()
    if inner != 1 or x.data_ptr() % 16 or any(not stride or stride * x.itemsize % 16 for stride in outer):
        return x.new_empty(x.shape).copy_(x)
    return x


def tiles_of(x, rows):
    x = suited(x)
    return TensorDescriptor(x, list(x.shape), list(x.stride()), [1, 1, rows, triton.next_power_of_2(x.shape[3])])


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
    block_m, block_n, out = config["block_m"], config["block_n"], q.new_empty(q.shape)
    descs = tiles_of(q, block_m), tiles_of(k, block_n), tiles_of(v, block_n), tiles_of(out, block_m)
    attend[(B * H * triton.cdiv(T, block_m),)](
        *descs, lse, B * H, H, T, S, H // G, D**-0.5, causal, num_warps=config["warps"], num_stages=config["stages"]
    )
    return out


# The backward pass is fed in the same way.
# Traffic: as in v2.


@triton.jit
def add_keys(dq, q, dout, lse, mean, k, v, rate, seen):
    weights = tl.exp2(tl.dot(q, k.T, input_precision="ieee") * rate - lse[:, None])
    if seen is not None:
        weights = tl.where(seen, weights, 0.0)
    slopes = weights * (tl.dot(dout, v.T, input_precision="ieee") - mean[:, None])
    return tl.dot(slopes.to(k.dtype), k, dq, input_precision="ieee")


@triton.jit(do_not_specialize=["heads", "H", "T", "S", "group"])
def query_gradients(
    q_desc, k_desc, v_desc, out_desc, dout_desc, dq_desc, lse_ptr, mean_ptr, heads, H, T, S, group, scale,
    CAUSAL: tl.constexpr, D: tl.constexpr, OWN: tl.constexpr, STEP: tl.constexpr,
):  # fmt: skip
    """Also stores each row's mean slope, which is the product of its result and that result's gradient."""
    head, top = place_of(tl.program_id(0), heads, T, OWN)
    b, h = head // H, head % H
    offs_m, rate = top + tl.arange(0, OWN), LOG2_E * scale
    q, dout = load_rows(q_desc, b, h, top), load_rows(dout_desc, b, h, top)
    mean = tl.sum(dout.to(tl.float32) * load_rows(out_desc, b, h, top), 1)
    tl.store(mean_ptr + head.to(tl.int64) * T + offs_m, mean, offs_m < T)
    lse = tl.load(lse_ptr + head.to(tl.int64) * T + offs_m, offs_m < T, other=0.0)

    dq = tl.zeros((OWN, D), tl.float32)
    edge, end, last = edge_of(top, OWN, STEP, S, CAUSAL)
    for start in range(0, edge, STEP):
        k, v = load_rows(k_desc, b, h // group, start), load_rows(v_desc, b, h // group, start)
        dq = add_keys(dq, q, dout, lse, mean, k, v, rate, None)
    for start in tl.range(edge, end, STEP, num_stages=1):
        k, v = load_rows(k_desc, b, h // group, start), load_rows(v_desc, b, h // group, start)
        dq = add_keys(dq, q, dout, lse, mean, k, v, rate, start + tl.arange(0, STEP) <= last)
    dq_desc.store([b, h, top, 0], (dq * scale).to(dq_desc.dtype).reshape(1, 1, OWN, D))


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


@triton.jit(do_not_specialize=["heads", "G", "T", "S", "group"])
def key_gradients(
    q_desc, k_desc, v_desc, dout_desc, dk_desc, dv_desc, lse_ptr, mean_ptr, heads, G, T, S, group, scale,
    CAUSAL: tl.constexpr, D: tl.constexpr, OWN: tl.constexpr, STEP: tl.constexpr,
):  # fmt: skip
    shared, mirrored = place_of(tl.program_id(0), heads, S, OWN)
    top = (S - 1) // OWN * OWN - mirrored  # the first keys are seen by the most queries
    b, g = shared // G, shared % G
    offs_n, rate = top + tl.arange(0, OWN)[:, None], LOG2_E * scale
    k, v = load_rows(k_desc, b, g, top), load_rows(v_desc, b, g, top)

    dk, dv = tl.zeros((OWN, D), tl.float32), tl.zeros((OWN, D), tl.float32)
    for member in range(group):
        h, row = g * group + member, (shared * group + member).to(tl.int64) * T
        lses, means = lse_ptr + row, mean_ptr + row
        if CAUSAL:
            for start in tl.range(top, tl.minimum(top + OWN, T), STEP, num_stages=1):
                offs_m = start + tl.arange(0, STEP)
                q, dout = load_rows(q_desc, b, h, start), load_rows(dout_desc, b, h, start)
                dk, dv = add_queries(dk, dv, k, v, q, dout, lses, means, offs_m, T, rate, offs_n <= offs_m)
        for start in range(top + OWN if CAUSAL else 0, T, STEP):
            offs_m = start + tl.arange(0, STEP)
            q, dout = load_rows(q_desc, b, h, start), load_rows(dout_desc, b, h, start)
            dk, dv = add_queries(dk, dv, k, v, q, dout, lses, means, offs_m, T, rate, None)
    dk_desc.store([b, g, top, 0], (dk * scale).to(dk_desc.dtype).reshape(1, 1, OWN, D))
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
        (B, H, T, D), (_, G, S, _), config = q.shape, k.shape, tiling(q, ctx.config)
        dq, dk, dv, mean = (x.new_empty(x.shape) for x in (q, k, v, lse))
        sizes = T, S, H // G, D**-0.5, ctx.causal, triton.next_power_of_2(D)
        own, step, warps, stages = config["queries"]
        descs = map(tiles_of, (q, k, v, out, dout, dq), (own, step, step, own, own, own))
        query_gradients[(B * H * triton.cdiv(T, own),)](
            *descs, lse, mean, B * H, H, *sizes, own, step, num_warps=warps, num_stages=stages
        )
        own, step, warps, stages = config["keys"]
        descs = map(tiles_of, (q, k, v, dout, dk, dv), (step, own, own, step, own, own))
        key_gradients[(B * G * triton.cdiv(S, own),)](
            *descs, lse, mean, B * G, G, *sizes, own, step, num_warps=warps, num_stages=stages
        )
        return dq, dk, dv, None, None


def solve(q, k, v, causal, config=None):
    is_training = torch.is_grad_enabled() and (q.requires_grad or k.requires_grad or v.requires_grad)
    return (Attention.apply if is_training else forward)(q, k, v, causal, config)
