"""Layer norm with few threads to a row, so that several programs fit on an SM.

While one program waits for its sums, the others keep the memory busy. A long row would not leave them room if it stayed
in registers beside weight and bias, so it is read again, from the cache and in smaller steps.
Traffic: one read and one write of x, and a second read of rows beyond LONGEST_ON_CHIP.
"""

import torch
import triton
import triton.language as tl

LONGEST_ON_CHIP = 8192
STEP = tl.constexpr(8192)
TILE = 4096
FEWEST_PROGRAMS = 1024  # rows share a program only if there are this many left


@triton.jit
def norm_on_chip(x_ptr, weight_ptr, bias_ptr, out_ptr, M, N, eps, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr):
    offs_m = tl.program_id(0).to(tl.int64) * BLOCK_M + tl.arange(0, BLOCK_M)[:, None]
    offs_n = tl.arange(0, BLOCK_N)[None, :]
    offs = offs_m * N + offs_n
    inside = (offs_m < M) & (offs_n < N)
    x = tl.load(x_ptr + offs, inside, other=0.0).to(tl.float32)
    centred = tl.where(offs_n < N, x - tl.sum(x, 1, keep_dims=True) / N, 0.0)
    scale = tl.rsqrt(tl.sum(centred * centred, 1, keep_dims=True) / N + eps)
    out = centred * scale * load_block(weight_ptr, offs_n, N, "") + load_block(bias_ptr, offs_n, N, "")
    tl.store(out_ptr + offs, out, inside)


@triton.jit
def load_block(ptr, offs_n, N, EVICT: tl.constexpr):
    """The long rows' hints took 4096 x 16384 from 68.0 to 65.6 us on an H200."""
    return tl.load(ptr + offs_n, offs_n < N, other=0.0, eviction_policy=EVICT).to(tl.float32)


@triton.jit
def moments(x_ptr, left, BLOCK_N: tl.constexpr):
    """The mean of a block, and its summed squares about that mean."""
    lanes = tl.arange(0, BLOCK_N)
    x = load_block(x_ptr, lanes, left, "evict_last")
    mean = tl.sum(x) / tl.minimum(left, BLOCK_N)
    centred = tl.where(lanes < left, x - mean, 0.0)
    return mean, tl.sum(centred * centred)


@triton.jit
def norm_long(x_ptr, weight_ptr, bias_ptr, out_ptr, N, eps, MERGES: tl.constexpr, BLOCK_N: tl.constexpr):
    row_start = tl.program_id(0).to(tl.int64) * N
    x_ptr += row_start
    out_ptr += row_start

    mean, squares = moments(x_ptr, N, BLOCK_N)
    if MERGES:
        for start in range(BLOCK_N, N, BLOCK_N):
            block_mean, block_squares = moments(x_ptr + start, N - start, BLOCK_N)
            count = tl.minimum(N - start, BLOCK_N)
            shift, share = block_mean - mean, count / (start + count)
            mean += shift * share
            squares += block_squares + shift * share * shift * start
    scale = tl.rsqrt(squares / N + eps)

    for start in range(0, N, STEP):
        offs_n = start + tl.arange(0, STEP)
        normal = (load_block(x_ptr, offs_n, N, "evict_first") - mean) * scale
        out = normal * load_block(weight_ptr, offs_n, N, "evict_last") + load_block(bias_ptr, offs_n, N, "evict_last")
        tl.store(out_ptr + offs_n, out, offs_n < N)


