"""The linear loss with the softmax in the epilogue of the first matmul.

A softmax may subtract any number from a row, and the target's logit is known beforehand. So the matmul stores
exp(logit - that), and no pass reads the logits again: the division by each row's sum moves to the rows of dx, and for
dW to the rows of x. A logit far above its target's would overflow, so there a tile subtracts its own maximum. Only
rows with such tiles are read once more, to bring them to one scale. A trained model has few of them.
That needs the range of bfloat16, so other dtypes and an unaligned K take the path of v3. For the gradients, an odd
vocabulary such as GPT-2's is padded with zero weights, since cuBLAS is slow on rows that do not begin on 16 bytes.
Traffic: one write of the exponentials, and a read for each gradient. Without gradients they are never stored.
"""

import torch
import triton
import triton.language as tl
from triton.tools.tensor_descriptor import TensorDescriptor

REQUIRES = "sm_90a"

IGNORED = tl.constexpr(-100)
GAIN = tl.constexpr(2.0**15)  # on the logits' gradient, or float16 would lose what a scaled loss makes large again
LOGITS_AT_ONCE = 2**29
GROUP = tl.constexpr(8)  # neighbours that share a maximum: one load of 16 bytes in half precision
LOWEST = tl.constexpr(-3.4028234e38)  # finite, or a first group that is all -inf would give -inf - -inf
LOG2_E = tl.constexpr(1.4426950408889634)
HEADROOM = tl.constexpr(32.0)  # how far a logit may lie above its row's shift
TILE_M, TILE_N, TILE_K = 128, 256, 64  # two smaller programs to an SM took 1.4x as long on an H100
BAND = tl.constexpr(16)


@triton.jit
def row_loss(logits_ptr, target_ptr, loss_ptr, N, width, SLOPES: tl.constexpr, BLOCK_N: tl.constexpr):
    """With SLOPES it replaces the row by the gradient of its loss."""
    row = tl.program_id(0).to(tl.int64)
    row_ptr, target = logits_ptr + row * width, tl.load(target_ptr + row)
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
def pick(x_ptr, weight_ptr, target_ptr, shift_ptr, K, N, BLOCK_K: tl.constexpr):
    """The target's logit. An ignored row is shifted so far that all its exponentials are 0."""
    row = tl.program_id(0).to(tl.int64)
    target, offs_k = tl.load(target_ptr + row), tl.arange(0, BLOCK_K)
    x = tl.load(x_ptr + row * K + offs_k, offs_k < K, other=0.0).to(tl.float32)
    picked = tl.sum(x * tl.load(weight_ptr + target * K + offs_k, (offs_k < K) & (target >= 0) & (target < N), 0.0))
    tl.store(shift_ptr + row, tl.where(target == IGNORED, float("inf"), picked))


