"""Softmax with loads of 16 bytes at any width, and several programs to a long row if there are few.

Rows of 50,257 values begin anywhere, so v4 loads them one by one. Here a row's body runs from its first multiple of 8
to its last, and the rim before and after is loaded apart. A decoding step has a handful of such rows, which would leave
most SMs idle: one launch sums their spans, and a second combines those sums and writes.
Traffic: as v4.
"""

import torch
import triton
import triton.language as tl

LONGEST_ON_CHIP = 16384
TILE = 2048
FEWEST_PROGRAMS = 1024  # rows share a program only if there are this many left
GROUP = tl.constexpr(8)  # neighbours that share a maximum: one load of 16 bytes in half precision
LOWEST = tl.constexpr(-3.4028234e38)  # finite, or a first group that is all -inf would give -inf - -inf
SHORTEST_WITH_RIM = 2048  # in a tile of several rows it costs more than it saves
SPAN = 4096


@triton.jit
def split_row(start, N, RIM: tl.constexpr):
    """Where the body begins in the tensor, its length, and the places of the rim in the row."""
    first, body, edge = start, N, tl.arange(0, 2 * GROUP)
    if RIM:
        first = tl.cdiv(start, GROUP) * GROUP
        head = (first - start).to(tl.int32)
        body = (N - head) // GROUP * GROUP
        edge = tl.where(edge < head, edge, edge + body)
    return first, body, edge


@triton.jit
def load_logits(ptrs, inside):
    return tl.load(ptrs, inside, other=float("-inf")).to(tl.float32)


@triton.jit
def softmax_on_chip(x_ptr, out_ptr, M, N, RIM: tl.constexpr, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr):
    offs_m = tl.program_id(0).to(tl.int64) * BLOCK_M + tl.arange(0, BLOCK_M)[:, None]
    first, body, edge = split_row(offs_m * N, N, RIM)
    offs_n = tl.arange(0, BLOCK_N)[None, :]
    inside = (offs_m < M) & (offs_n < body)
    x = load_logits(x_ptr + first + offs_n, inside)
    if RIM:
        rim = load_logits(x_ptr + offs_m * N + edge, (offs_m < M) & (edge < N))
    peak = tl.max(x, 1, keep_dims=True)
    if RIM:
        peak = tl.maximum(peak, tl.max(rim, 1, keep_dims=True))
    weights = tl.exp(x - peak)
    total = tl.sum(weights, 1, keep_dims=True)
    if RIM:
        rim = tl.exp(rim - peak)
        total += tl.sum(rim, 1, keep_dims=True)
        tl.store(out_ptr + offs_m * N + edge, rim * (1 / total), (offs_m < M) & (edge < N))
    tl.store(out_ptr + first + offs_n, weights * (1 / total), inside)


@triton.jit
def with_rim(peak, total, rim):
    higher = tl.maximum(peak, tl.max(rim))
    return higher, total * tl.exp(peak - higher) + tl.sum(tl.exp(rim - higher))