def forward(x, weight, bias, eps):
    M, N = x.shape
    x, weight, bias, out = x.contiguous(), weight.contiguous(), bias.contiguous(), x.new_empty(M, N)
    if N > LONGEST_ON_CHIP:
        merges = N > 2 * LONGEST_ON_CHIP
        block_n = LONGEST_ON_CHIP if merges else 2 * LONGEST_ON_CHIP
        norm_long[(M,)](x, weight, bias, out, N, eps, merges, block_n, num_warps=8)
        return out
    block_n = max(triton.next_power_of_2(N), 64)
    block_m = max(TILE // block_n, 1) if M * block_n >= FEWEST_PROGRAMS * TILE else 1
    warps = 8 if block_n == TILE else 2 if block_m > 2 else 4
    norm_on_chip[(triton.cdiv(M, block_m),)](x, weight, bias, out, M, N, eps, block_m, block_n, num_warps=warps)
    return out


# The backward pass loads the next rows while it sums these.
# Traffic: as in v2.


STAGES = tl.constexpr(3)


@triton.jit
def row_sums(x_ptr, dy_ptr, weight_ptr, sums_ptr, N, eps, BLOCK_N: tl.constexpr):
    row = tl.program_id(0).to(tl.int64)
    lanes = tl.arange(0, BLOCK_N)
    values = tl.zeros([BLOCK_N], tl.float32)
    for start in range(0, N, BLOCK_N):
        values += load_block(x_ptr + row * N, start + lanes, N, "")
    mean = tl.sum(values) / N

    squares = tl.zeros([BLOCK_N], tl.float32)
    slopes = tl.zeros([BLOCK_N], tl.float32)
    products = tl.zeros([BLOCK_N], tl.float32)
    for start in range(0, N, BLOCK_N):
        offs_n = start + lanes
        centred = tl.where(offs_n < N, load_block(x_ptr + row * N, offs_n, N, "") - mean, 0.0)
        slope = load_block(dy_ptr + row * N, offs_n, N, "") * load_block(weight_ptr, offs_n, N, "")
        squares += centred * centred
        slopes += slope
        products += slope * centred
    scale = tl.rsqrt(tl.sum(squares) / N + eps)
    tl.store(sums_ptr + 4 * row, mean)
    tl.store(sums_ptr + 4 * row + 1, scale)
    tl.store(sums_ptr + 4 * row + 2, tl.sum(slopes) / N)
    tl.store(sums_ptr + 4 * row + 3, tl.sum(products) / N * scale)


@triton.jit
def gradients_by_columns(x_ptr, dy_ptr, weight_ptr, sums_ptr, dx_ptr, parts_ptr, M, N, BLOCK_N: tl.constexpr):
    offs_n = tl.program_id(0) * BLOCK_N + tl.arange(0, BLOCK_N)
    weight = load_block(weight_ptr, offs_n, N, "")
    dweight = tl.zeros([BLOCK_N], tl.float32)
    dbias = tl.zeros([BLOCK_N], tl.float32)
    for row in range(tl.program_id(1), M, tl.num_programs(1)):
        row_start = tl.cast(row, tl.int64) * N
        mean, scale = tl.load(sums_ptr + 4 * row), tl.load(sums_ptr + 4 * row + 1)
        level, along = tl.load(sums_ptr + 4 * row + 2), tl.load(sums_ptr + 4 * row + 3)
        normal = (load_block(x_ptr + row_start, offs_n, N, "") - mean) * scale
        dy = load_block(dy_ptr + row_start, offs_n, N, "")
        tl.store(dx_ptr + row_start + offs_n, (dy * weight - level - normal * along) * scale, offs_n < N)
        dweight += dy * normal
        dbias += dy
    tl.store(parts_ptr + tl.program_id(1) * 2 * N + offs_n, dweight, offs_n < N)
    tl.store(parts_ptr + tl.program_id(1) * 2 * N + N + offs_n, dbias, offs_n < N)


def backward_by_columns(x, dy, weight, dx, eps, sms):
    M, N = x.shape
    block_n = min(max(triton.next_power_of_2(N), 512), 4096)
    grid = triton.cdiv(N, block_n), min(M, triton.cdiv(4 * sms, triton.cdiv(N, block_n)))
    sums, parts = x.new_empty(M, 4, dtype=torch.float32), x.new_empty(grid[1], 2, N, dtype=torch.float32)
    row_sums[(M,)](x, dy, weight, sums, N, eps, block_n, num_warps=block_n // 512)
    gradients_by_columns[grid](x, dy, weight, sums, dx, parts, M, N, block_n, num_warps=block_n // 512)
    return parts


@triton.jit
def gradients_on_chip(
    x_ptr, dy_ptr, weight_ptr, dx_ptr, parts_ptr, M, N, eps, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr
):
    offs_n = tl.arange(0, BLOCK_N)[None, :]
    weight = load_block(weight_ptr, offs_n, N, "")
    dweight = tl.zeros([BLOCK_M, BLOCK_N], tl.float32)
    dbias = tl.zeros([BLOCK_M, BLOCK_N], tl.float32)
    for top in tl.range(tl.program_id(0) * BLOCK_M, M, tl.num_programs(0) * BLOCK_M, num_stages=STAGES):
        offs_m = tl.cast(top, tl.int64) + tl.arange(0, BLOCK_M)[:, None]
        inside = (offs_m < M) & (offs_n < N)
        x = tl.load(x_ptr + offs_m * N + offs_n, inside, other=0.0).to(tl.float32)
        dy = tl.load(dy_ptr + offs_m * N + offs_n, inside, other=0.0).to(tl.float32)
        centred = tl.where(offs_n < N, x - tl.sum(x, 1, keep_dims=True) / N, 0.0)
        slope = dy * weight
        scale = tl.rsqrt(tl.sum(centred * centred, 1, keep_dims=True) / N + eps)
        level = tl.sum(slope, 1, keep_dims=True) / N
        along = tl.sum(slope * centred, 1, keep_dims=True) / N * scale
        normal = centred * scale
        tl.store(dx_ptr + offs_m * N + offs_n, (slope - level - normal * along) * scale, inside)
        dweight += tl.where(offs_m < M, dy * normal, 0.0)
        dbias += dy
    tl.store(parts_ptr + tl.program_id(0) * 2 * N + offs_n, tl.sum(dweight, 0, keep_dims=True), offs_n < N)
    tl.store(parts_ptr + tl.program_id(0) * 2 * N + N + offs_n, tl.sum(dbias, 0, keep_dims=True), offs_n < N)


def backward_on_chip(x, dy, weight, dx, eps, sms):
    M, N = x.shape
    block_n = max(triton.next_power_of_2(N), 64)
    block_m = max(4096 // block_n, 1)
    programs = min(triton.cdiv(M, block_m), sms if block_n > 4096 else 2 * sms)
    parts = x.new_empty(programs, 2, N, dtype=torch.float32)
    warps = 4 if 256 <= block_n <= 2048 else block_m * block_n // 512  # with 8, rows of 768 took 1.5x as long
    gradients_on_chip[(programs,)](x, dy, weight, dx, parts, M, N, eps, block_m, block_n, num_warps=warps)
    return parts


@triton.jit
def add_up(parts_ptr, out_ptr, P, N, BLOCK_P: tl.constexpr, BLOCK_N: tl.constexpr):
    offs_n = tl.program_id(0) * BLOCK_N + tl.arange(0, BLOCK_N)
    total = tl.zeros([BLOCK_P, BLOCK_N], tl.float32)
    for start in range(0, P, BLOCK_P):
        offs_p = start + tl.arange(0, BLOCK_P)[:, None]
        total += tl.load(parts_ptr + offs_p * N + offs_n, (offs_p < P) & (offs_n < N), other=0.0)
    tl.store(out_ptr + offs_n, tl.sum(total, 0), offs_n < N)


def summed(parts, dtype):
    out = parts.new_empty(parts.shape[1:], dtype=dtype)
    block_n = 32 if out.numel() <= 8192 else 512
    add_up[(triton.cdiv(out.numel(), block_n),)](parts, out, len(parts), out.numel(), 4096 // block_n, block_n)
    return out


class LayerNorm(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, weight, bias, eps):
        ctx.save_for_backward(x, weight)
        ctx.eps = eps
        return forward(x, weight, bias, eps)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx, dy):
        x, weight = (saved.contiguous() for saved in ctx.saved_tensors)
        dx, sms = torch.empty_like(x), torch.cuda.get_device_properties(x.device).multi_processor_count
        launch = backward_on_chip if x.shape[1] <= 8192 else backward_by_columns
        parts = launch(x, dy.contiguous(), weight, dx, ctx.eps, sms)
        return dx, *summed(parts, x.dtype), None


def solve(x, weight, bias, eps):
    is_training = torch.is_grad_enabled() and (x.requires_grad or weight.requires_grad or bias.requires_grad)
    return (LayerNorm.apply if is_training else forward)(x, weight, bias, eps)
