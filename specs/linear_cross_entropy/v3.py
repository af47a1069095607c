"""The linear loss with one sweep for a row's maximum and sum.

A few large programs fill the GPU, so the L2 still holds the end of a row when the second sweep begins there.
Traffic: as v2, with one read of the logits less.
"""

import torch
import triton
import triton.language as tl

IGNORED = tl.constexpr(-100)
GAIN = tl.constexpr(2.0**15)  # on the logits' gradient, or float16 would lose what a scaled loss makes large again
LOGITS_AT_ONCE = 2**29
GROUP = tl.constexpr(8)  # neighbours that share a maximum: one load of 16 bytes in half precision
LOWEST = tl.constexpr(-3.4028234e38)  # finite, or a first group that is all -inf would give -inf - -inf


@triton.jit
def row_loss(logits_ptr, target_ptr, loss_ptr, N, SLOPES: tl.constexpr, BLOCK_N: tl.constexpr):
    """With SLOPES it replaces the row by the gradient of its loss."""
    row = tl.program_id(0).to(tl.int64)
    row_ptr, target = logits_ptr + row * N, tl.load(target_ptr + row)
    lanes = tl.arange(0, BLOCK_N // GROUP)[:, None] * GROUP + tl.arange(0, GROUP)[None, :]
    picked = tl.load(row_ptr + target, (target >= 0) & (target < N), other=float("nan")).to(tl.float32)
    peaks = tl.full([BLOCK_N // GROUP], LOWEST, tl.float32)
    totals = tl.zeros([BLOCK_N // GROUP], tl.float32)
    for start in range(0, N, BLOCK_N):
        logits = tl.load(row_ptr + start + lanes, start + lanes < N, other=float("-inf")).to(tl.float32)
        higher = tl.maximum(peaks, tl.max(logits, 1))
        totals = totals * tl.exp(peaks - higher) + tl.sum(tl.exp(logits - higher[:, None]), 1)
        peaks = higher
    peak = tl.max(peaks)
    total = tl.sum(totals * tl.exp(peaks - peak))
    tl.store(loss_ptr + row, tl.where(target == IGNORED, 0.0, tl.log(total) + (peak - picked)))
    if SLOPES:
        tl.debug_barrier()  # every thread has read the picked logit
        for done in range(0, N, BLOCK_N):
            offs_n = (N - 1) // BLOCK_N * BLOCK_N - done + lanes
            again = tl.load(row_ptr + offs_n, offs_n < N, eviction_policy="evict_first").to(tl.float32)
            slopes = tl.exp(again - peak) * (1 / total) - (offs_n == target)
            tl.store(
                row_ptr + offs_n,
                tl.where(target == IGNORED, 0.0, slopes * GAIN),
                offs_n < N,
                eviction_policy="evict_first",
            )


@triton.jit
def reduce_losses(loss_ptr, target_ptr, out_ptr, divisor_ptr, M, MEAN: tl.constexpr, BLOCK_M: tl.constexpr):
    total = tl.zeros([BLOCK_M], tl.float32)
    count = tl.zeros([BLOCK_M], tl.int32)
    for start in range(0, M, BLOCK_M):
        offs_m = start + tl.arange(0, BLOCK_M)
        total += tl.load(loss_ptr + offs_m, offs_m < M, other=0.0)
        count += tl.load(target_ptr + offs_m, offs_m < M, other=IGNORED) != IGNORED
    tl.store(out_ptr, tl.sum(total) / (tl.sum(count) if MEAN else 1))
    tl.store(divisor_ptr, (tl.sum(count) if MEAN else tl.minimum(tl.sum(count), 1)) * GAIN)


def in_chunks(x, weight, target, reduction, dx=None, dweight=None):
    """The loss, and what to divide its gradients by. It fills in those of them that it is given, in float32."""
    (M, _), N = x.shape, len(weight)
    chunks = triton.cdiv(M, max(LOGITS_AT_ONCE // N, 1))
    rows, block_n = triton.cdiv(M, chunks), min(max(triton.next_power_of_2(N), 512), 16384)
    target, room, losses = target.contiguous(), x.new_empty(rows, N), x.new_empty(M, dtype=torch.float32)
    slopes = dx is not None or dweight is not None
    for top in range(0, M, rows):
        some = x[top : top + rows]
        logits = torch.mm(some, weight.t(), out=room[: len(some)])
        row_loss[(len(some),)](logits, target[top:], losses[top:], N, slopes, block_n, num_warps=block_n // 512)
        if dx is not None:
            torch.mm(logits, weight, torch.float32, out=dx[top : top + rows])
        if dweight is not None and top:
            torch.addmm(dweight, logits.t(), some, torch.float32, out=dweight)
        elif dweight is not None:
            torch.mm(logits.t(), some, torch.float32, out=dweight)
    loss, divisor = losses.new_empty(()), losses.new_empty(())
    reduce_losses[(1,)](losses, target, loss, divisor, M, reduction == "mean", BLOCK_M=4096, num_warps=16)
    return loss, divisor


def forward(x, weight, target, reduction):
    return in_chunks(x, weight, target, reduction)[0]


# The backward pass only scales, as in v2.


@triton.jit
def scale(sums_ptr, dy_ptr, divisor_ptr, out_ptr, N, BLOCK: tl.constexpr):
    offs = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    divisor = tl.load(divisor_ptr)  # 0 if every row is ignored; dy is then infinite for a caller who divides by a count
    factor = tl.where(divisor == 0, 0.0, tl.load(dy_ptr) / divisor)
    tl.store(out_ptr + offs, tl.load(sums_ptr + offs, offs < N) * factor, offs < N)


def scaled(sums, dy, divisor, dtype):
    if sums is None:
        return None
    out = torch.empty_like(sums, dtype=dtype)
    scale[(triton.cdiv(out.numel(), 4096),)](sums, dy, divisor, out, out.numel(), 4096, num_warps=8)
    return out


def blank_sums(ctx, *inputs):
    needs = zip(inputs, ctx.needs_input_grad, strict=False)
    return [tensor.new_empty(tensor.shape, dtype=torch.float32) if is_needed else None for tensor, is_needed in needs]


class LinearCrossEntropy(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, weight, target, reduction):
        sums = blank_sums(ctx, x, weight)
        loss, divisor = in_chunks(x, weight, target, reduction, *sums)
        ctx.save_for_backward(divisor, *sums)
        ctx.dtype = x.dtype
        return loss

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx, dy):
        divisor, *sums = ctx.saved_tensors
        return *(scaled(each, dy, divisor, ctx.dtype) for each in sums), None, None


def solve(x, weight, target, reduction):
    is_training = torch.is_grad_enabled() and (x.requires_grad or weight.requires_grad)
    return (LinearCrossEntropy.apply if is_training else forward)(x, weight, target, reduction)