@triton.jit
def softmax_long(x_ptr, out_ptr, N, RIM: tl.constexpr, BLOCK_N: tl.constexpr):
    row_start = tl.program_id(0).to(tl.int64) * N
    first, body, edge = split_row(row_start, N, RIM)
    lanes = tl.arange(0, BLOCK_N // GROUP)[:, None] * GROUP + tl.arange(0, GROUP)[None, :]
    if RIM:
        rim = load_logits(x_ptr + row_start + edge, edge < N)

    peaks = tl.full([BLOCK_N // GROUP], LOWEST, tl.float32)
    totals = tl.zeros([BLOCK_N // GROUP], tl.float32)
    for start in range(0, body, BLOCK_N):
        x = load_logits(x_ptr + first + start + lanes, start + lanes < body)
        higher = tl.maximum(peaks, tl.max(x, 1))
        totals = totals * tl.exp(peaks - higher) + tl.sum(tl.exp(x - higher[:, None]), 1)
        peaks = higher
    peak = tl.max(peaks)
    total = tl.sum(totals * tl.exp(peaks - peak))
    if RIM:
        peak, total = with_rim(peak, total, rim)
        tl.store(out_ptr + row_start + edge, tl.exp(rim - peak) * (1 / total), edge < N)

    last, scale = (body - 1) // BLOCK_N * BLOCK_N, 1 / total
    for done in range(0, body, BLOCK_N):
        offs_n = last - done + lanes
        again = tl.load(x_ptr + first + offs_n, offs_n < body, eviction_policy="evict_first").to(tl.float32)
        tl.store(out_ptr + first + offs_n, tl.exp(again - peak) * scale, offs_n < body, eviction_policy="evict_first")


@triton.jit
def sum_span(x_ptr, sums_ptr, N, BLOCK_N: tl.constexpr):
    """A row's first span also takes its rim."""
    span, row = tl.program_id(0), tl.program_id(1)
    first, body, edge = split_row(row * N, N, True)
    offs_n = span * BLOCK_N + tl.arange(0, BLOCK_N)
    x = load_logits(x_ptr + first + offs_n, offs_n < body)
    rim = load_logits(x_ptr + row * N + edge, (edge < N) & (span == 0))
    peak = tl.maximum(tl.max(x), LOWEST)
    peak, total = with_rim(peak, tl.sum(tl.exp(x - peak)), rim)
    tl.store(sums_ptr + 2 * (row * tl.num_programs(0) + span), peak)
    tl.store(sums_ptr + 2 * (row * tl.num_programs(0) + span) + 1, total)


@triton.jit
def write_span(x_ptr, sums_ptr, out_ptr, N, BLOCK_N: tl.constexpr, BLOCK_S: tl.constexpr):
    span, row, spans = tl.program_id(0), tl.program_id(1), tl.num_programs(0)
    first, body, edge = split_row(row * N, N, True)
    offs_n, offs_s = span * BLOCK_N + tl.arange(0, BLOCK_N), tl.arange(0, BLOCK_S)
    x = load_logits(x_ptr + first + offs_n, offs_n < body)
    peaks = tl.load(sums_ptr + 2 * (row * spans + offs_s), offs_s < spans, other=LOWEST)
    totals = tl.load(sums_ptr + 2 * (row * spans + offs_s) + 1, offs_s < spans, other=0.0)
    peak = tl.max(peaks)
    scale = 1 / tl.sum(totals * tl.exp(peaks - peak))
    tl.store(out_ptr + first + offs_n, tl.exp(x - peak) * scale, offs_n < body)
    if span == 0:
        rim = load_logits(x_ptr + row * N + edge, edge < N)
        tl.store(out_ptr + row * N + edge, tl.exp(rim - peak) * scale, edge < N)


def forward(x, dim):
    M, N = x.shape
    x, out, rim = x.contiguous(), x.new_empty(M, N), N % 16 != 0 and N >= SHORTEST_WITH_RIM
    if N <= LONGEST_ON_CHIP:
        block_n = max(triton.next_power_of_2(N), 64)
        block_m = max(TILE // block_n, 1) if M * block_n >= FEWEST_PROGRAMS * TILE else 1
        warps = max(block_n // 512, 4)
        softmax_on_chip[(triton.cdiv(M, block_m),)](x, out, M, N, rim, block_m, block_n, num_warps=warps)
    elif torch.cuda.get_device_properties(x.device).multi_processor_count >= 2 * M and N > 2 * LONGEST_ON_CHIP:
        spans = triton.cdiv(N, SPAN)
        sums = x.new_empty(M, spans, 2, dtype=torch.float32)
        sum_span[(spans, M)](x, sums, N, SPAN, num_warps=8)
        write_span[(spans, M)](x, sums, out, N, SPAN, max(triton.next_power_of_2(spans), 64), num_warps=8)
    else:
        warps = 16 if N < 65536 else 32
        softmax_long[(M,)](x, out, N, rim, 512 * warps, num_warps=warps)
    return out


# The backward pass is that of v4.
# Traffic: one read of y and of dy, and one write; a second read of rows beyond 16384.


@triton.jit
def gradient_on_chip(y_ptr, dy_ptr, dx_ptr, M, N, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr):
    offs_m = tl.program_id(0).to(tl.int64) * BLOCK_M + tl.arange(0, BLOCK_M)[:, None]
    offs_n = tl.arange(0, BLOCK_N)[None, :]
    offs = offs_m * N + offs_n
    inside = (offs_m < M) & (offs_n < N)
    y = tl.load(y_ptr + offs, inside, other=0.0).to(tl.float32)
    dy = tl.load(dy_ptr + offs, inside, other=0.0).to(tl.float32)
    tl.store(dx_ptr + offs, y * (dy - tl.sum(y * dy, 1, keep_dims=True)), inside)


@triton.jit
def gradient_sweeping(y_ptr, dy_ptr, dx_ptr, N, BLOCK_N: tl.constexpr):
    row_start = tl.program_id(0).to(tl.int64) * N
    lanes = tl.arange(0, BLOCK_N)
    products = tl.zeros([BLOCK_N], tl.float32)
    for start in range(0, N, BLOCK_N):
        offs_n = start + lanes
        y = tl.load(y_ptr + row_start + offs_n, offs_n < N, other=0.0).to(tl.float32)
        products += y * tl.load(dy_ptr + row_start + offs_n, offs_n < N, other=0.0).to(tl.float32)
    mean = tl.sum(products)

    for start in range(0, N, BLOCK_N):
        offs_n = (N - 1) // BLOCK_N * BLOCK_N - start + lanes
        y = tl.load(y_ptr + row_start + offs_n, offs_n < N, eviction_policy="evict_first").to(tl.float32)
        dy = tl.load(dy_ptr + row_start + offs_n, offs_n < N, eviction_policy="evict_first").to(tl.float32)
        tl.store(dx_ptr + row_start + offs_n, y * (dy - mean), offs_n < N, eviction_policy="evict_first")


class Softmax(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, dim):
        y = forward(x, dim)
        ctx.save_for_backward(y)
        return y

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx, dy):
        (y,) = ctx.saved_tensors
        (M, N), dy, dx = y.shape, dy.contiguous(), torch.empty_like(y)
        if N > 16384:
            gradient_sweeping[(M,)](y, dy, dx, N, BLOCK_N=16384, num_warps=32)
            return dx, None
        block_n = max(triton.next_power_of_2(N), 64)
        block_m = max(TILE // block_n, 1)
        warps = min(block_m * block_n // 512, 16)
        gradient_on_chip[(triton.cdiv(M, block_m),)](y, dy, dx, M, N, block_m, block_n, num_warps=warps)
        return dx, None


def solve(x, dim):
    is_training = torch.is_grad_enabled() and x.requires_grad
    return (Softmax.apply if is_training else forward)(x, dim)
