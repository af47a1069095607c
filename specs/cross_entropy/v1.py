"""Cross entropy with one program to a row: a sweep for the maximum, and one for the sum.

Torch writes the whole log-softmax and then picks one value of each row. Here only the rows' losses are written, in
float32, and a second launch adds them up.
Traffic: two reads of the logits.
"""

import torch
import triton
import triton.language as tl


@triton.jit
def load_logits(row_ptr, offs_n, N):
    return tl.load(row_ptr + offs_n, offs_n < N, other=float("-inf")).to(tl.float32)


@triton.jit
def peak_and_total(logits_ptr, row_start, N, BLOCK_N: tl.constexpr):
    lanes = tl.arange(0, BLOCK_N)
    peaks = tl.full([BLOCK_N], float("-inf"), tl.float32)
    for start in range(0, N, BLOCK_N):
        peaks = tl.maximum(peaks, load_logits(logits_ptr + row_start, start + lanes, N))
    peak = tl.max(peaks)
    totals = tl.zeros([BLOCK_N], tl.float32)
    for start in range(0, N, BLOCK_N):
        totals += tl.exp(load_logits(logits_ptr + row_start, start + lanes, N) - peak)
    return peak, tl.sum(totals)


@triton.jit
def row_loss(logits_ptr, target_ptr, loss_ptr, N, ignore_index, BLOCK_N: tl.constexpr):
    row = tl.program_id(0).to(tl.int64)
    target = tl.load(target_ptr + row)
    loss = 0.0
    if target != ignore_index:
        # A target that is no class reads nothing. An export asserts before it gets here, as torch does.
        picked = tl.load(logits_ptr + row * N + target, (target >= 0) & (target < N), other=float("nan"))
        peak, total = peak_and_total(logits_ptr, row * N, N, BLOCK_N)
        loss = tl.log(total) + (peak - picked.to(tl.float32))
    tl.store(loss_ptr + row, loss)


@triton.jit
def reduce_losses(loss_ptr, target_ptr, out_ptr, M, ignore_index, MEAN: tl.constexpr, BLOCK_M: tl.constexpr):
    total = tl.zeros([BLOCK_M], tl.float32)
    count = tl.zeros([BLOCK_M], tl.int32)
    for start in range(0, M, BLOCK_M):
        offs_m = start + tl.arange(0, BLOCK_M)
        total += tl.load(loss_ptr + offs_m, offs_m < M, other=0.0)
        count += tl.load(target_ptr + offs_m, offs_m < M, other=ignore_index) != ignore_index
    tl.store(out_ptr, tl.sum(total) / (tl.sum(count) if MEAN else 1))


def solve(logits, target, ignore_index, reduction):
    M, N = logits.shape
    logits, target = logits.contiguous(), target.contiguous()
    loss = logits.new_empty(M, dtype=logits.dtype if reduction == "none" else torch.float32)
    block_n = min(max(triton.next_power_of_2(N), 512), 4096)
    row_loss[(M,)](logits, target, loss, N, ignore_index, block_n, num_warps=block_n // 512)
    if reduction == "none":
        return loss
    out = logits.new_empty(())
    reduce_losses[(1,)](loss, target, out, M, ignore_index, reduction == "mean", BLOCK_M=4096, num_warps=16)
    return out
