"""Attention with one tile of queries to a program, and a softmax that runs over tiles of keys.

Each row keeps its highest score so far, the sum of its weights and its weighted values. When a tile raises the highest
score, both sums fade by the same factor. So the S x S scores never reach memory.
Traffic: one read of q and one write of the result; k and v are read once for each tile of queries.
"""

import torch
import triton
import triton.language as tl

LOG2_E = tl.constexpr(1.4426950408889634)


@triton.jit(do_not_specialize=["S"])
def attend(q_ptr, k_ptr, v_ptr, out_ptr, lse_ptr, S, group, CAUSAL: tl.constexpr, D: tl.constexpr, BLOCK: tl.constexpr):
    tiles = tl.cdiv(S, BLOCK)
    head = (tl.program_id(0) // tiles).to(tl.int64)
    top = tl.program_id(0) % tiles * BLOCK
    offs_m = top + tl.arange(0, BLOCK)[:, None]
    offs_d = head * S * D + tl.arange(0, D)[None, :]
    offs_kv = head // group * S * D + tl.arange(0, D)[None, :]
    q = tl.load(q_ptr + offs_m * D + offs_d, offs_m < S, other=0.0)

    peak = tl.full((BLOCK,), float("-inf"), tl.float32)
    mass = tl.zeros((BLOCK,), tl.float32)
    total = tl.zeros((BLOCK, D), tl.float32)
    for start in range(0, top + 1 if CAUSAL else S, BLOCK):
        offs_n = start + tl.arange(0, BLOCK)
        k = tl.load(k_ptr + offs_n[:, None] * D + offs_kv, offs_n[:, None] < S, other=0.0)
        v = tl.load(v_ptr + offs_n[:, None] * D + offs_kv, offs_n[:, None] < S, other=0.0)
        seen = offs_n[None, :] <= offs_m if CAUSAL else offs_n[None, :] < S
        scores = tl.where(seen, tl.dot(q, k.T, input_precision="ieee"), float("-inf"))
        higher = tl.maximum(peak, tl.max(scores, 1))
        weights = tl.exp((scores - higher[:, None]) * D**-0.5)
        fade = tl.exp((peak - higher) * D**-0.5)
        peak, mass = higher, mass * fade + tl.sum(weights, 1)
        total = tl.dot(weights.to(v.dtype), v, total * fade[:, None], input_precision="ieee")
    tl.store(out_ptr + offs_m * D + offs_d, total / mass[:, None], offs_m < S)
    if lse_ptr is not None:
        tl.store(lse_ptr + head * S + offs_m, (peak * (LOG2_E * D**-0.5) + tl.log2(mass))[:, None], offs_m < S)


def forward(q, k, v, causal, lse=None):
    """If it is given `lse`, it fills in the base-2 logarithm of each row's sum of exponentials."""
    B, H, S, D = q.shape
    out = q.new_empty(q.shape)
    block, warps = (32, 8) if q.dtype == torch.float32 else (64, 4)
    grid = (B * H * triton.cdiv(S, block),)
    inputs = [x.contiguous() for x in (q, k, v)]
    attend[grid](*inputs, out, lse, S, H // k.shape[1], causal, D, block, num_warps=warps)
    return out


# The backward pass makes each tile's weights again from the rows' logarithms. One kernel takes a tile of queries
# through the keys, and another a tile of keys through its group's queries, so no two programs add to one gradient.
# Traffic: each reads the other side once for each of its tiles.


@triton.jit
def load_rows(ptr, head, offs, S, D: tl.constexpr):
    return tl.load(ptr + head * S * D + (offs[:, None] * D + tl.arange(0, D)), offs[:, None] < S, other=0.0)


@triton.jit
def store_rows(ptr, head, offs, S, rows):
    D: tl.constexpr = rows.shape[1]
    tl.store(ptr + head * S * D + (offs[:, None] * D + tl.arange(0, D)), rows, offs[:, None] < S)


@triton.jit(do_not_specialize=["S"])
def query_gradients(
    q_ptr, k_ptr, v_ptr, out_ptr, dout_ptr, lse_ptr, mean_ptr, dq_ptr, S, group,
    CAUSAL: tl.constexpr, D: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    """Also stores each row's mean slope, which is the product of its result and that result's gradient."""
    tiles = tl.cdiv(S, BLOCK)
    head = (tl.program_id(0) // tiles).to(tl.int64)
    top = tl.program_id(0) % tiles * BLOCK
    offs_m = top + tl.arange(0, BLOCK)
    q, dout = load_rows(q_ptr, head, offs_m, S, D), load_rows(dout_ptr, head, offs_m, S, D)
    mean = tl.sum(dout.to(tl.float32) * load_rows(out_ptr, head, offs_m, S, D), 1)
    tl.store(mean_ptr + head * S + offs_m, mean, offs_m < S)
    lse = tl.load(lse_ptr + head * S + offs_m, offs_m < S, other=0.0)

    dq = tl.zeros((BLOCK, D), tl.float32)
    for start in range(0, top + 1 if CAUSAL else S, BLOCK):
        offs_n = start + tl.arange(0, BLOCK)
        k, v = load_rows(k_ptr, head // group, offs_n, S, D), load_rows(v_ptr, head // group, offs_n, S, D)
        seen = offs_n[None, :] <= offs_m[:, None] if CAUSAL else offs_n[None, :] < S
        weights = tl.exp2(tl.dot(q, k.T, input_precision="ieee") * (LOG2_E * D**-0.5) - lse[:, None])
        slopes = tl.where(seen, weights, 0.0) * (tl.dot(dout, v.T, input_precision="ieee") - mean[:, None])
        dq = tl.dot(slopes.to(k.dtype), k, dq, input_precision="ieee")
    store_rows(dq_ptr, head, offs_m, S, dq * D**-0.5)


@triton.jit(do_not_specialize=["S"])
def key_gradients(
    q_ptr, k_ptr, v_ptr, dout_ptr, lse_ptr, mean_ptr, dk_ptr, dv_ptr, S, group,
    CAUSAL: tl.constexpr, D: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    tiles = tl.cdiv(S, BLOCK)
    shared = (tl.program_id(0) // tiles).to(tl.int64)
    top = tl.program_id(0) % tiles * BLOCK
    offs_n = top + tl.arange(0, BLOCK)
    k, v = load_rows(k_ptr, shared, offs_n, S, D), load_rows(v_ptr, shared, offs_n, S, D)

    dk, dv = tl.zeros((BLOCK, D), tl.float32), tl.zeros((BLOCK, D), tl.float32)
    for member in range(group):
        head = shared * group + member
        for start in range(top if CAUSAL else 0, S, BLOCK):
            offs_m = start + tl.arange(0, BLOCK)
            q, dout = load_rows(q_ptr, head, offs_m, S, D), load_rows(dout_ptr, head, offs_m, S, D)
            lse = tl.load(lse_ptr + head * S + offs_m, offs_m < S, other=0.0)
            mean = tl.load(mean_ptr + head * S + offs_m, offs_m < S, other=0.0)
            weights = tl.exp2(tl.dot(k, q.T, input_precision="ieee") * (LOG2_E * D**-0.5) - lse[None, :])
            if CAUSAL:
                weights = tl.where(offs_n[:, None] <= offs_m[None, :], weights, 0.0)
            slopes = weights * (tl.dot(v, dout.T, input_precision="ieee") - mean[None, :])
            dv = tl.dot(weights.to(q.dtype), dout, dv, input_precision="ieee")
            dk = tl.dot(slopes.to(q.dtype), q, dk, input_precision="ieee")
    store_rows(dk_ptr, shared, offs_n, S, dk * D**-0.5)
    store_rows(dv_ptr, shared, offs_n, S, dv)


class Attention(torch.autograd.Function):
    @staticmethod
    def forward(ctx, q, k, v, causal):
        lse = q.new_empty(q.shape[:3], dtype=torch.float32)
        out = forward(q, k, v, causal, lse)
        ctx.save_for_backward(q, k, v, out, lse)
        ctx.causal = causal
        return out

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx, dout):
        q, k, v, out, lse, dout = (x.contiguous() for x in (*ctx.saved_tensors, dout))
        (B, H, S, D), G = q.shape, k.shape[1]
        dq, dk, dv, mean = map(torch.empty_like, (q, k, v, lse))
        block, warps = (32, 8) if q.dtype == torch.float32 else (64, 4)
        tiles, sizes = triton.cdiv(S, block), (S, H // G, ctx.causal, D, block)
        query_gradients[(B * H * tiles,)](q, k, v, out, dout, lse, mean, dq, *sizes, num_warps=warps, num_stages=2)
        key_gradients[(B * G * tiles,)](q, k, v, dout, lse, mean, dk, dv, *sizes, num_warps=warps, num_stages=2)
        return dq, dk, dv, None


def solve(q, k, v, causal):
    is_training = torch.is_grad_enabled() and (q.requires_grad or k.requires_grad or v.requires_grad)
    return (Attention.apply if is_training else forward)(q, k, v, causal)
