"""The linear loss with its gradients made in the forward pass, in chunks that keep the tensor cores busy.

Each chunk reads the weight and adds to its float32 gradient, so few large chunks cost less than many small ones.
Traffic: as v1, with a quarter as many chunks.
"""

import torch
import triton
import triton.language as tl

IGNORED = tl.constexpr(-100)
GAIN = tl.constexpr(2.0**15)  # on the logits' gradient, or float16 would lose what a scaled loss makes large again
LOGITS_AT_ONCE = 2**29


@triton.jit
def load_logits(row_ptr, offs_n, N):
    return tl.load(row_ptr + offs_n, offs_n < N, other=float("-inf")).to(tl.float32)


@triton.jit
def row_loss(logits_ptr, target_ptr, loss_ptr, N, SLOPES: tl.constexpr, BLOCK_N: tl.constexpr):
    """With SLOPES it replaces the row by the gradient of its loss."""
    row = tl.program_id(0).to(tl.int64)
    row_ptr, target, lanes = logits_ptr + row * N, tl.load(target_ptr + row), tl.arange(0, BLOCK_N)
    picked = tl.load(row_ptr + target, (target >= 0) & (target < N), other=float("nan")).to(tl.float32)
    peaks = tl.full([BLOCK_N], float("-inf"), tl.float32)
    for start in range(0, N, BLOCK_N):
        peaks = tl.maximum(peaks, load_logits(row_ptr, start + lanes, N))
    peak = tl.max(peaks)
    totals = tl.zeros([BLOCK_N], tl.float32)
    for start in range(0, N, BLOCK_N):
        totals += tl.exp(load_logits(row_ptr, start + lanes, N) - peak)
    total = tl.sum(totals)
    tl.store(loss_ptr + row, tl.where(target == IGNORED, 0.0, tl.log(total) + (peak - picked)))
    if SLOPES:
        tl.debug_barrier()  # every thread has read the picked logit
        for start in range(0, N, BLOCK_N):
            offs_n = start + lanes
            slopes = tl.exp(load_logits(row_ptr, offs_n, N) - peak) * (1 / total) - (offs_n == target)
            tl.store(row_ptr + offs_n, tl.where(target == IGNORED, 0.0, slopes * GAIN), offs_n < N)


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
    rows, block_n = triton.cdiv(M, chunks), min(max(triton.next_power_of_2(N), 512), 4096)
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


# The backward pass only scales: the loss is one number, so its gradients are known up to that factor while the
# logits are still there. That is three products.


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