@triton.jit
def exponentiate_tile(descs, target_ptr, shift_ptr, parts_ptr, tile, M, N, K, RAGGED: tl.constexpr):
    """Also stores what it has subtracted from each row, and the row's sum over these columns without the target."""
    x_desc, weight_desc, out_desc = descs
    BLOCK_M: tl.constexpr = x_desc.block_shape[0]
    BLOCK_N: tl.constexpr = weight_desc.block_shape[0]
    BLOCK_K: tl.constexpr = x_desc.block_shape[1]
    across = tl.cdiv(N, BLOCK_N)
    first, within = tile // (BAND * across) * BAND, tile % (BAND * across)  # down a band of rows, then across
    height = tl.minimum(tl.cdiv(M, BLOCK_M) - first, BAND)
    top, column = (first + within % height) * BLOCK_M, within // height
    logits = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
    for step in range(tl.cdiv(K, BLOCK_K)):
        x, weight = x_desc.load([top, step * BLOCK_K]), weight_desc.load([column * BLOCK_N, step * BLOCK_K])
        logits = tl.dot(x, weight.T, logits)
    if RAGGED:
        logits = tl.where(tl.arange(0, BLOCK_N) < N - column * BLOCK_N, logits, float("-inf"))
    offs_m = top + tl.arange(0, BLOCK_M)
    target = tl.load(target_ptr + offs_m, offs_m < M, other=0).to(tl.int32) - column * BLOCK_N
    logits = tl.where(tl.arange(0, BLOCK_N) == target[:, None], float("-inf"), logits)
    shift = tl.load(shift_ptr + offs_m, offs_m < M, other=0.0)
    peak = tl.max(logits, 1)
    shift = tl.where(peak - shift > HEADROOM, peak, shift)
    tl.store(parts_ptr + 2 * column * M + offs_m, shift, offs_m < M)
    weights = tl.exp2((logits - shift[:, None]) * LOG2_E)
    tl.store(parts_ptr + (2 * column + 1) * M + offs_m, tl.sum(weights, 1), offs_m < M)
    if out_desc is not None:
        left, right = weights.to(out_desc.dtype).reshape(BLOCK_M, 2, BLOCK_N // 2).permute(0, 2, 1).split()
        out_desc.store([top, column * BLOCK_N], left)
        out_desc.store([top, column * BLOCK_N + BLOCK_N // 2], right)


@triton.jit(do_not_specialize=["M", "tiles"])
def exponentiate(x_desc, weight_desc, out_desc, target_ptr, shift_ptr, parts_ptr, M, N, K, tiles, RAGGED: tl.constexpr):
    for tile in tl.range(tl.program_id(0), tiles, tl.num_programs(0), flatten=True):
        exponentiate_tile((x_desc, weight_desc, out_desc), target_ptr, shift_ptr, parts_ptr, tile, M, N, K, RAGGED)


@triton.jit
def gather_parts(parts_ptr, offs_m, M, columns, BLOCK_C: tl.constexpr):
    """The highest shift of each row's tiles, and its sum at that shift."""
    tops = tl.full((BLOCK_C, offs_m.shape[0]), LOWEST, tl.float32)
    totals = tl.zeros((BLOCK_C, offs_m.shape[0]), tl.float32)
    for start in range(0, columns, BLOCK_C):
        offs_c = start + tl.arange(0, BLOCK_C)[:, None]
        inside = (offs_c < columns) & (offs_m < M)
        shifts = tl.load(parts_ptr + 2 * offs_c * M + offs_m, inside, other=LOWEST)
        sums = tl.load(parts_ptr + (2 * offs_c + 1) * M + offs_m, inside, other=0.0)
        higher = tl.maximum(tops, shifts)
        totals, tops = totals * tl.exp(tops - higher) + sums * tl.exp(shifts - higher), higher
    top = tl.max(tops, 0)
    return top, tl.sum(totals * tl.exp(tops - top), 0)


@triton.jit(do_not_specialize=["M", "columns"])
def finish_rows(
    parts_ptr, shift_ptr, target_ptr, loss_ptr, top_ptr, factor_ptr, weights_ptr, M, N, width, columns,
    BLOCK_M: tl.constexpr, BLOCK_C: tl.constexpr,
):  # fmt: skip
    """With the others' sum taken off at the target's place, a row is its gradient but for a factor."""
    offs_m = tl.program_id(0) * BLOCK_M + tl.arange(0, BLOCK_M)
    top, others = gather_parts(parts_ptr, offs_m, M, columns, BLOCK_C)
    target = tl.load(target_ptr + offs_m, offs_m < M, other=IGNORED)
    counts = (target >= 0) & (target < N)
    above = top - tl.load(shift_ptr + offs_m, counts, other=0.0)
    total = others + tl.exp(-above)
    tl.store(loss_ptr + offs_m, tl.where(counts, tl.log(total) + above, 0.0), offs_m < M)
    if weights_ptr is not None:
        tl.store(top_ptr + offs_m, top, offs_m < M)
        tl.store(factor_ptr + offs_m, tl.where(counts, 1 / total * GAIN, 0.0), offs_m < M)
        tl.store(weights_ptr + offs_m.to(tl.int64) * width + target, -others, counts)


@triton.jit(do_not_specialize=["M", "columns"])
def level_row(
    weights_ptr, parts_ptr, shift_ptr, top_ptr, target_ptr, M, width, columns,
    BLOCK_C: tl.constexpr, BLOCK_N: tl.constexpr,
):  # fmt: skip
    """Brings all its tiles to the highest of their shifts. The target's place is there already."""
    row = tl.program_id(0)
    top, target = tl.load(top_ptr + row), tl.load(target_ptr + row).to(tl.int32)
    if top > tl.load(shift_ptr + row):
        for start in range(0, columns, BLOCK_C):
            offs_c = start + tl.arange(0, BLOCK_C)[:, None]
            offs_n = offs_c * BLOCK_N + tl.arange(0, BLOCK_N)
            factors = tl.exp(tl.load(parts_ptr + 2 * offs_c * M + row, offs_c < columns, other=LOWEST) - top)
            places = weights_ptr + row.to(tl.int64) * width + offs_n
            tl.store(places, tl.load(places, offs_n < width) * tl.where(offs_n == target, 1.0, factors), offs_n < width)


@triton.jit
def scale_rows(x_ptr, factor_ptr, out_ptr, K, BLOCK_K: tl.constexpr):
    row, offs_k = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK_K)
    x = tl.load(x_ptr + row * K + offs_k, offs_k < K).to(tl.float32)
    tl.store(out_ptr + row * K + offs_k, x * tl.load(factor_ptr + row), offs_k < K)


def rows_scaled(x, factors, out):
    scale_rows[(len(x),)](x, factors, out, x.shape[1], max(triton.next_power_of_2(x.shape[1]), 512))
    return out


def by_epilogue(x, weight, N, target, losses, weights):
    """Fills in the losses, and `weights` if it is given. Returns the factors that make its rows the gradients."""
    (M, K), width = x.shape, len(weight)
    columns = triton.cdiv(N, TILE_N)
    shifts, tops, factors = (x.new_empty(M, dtype=torch.float32) for _ in range(3))
    parts, tiles = x.new_empty(columns, 2, M, dtype=torch.float32), triton.cdiv(M, TILE_M) * columns
    descs = (
        TensorDescriptor(x, [M, K], [K, 1], [TILE_M, TILE_K]),
        TensorDescriptor(weight, [N, K], [K, 1], [TILE_N, TILE_K]),
        None if weights is None else TensorDescriptor(weights, [M, width], [width, 1], [TILE_M, TILE_N // 2]),
    )
    programs = min(tiles, torch.cuda.get_device_properties(x.device).multi_processor_count)
    pick[(M,)](x, weight, target, shifts, K, N, max(triton.next_power_of_2(K), 512))
    exponentiate[(programs,)](*descs, target, shifts, parts, M, N, K, tiles, N % TILE_N != 0, num_warps=8, num_stages=4)
    finish_rows[(triton.cdiv(M, 32),)](
        parts, shifts, target, losses, tops, factors, weights, M, N, width, columns, 32, 128, num_warps=8
    )
    if weights is not None:
        level_row[(M,)](weights, parts, shifts, tops, target, M, width, columns, 32, TILE_N, num_warps=8)
    return factors


def by_sweeps(x, weight, N, target, losses, logits, slopes):
    block_n = min(max(triton.next_power_of_2(N), 512), 16384)
    torch.mm(x, weight.t(), out=logits)
    row_loss[(len(x),)](logits, target, losses, N, len(weight), slopes, block_n, num_warps=block_n // 512)


def aligned(tensor):
    tensor = tensor.contiguous()
    return tensor.clone() if tensor.data_ptr() % 16 else tensor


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


def in_chunks(x, weight, N, target, reduction, dx=None, dweight=None):
    """The loss, and what to divide its gradients by. It fills in those of them that it is given, in float32.

    Only the first N rows of the weight are classes.
    """
    M, K = x.shape
    rows = triton.cdiv(M, triton.cdiv(M, max(LOGITS_AT_ONCE // N, 1)))
    slopes = dx is not None or dweight is not None
    is_fused = x.dtype == torch.bfloat16 and K % 8 == 0
    x, weight = (aligned(x), aligned(weight)) if is_fused else (x, weight)
    room = x.new_empty(rows, len(weight)) if slopes or not is_fused else None
    target, losses = target.contiguous(), x.new_empty(M, dtype=torch.float32)
    for top in range(0, M, rows):
        some = x[top : top + rows]
        logits = None if room is None else room[: len(some)]
        if is_fused:
            factors = by_epilogue(some, weight, N, target[top:], losses[top:], logits)
        else:
            by_sweeps(some, weight, N, target[top:], losses[top:], logits, slopes)
        if dx is not None:
            own = torch.mm(logits, weight, torch.float32, out=dx[top : top + rows])
            if is_fused:
                rows_scaled(own, factors, own)
        if dweight is not None:
            some = rows_scaled(some, factors, torch.empty_like(some)) if is_fused else some
            if top:
                torch.addmm(dweight, logits.t(), some, torch.float32, out=dweight)
            else:
                torch.mm(logits.t(), some, torch.float32, out=dweight)
    loss, divisor = losses.new_empty(()), losses.new_empty(())
    reduce_losses[(1,)](losses, target, loss, divisor, M, reduction == "mean", BLOCK_M=4096, num_warps=16)
    return loss, divisor


def forward(x, weight, target, reduction):
    return in_chunks(x, weight, len(weight), target, reduction)[0]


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


def padded(weight):
    if len(weight) % 8 == 0:
        return weight
    longer = weight.new_zeros(triton.cdiv(len(weight), 64) * 64, weight.shape[1])
    longer[: len(weight)].copy_(weight)
    return longer


def blank_sums(ctx, *inputs):
    needs = zip(inputs, ctx.needs_input_grad, strict=False)
    return [tensor.new_empty(tensor.shape, dtype=torch.float32) if is_needed else None for tensor, is_needed in needs]


class LinearCrossEntropy(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, weight, target, reduction):
        N, weight = len(weight), padded(weight)
        dx, dweight = blank_sums(ctx, x, weight)
        loss, divisor = in_chunks(x, weight, N, target, reduction, dx, dweight)
        ctx.save_for_backward(divisor, dx, None if dweight is None else dweight[:N])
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
