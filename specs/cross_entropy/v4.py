"""Cross entropy with several short rows to a program.

With 128 classes, v3 spends its time starting a program for each row, and then one program adds all the losses. Here a
program takes a tile of short rows and adds their losses itself. Long rows are swept as in v3.
Traffic: one read of the logits.
"""

import torch
import triton
import triton.language as tl

SHORT_ROW = 512
TILE = 4096  # of short rows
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
def row_loss(logits_ptr, target_ptr, loss_ptr, counts_ptr, sums_ptr, N, ignore_index, BLOCK_N: tl.constexpr):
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
    if counts_ptr is not None:
        tl.store(counts_ptr + row, (target != ignore_index).to(tl.int32))


@triton.jit
def load_tile(logits_ptr, target_ptr, offs_m, offs_n, M, N, ignore_index):
    """Each logit less its row's maximum; the targets; and which rows count. The others are not read, and hold NaN."""
    target = tl.load(target_ptr + offs_m, offs_m < M, other=ignore_index)
    counts = target != ignore_index
    inside = counts[:, None] & (offs_n < N)
    x = tl.load(logits_ptr + offs_m[:, None] * N + offs_n, inside, other=float("-inf")).to(tl.float32)
    return x - tl.max(x, 1)[:, None], target, counts


@triton.jit
def tile_loss(
    logits_ptr, target_ptr, loss_ptr, counts_ptr, M, N, ignore_index, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr
):
    tile = tl.program_id(0).to(tl.int64)
    offs_m, offs_n = tile * BLOCK_M + tl.arange(0, BLOCK_M), tl.arange(0, BLOCK_N)[None, :]
    x, target, counts = load_tile(logits_ptr, target_ptr, offs_m, offs_n, M, N, ignore_index)
    picked = tl.sum(tl.where(offs_n == target[:, None], x, 0.0), 1)
    picked = tl.where((target >= 0) & (target < N), picked, float("nan"))
    loss = tl.where(counts, tl.log(tl.sum(tl.exp(x), 1)) - picked, 0.0)
    if counts_ptr is None:
        tl.store(loss_ptr + offs_m, loss, offs_m < M)
    else:
        tl.store(loss_ptr + tile, tl.sum(loss))
        tl.store(counts_ptr + tile, tl.sum(counts.to(tl.int32)))


@triton.jit
def reduce_losses(loss_ptr, counts_ptr, out_ptr, count_ptr, P, MEAN: tl.constexpr, BLOCK_P: tl.constexpr):
    total = tl.zeros([BLOCK_P], tl.float32)
    count = tl.zeros([BLOCK_P], tl.int32)
    for start in range(0, P, BLOCK_P):
        offs_p = start + tl.arange(0, BLOCK_P)
        total += tl.load(loss_ptr + offs_p, offs_p < P, other=0.0)
        count += tl.load(counts_ptr + offs_p, offs_p < P, other=0)
    tl.store(out_ptr, tl.sum(total) / (tl.sum(count) if MEAN else 1))
    if count_ptr is not None:
        tl.store(count_ptr, tl.sum(count))


def tile_for(N):
    block_n = max(triton.next_power_of_2(N), 16)
    return TILE // block_n, block_n


def forward(logits, target, ignore_index, reduction, sums=None, count=None):
    """If they are given, it fills in each long row's maximum and sum, and the number of rows that are not ignored."""
    M, N = logits.shape
    programs = triton.cdiv(M, tile_for(N)[0]) if N <= SHORT_ROW else M
    if reduction == "none":
        loss, counts = logits.new_empty(M), None
    else:
        loss, counts = (logits.new_empty(programs, dtype=dtype) for dtype in (torch.float32, torch.int32))
    tensors = logits.contiguous(), target.contiguous(), loss, counts
    if N <= SHORT_ROW:
        tile_loss[(programs,)](*tensors, M, N, ignore_index, *tile_for(N))
    else:
        block_n = min(triton.next_power_of_2(N), 2048 if M >= FEW_ROWS else 16384)
        row_loss[(programs,)](*tensors, sums, N, ignore_index, block_n, num_warps=block_n // 512)
    if reduction == "none":
        return loss
    out = logits.new_empty(())
    reduce_losses[(1,)](loss, counts, out, count, programs, reduction == "mean", BLOCK_P=4096, num_warps=16)
    return out


# The backward pass splits each long row in the same way, and its first program also takes the rim. A tile of short rows
# works out its maxima and sums again.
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


@triton.jit
def tile_gradient(
    logits_ptr, target_ptr, count_ptr, dy_ptr, out_ptr, M, N, stride_dy, ignore_index,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr,
):  # fmt: skip
    offs_m, offs_n = tl.program_id(0).to(tl.int64) * BLOCK_M + tl.arange(0, BLOCK_M), tl.arange(0, BLOCK_N)[None, :]
    x, target, counts = load_tile(logits_ptr, target_ptr, offs_m, offs_n, M, N, ignore_index)
    share = tl.load(dy_ptr + offs_m * stride_dy, offs_m < M).to(tl.float32)
    if count_ptr is not None:
        share /= tl.load(count_ptr)
    weights = tl.exp(x)
    slope = (weights * (1 / tl.sum(weights, 1))[:, None] - (offs_n == target[:, None])) * share[:, None]
    inside = (offs_m[:, None] < M) & (offs_n < N)
    tl.store(out_ptr + offs_m[:, None] * N + offs_n, tl.where(counts[:, None], slope, 0.0), inside)


class CrossEntropy(torch.autograd.Function):
    @staticmethod
    def forward(ctx, logits, target, ignore_index, reduction):
        sums = logits.new_empty(len(logits), 2, dtype=torch.float32) if logits.shape[1] > SHORT_ROW else None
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
        inputs, scalars = (logits.contiguous(), target.contiguous()), (dy.stride(0) if dy.ndim else 0, ctx.ignore_index)
        if N <= SHORT_ROW:
            block_m, block_n = tile_for(N)
            tile_gradient[(triton.cdiv(M, block_m),)](*inputs, count, dy, out, M, N, *scalars, block_m, block_n)
        else:
            block_n = min(triton.next_power_of_2(N), 4096)
            gradient[(M * triton.cdiv(N, block_n),)](
                *inputs, sums, count, dy, out, N, *scalars, block_n, num_warps=block_n // 512
            )
        return out, None, None, None


def solve(logits, target, ignore_index, reduction):
    is_training = torch.is_grad_enabled() and logits.requires_grad
    return (CrossEntropy.apply if is_training else forward)(logits, target, ignore_index, reduction)
