"""Attention with one tile of queries to a program, and a softmax that runs over tiles of keys.

Each row keeps its highest score so far, the sum of its weights and its weighted values. When a tile raises the highest
score, both sums fade by the same factor. So the T x S scores never reach memory.
Traffic: one read of q and one write of the result; k and v are read once for each tile of queries.
"""

import torch
import triton
import triton.language as tl

LOG2_E = tl.constexpr(1.4426950408889634)


@triton.jit
def load_rows(ptr, head, offs, S, D, BLOCK_D: tl.constexpr):
    offs_d = tl.arange(0, BLOCK_D)
    return tl.load(ptr + head * S * D + (offs[:, None] * D + offs_d), (offs[:, None] < S) & (offs_d < D), other=0.0)


@triton.jit
def store_rows(ptr, head, offs, S, D, rows):
    offs_d = tl.arange(0, rows.shape[1])
    tl.store(ptr + head * S * D + (offs[:, None] * D + offs_d), rows, (offs[:, None] < S) & (offs_d < D))


@triton.jit
def seen_by(offs_m, offs_n, S, CAUSAL: tl.constexpr):
    return offs_n[None, :] <= tl.minimum(offs_m, S - 1)[:, None] if CAUSAL else offs_n[None, :] < S


@triton.jit(do_not_specialize=["T", "S", "group"])
def attend(
    q_ptr, k_ptr, v_ptr, out_ptr, lse_ptr, T, S, D, group, scale,
    CAUSAL: tl.constexpr, BLOCK: tl.constexpr, BLOCK_D: tl.constexpr,
):  # fmt: skip
    tiles = tl.cdiv(T, BLOCK)
    head = (tl.program_id(0) // tiles).to(tl.int64)
    top = tl.program_id(0) % tiles * BLOCK
    offs_m = top + tl.arange(0, BLOCK)
    q = load_rows(q_ptr, head, offs_m, T, D, BLOCK_D)

    peak = tl.full((BLOCK,), float("-inf"), tl.float32)
    mass = tl.zeros((BLOCK,), tl.float32)
    total = tl.zeros((BLOCK, BLOCK_D), tl.float32)
    for start in range(0, tl.minimum(top + 1, S) if CAUSAL else S, BLOCK):
        offs_n = start + tl.arange(0, BLOCK)
        k = load_rows(k_ptr, head // group, offs_n, S, D, BLOCK_D)
        v = load_rows(v_ptr, head // group, offs_n, S, D, BLOCK_D)
        scores = tl.where(seen_by(offs_m, offs_n, S, CAUSAL), tl.dot(q, k.T, input_precision="ieee"), float("-inf"))
        higher = tl.maximum(peak, tl.max(scores, 1))
        weights = tl.exp((scores - higher[:, None]) * scale)
        fade = tl.exp((peak - higher) * scale)
        peak, mass = higher, mass * fade + tl.sum(weights, 1)
        total = tl.dot(weights.to(v.dtype), v, total * fade[:, None], input_precision="ieee")
    store_rows(out_ptr, head, offs_m, T, D, total / mass[:, None])
    if lse_ptr is not None:
        tl.store(lse_ptr + head * T + offs_m, peak * (LOG2_E * scale) + tl.log2(mass), offs_m < T)


def tiling(q, k, causal):
    """The rows of a tile, the kernels' last arguments, and their options."""
    (_, H, T, D), (_, G, S, _) = q.shape, k.shape
    block, warps = (32, 8) if q.dtype == torch.float32 or D > 128 else (64, 4)
    if D * q.itemsize > 512 and torch.cuda.get_device_properties(q.device).shared_memory_per_block_optin < 2**17:
        block = 16  # an RTX card has 99 KB
    sizes = T, S, D, H // G, D**-0.5, causal, block, triton.next_power_of_2(D)
    return block, sizes, {"num_warps": warps, "num_stages": 1 if D * q.itemsize > 512 else 2}


def forward(q, k, v, causal, lse=None):
    """If it is given `lse`, it fills in the base-2 logarithm of each row's sum of exponentials."""
    B, H, T, _ = q.shape
    block, sizes, options = tiling(q, k, causal)
    inputs, out = [x.contiguous() for x in (q, k, v)], q.new_empty(q.shape)
    attend[(B * H * triton.cdiv(T, block),)](*inputs, out, lse, *sizes, **options)
    return out


# The backward pass makes each tile's weights again from the rows' logarithms. One kernel takes a tile of queries
# through the keys, and another a tile of keys through its group's queries, so no two programs add to one gradient.
# Traffic: each reads the other side once for each of its tiles.


@triton.jit(do_not_specialize=["T", "S", "group"])
def query_gradients(
    q_ptr, k_ptr, v_ptr, out_ptr, dout_ptr, lse_ptr, mean_ptr, dq_ptr, T, S, D, group, scale,
    CAUSAL: tl.constexpr, BLOCK: tl.constexpr, BLOCK_D: tl.constexpr,
):  # fmt: skip
    """Also stores each row's mean slope, which is the product of its result and that result's gradient."""
    tiles = tl.cdiv(T, BLOCK)
    head = (tl.program_id(0) // tiles).to(tl.int64)
    top = tl.program_id(0) % tiles * BLOCK
    offs_m = top + tl.arange(0, BLOCK)
    q, dout = load_rows(q_ptr, head, offs_m, T, D, BLOCK_D), load_rows(dout_ptr, head, offs_m, T, D, BLOCK_D)
    mean = tl.sum(dout.to(tl.float32) * load_rows(out_ptr, head, offs_m, T, D, BLOCK_D), 1)
    tl.store(mean_ptr + head * T + offs_m, mean, offs_m < T)
    lse = tl.load(lse_ptr + head * T + offs_m, offs_m < T, other=0.0)

    dq = tl.zeros((BLOCK, BLOCK_D), tl.float32)
    for start in range(0, tl.minimum(top + 1, S) if CAUSAL else S, BLOCK):
        offs_n = start + tl.arange(0, BLOCK)
        k = load_rows(k_ptr, head // group, offs_n, S, D, BLOCK_D)
        v = load_rows(v_ptr, head // group, offs_n, S, D, BLOCK_D)
        weights = tl.exp2(tl.dot(q, k.T, input_precision="ieee") * (LOG2_E * scale) - lse[:, None])
        weights = tl.where(seen_by(offs_m, offs_n, S, CAUSAL), weights, 0.0)
        slopes = weights * (tl.dot(dout, v.T, input_precision="ieee") - mean[:, None])
        dq = tl.dot(slopes.to(k.dtype), k, dq, input_precision="ieee")
    store_rows(dq_ptr, head, offs_m, T, D, dq * scale)


@triton.jit(do_not_specialize=["T", "S", "group"])
def key_gradients(
    q_ptr, k_ptr, v_ptr, dout_ptr, lse_ptr, mean_ptr, dk_ptr, dv_ptr, T, S, D, group, scale,
    CAUSAL: tl.constexpr, BLOCK: tl.constexpr, BLOCK_D: tl.constexpr,
):  # fmt: skip
    tiles = tl.cdiv(S, BLOCK)
    shared = (tl.program_id(0) // tiles).to(tl.int64)
    top = tl.program_id(0) % tiles * BLOCK
    offs_n = top + tl.arange(0, BLOCK)
    k, v = load_rows(k_ptr, shared, offs_n, S, D, BLOCK_D), load_rows(v_ptr, shared, offs_n, S, D, BLOCK_D)

    dk, dv = tl.zeros((BLOCK, BLOCK_D), tl.float32), tl.zeros((BLOCK, BLOCK_D), tl.float32)
    for member in range(group):
        head = shared * group + member
        for start in range(top if CAUSAL else 0, T, BLOCK):
            offs_m = start + tl.arange(0, BLOCK)
            q, dout = load_rows(q_ptr, head, offs_m, T, D, BLOCK_D), load_rows(dout_ptr, head, offs_m, T, D, BLOCK_D)
            lse = tl.load(lse_ptr + head * T + offs_m, offs_m < T, other=0.0)
            mean = tl.load(mean_ptr + head * T + offs_m, offs_m < T, other=0.0)
            weights = tl.exp2(tl.dot(k, q.T, input_precision="ieee") * (LOG2_E * scale) - lse[None, :])
            if CAUSAL:
                weights = tl.where(offs_n[:, None] <= offs_m[None, :], weights, 0.0)
            slopes = weights * (tl.dot(v, dout.T, input_precision="ieee") - mean[None, :])
            dv = tl.dot(weights.to(q.dtype), dout, dv, input_precision="ieee")
            dk = tl.dot(slopes.to(q.dtype), q, dk, input_precision="ieee")
    store_rows(dk_ptr, shared, offs_n, S, D, dk * scale)
    store_rows(dv_ptr, shared, offs_n, S, D, dv)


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
        (B, H, T, _), (_, G, S, _) = q.shape, k.shape
        dq, dk, dv, mean = map(torch.empty_like, (q, k, v, lse))
        block, sizes, options = tiling(q, k, ctx.causal)
        query_gradients[(B * H * triton.cdiv(T, block),)](q, k, v, out, dout, lse, mean, dq, *sizes, **options)
        key_gradients[(B * G * triton.cdiv(S, block),)](q, k, v, dout, lse, mean, dk, dv, *sizes, **options)
        return dq, dk, dv, None


def solve(q, k, v, causal):
    is_training = torch.is_grad_enabled() and (q.requires_grad or k.requires_grad or v.requires_grad)
    return (Attention.apply if is_training else forward)(q, k, v, causal)
