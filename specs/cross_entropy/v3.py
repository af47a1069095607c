"""Cross entropy whose loads are 16 bytes wide at any width.

Rows of 50,257 logits begin anywhere, so v2 loads them one by one. Here the sweep runs from the row's first multiple of
16 to its last, and the few logits before and after are loaded apart.
Traffic: one read of the logits.
"""

import torch
import triton
import triton.language as tl

FEW_ROWS = 1024  # fewer leave room on the GPU for larger programs
GROUP = tl.constexpr(8)  # neighbours that share a maximum: one load of 16 bytes in half precision
LOWEST = tl.constexpr(-3.4028234e38)  # finite, or a first group that is all -inf would give -inf - -inf


@triton.jit
def absorb(peaks, totals, ptrs, inside):
    x = tl.load(ptrs, inside, other=float("-inf")).to(tl.float32)
    higher = tl.maximum(peaks, tl.max(x, 1))
    return higher, totals * tl.exp(peaks - higher) + tl.sum(tl.exp(x - higher[:, None]), 1)


@triton.jit
def peak_and_total(logits_ptr, row_start, N, BLOCK_N: tl.constexpr):
    lanes = tl.arange(0, BLOCK_N // GROUP)[:, None] * GROUP + tl.arange(0, GROUP)[None, :]
    peaks = tl.full([BLOCK_N // GROUP], LOWEST, tl.float32)
    totals = tl.zeros([BLOCK_N // GROUP], tl.float32)
    first = tl.cdiv(row_start, 16) * 16
    head = tl.minimum(first - row_start, N).to(tl.int32)
    body = (N - head) // 16 * 16
    edge = tl.arange(0, 32)
    edge = tl.where(edge < head, edge, edge + body)
    rim = tl.load(logits_ptr + row_start + edge, edge < N, other=float("-inf")).to(tl.float32)
    for start in range(0, body, BLOCK_N):
        peaks, totals = absorb(peaks, totals, logits_ptr + first + start + lanes, start + lanes < body)
    peak = tl.maximum(tl.max(peaks), tl.max(rim))
    return peak, tl.sum(totals * tl.exp(peaks - peak)) + tl.sum(tl.exp(rim - peak))


@triton.jit
def row_loss(logits_ptr, target_ptr, loss_ptr, sums_ptr, N, ignore_index, BLOCK_N: tl.constexpr):
    row = tl.program_id(0).to(tl.int64)
    target = tl.load(target_ptr + row)
    loss = 0.0
    if target != ignore_index:
        # A target that is no class reads nothing. An export asserts before it gets here, as torch does.
        picked = tl.load(logits_ptr + row * N + target, (target >= 0) & (target < N), other=float("nan"))
        peak, total = peak_and_total(logits_ptr, row * N, N, BLOCK_N)
        loss = tl.log(total) + (peak - picked.to(tl.float32))
        if sums_ptr is not None:
            tl.store(sums_ptr + 2 * row, peak)
            tl.store(sums_ptr + 2 * row + 1, total)
    tl.store(loss_ptr + row, loss)


@triton.jit
def reduce_losses(loss_ptr, target_ptr, out_ptr, count_ptr, M, ignore_index, MEAN: tl.constexpr, BLOCK_M: tl.constexpr):
    total = tl.zeros([BLOCK_M], tl.float32)
    count = tl.zeros([BLOCK_M], tl.int32)
    for start in range(0, M, BLOCK_M):
        offs_m = start + tl.arange(0, BLOCK_M)
        total += tl.load(loss_ptr + offs_m, offs_m < M, other=0.0)
        count += tl.load(target_ptr + offs_m, offs_m < M, other=ignore_index) != ignore_index
    tl.store(out_ptr, tl.sum(total) / (tl.sum(count) if MEAN else 1))
    if count_ptr is not None:
        tl.store(count_ptr, tl.sum(count))


def forward(logits, target, ignore_index, reduction, sums=None, count=None):
    """If they are given, it fills in each row's maximum and sum, and the number of rows that are not ignored."""
    M, N = logits.shape
    logits, target = logits.contiguous(), target.contiguous()
    loss = logits.new_empty(M, dtype=logits.dtype if reduction == "none" else torch.float32)
    block_n = min(max(triton.next_power_of_2(N), 512), 2048 if M >= FEW_ROWS else 16384)
    row_loss[(M,)](logits, target, loss, sums, N, ignore_index, block_n, num_warps=block_n // 512)
    if reduction == "none":
        return loss
    out = logits.new_empty(())
    reduce_losses[(1,)](loss, target, out, count, M, ignore_index, reduction == "mean", BLOCK_M=4096, num_warps=16)
    return out


# The backward pass splits each row in the same way. Its first program also takes the rim.
# Traffic: one read of the logits and one write.


@triton.jit
def row_factors(row, target_ptr, sums_ptr, count_ptr, dy_ptr, stride_dy, ignore_index):
    """Its target, whether it counts, its maximum, its sum, and its share of the upstream gradient."""
    target = tl.load(target_ptr + row)
    counts = target != ignore_index
    peak, total = tl.load(sums_ptr + 2 * row, counts, 0.0), tl.load(sums_ptr + 2 * row + 1, counts, 1.0)
    share = tl.load(dy_ptr + row * stride_dy).to(tl.float32)
    if count_ptr is not None:
        share /= tl.load(count_ptr)
    return target, counts, peak, total, tl.where(counts, share, 0.0)


@triton.jit
def slope_of(logits, offs_n, factors):
    target, _, peak, total, share = factors
    return (tl.exp(logits.to(tl.float32) - peak) * (1 / total) - (offs_n == target)) * share


@triton.jit
def gradient(
    logits_ptr, target_ptr, sums_ptr, count_ptr, dy_ptr, out_ptr, N, stride_dy, ignore_index, BLOCK_N: tl.constexpr
):
    blocks = tl.cdiv(N, BLOCK_N)
    row, block = (tl.program_id(0) // blocks).to(tl.int64), tl.program_id(0) % blocks
    factors = row_factors(row, target_ptr, sums_ptr, count_ptr, dy_ptr, stride_dy, ignore_index)
    first = tl.cdiv(row * N, 16) * 16
    head = tl.minimum(first - row * N, N).to(tl.int32)
    body = (N - head) // 16 * 16
    offs = block * BLOCK_N + tl.arange(0, BLOCK_N)
    logits = tl.load(logits_ptr + first + offs, (offs < body) & factors[1], other=0.0)
    tl.store(out_ptr + first + offs, slope_of(logits, head + offs, factors), offs < body)
    if block == 0:
        edge = tl.arange(0, 32)
        edge = tl.where(edge < head, edge, edge + body)
        rim = tl.load(logits_ptr + row * N + edge, (edge < N) & factors[1], other=0.0)
        tl.store(out_ptr + row * N + edge, slope_of(rim, edge, factors), edge < N)


class CrossEntropy(torch.autograd.Function):
    @staticmethod
    def forward(ctx, logits, target, ignore_index, reduction):
        sums = logits.new_empty(len(logits), 2, dtype=torch.float32)
        count = logits.new_empty((), dtype=torch.float32) if reduction == "mean" else None
        loss = forward(logits, target, ignore_index, reduction, sums, count)
        ctx.save_for_backward(logits, target, sums, count)
        ctx.ignore_index = ignore_index
        return loss

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx, dy):
        logits, target, sums, count = ctx.saved_tensors
        (M, N), out = logits.shape, logits.new_empty(logits.shape)
        block_n = min(max(triton.next_power_of_2(N), 512), 4096)
        tensors, stride_dy = (
            (logits.contiguous(), target.contiguous(), sums, count, dy, out),
            dy.stride(0) if dy.ndim else 0,
        )
        gradient[(M * triton.cdiv(N, block_n),)](
            *tensors, N, stride_dy, ctx.ignore_index, block_n, num_warps=block_n // 512
        )
        return out, None, None, None


def solve(logits, target, ignore_index, reduction):
    is_training = torch.is_grad_enabled() and logits.requires_grad
    return (CrossEntropy.apply if is_training else forward)(logits, target, ignore_index, reduction)
