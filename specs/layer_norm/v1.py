"""Layer norm in three sweeps: (x - mean) / sqrt(variance + eps) * weight + bias along each row.

The variance is that of the centred row. E[x^2] - mean^2 would save a sweep, but cancels when the mean is large.
Traffic: three reads and one write of x.
"""

import torch
import triton
import triton.language as tl

BLOCK_N = 1024


@triton.jit
def load_block(ptr, offs_n, N):
    return tl.load(ptr + offs_n, offs_n < N, other=0.0).to(tl.float32)


@triton.jit
def norm_three_sweeps(x_ptr, weight_ptr, bias_ptr, out_ptr, N, eps, BLOCK_N: tl.constexpr):
    row_start = tl.program_id(0).to(tl.int64) * N
    x_ptr += row_start
    out_ptr += row_start
    lanes = tl.arange(0, BLOCK_N)

    sums = tl.zeros((BLOCK_N,), tl.float32)
    for start in range(0, N, BLOCK_N):
        sums += load_block(x_ptr, start + lanes, N)
    mean = tl.sum(sums) / N

    squares = tl.zeros((BLOCK_N,), tl.float32)
    for start in range(0, N, BLOCK_N):
        centred = tl.where(start + lanes < N, load_block(x_ptr, start + lanes, N) - mean, 0.0)
        squares += centred * centred
    scale = tl.rsqrt(tl.sum(squares) / N + eps)

    for start in range(0, N, BLOCK_N):
        offs_n = start + lanes
        normal = (load_block(x_ptr, offs_n, N) - mean) * scale
        out = normal * load_block(weight_ptr, offs_n, N) + load_block(bias_ptr, offs_n, N)
        tl.store(out_ptr + offs_n, out, offs_n < N)


def forward(x, weight, bias, eps):
    M, N = x.shape
    out = x.new_empty(M, N)
    norm_three_sweeps[(M,)](x.contiguous(), weight.contiguous(), bias.contiguous(), out, N, eps, BLOCK_N)
    return out


# The backward pass saves only the inputs. One kernel takes each row's sums. In a second, a program walks down its
# columns, writes the gradient of x and adds up the weight's in float32. A third adds those parts.
# Traffic: three reads of x, two of the upstream gradient, and one write.


@triton.jit
def row_sums(x_ptr, dy_ptr, weight_ptr, sums_ptr, N, eps, BLOCK_N: tl.constexpr):
    row = tl.program_id(0).to(tl.int64)
    lanes = tl.arange(0, BLOCK_N)
    values = tl.zeros([BLOCK_N], tl.float32)
    for start in range(0, N, BLOCK_N):
        values += load_block(x_ptr + row * N, start + lanes, N)
    mean = tl.sum(values) / N

    squares = tl.zeros([BLOCK_N], tl.float32)
    slopes = tl.zeros([BLOCK_N], tl.float32)
    products = tl.zeros([BLOCK_N], tl.float32)
    for start in range(0, N, BLOCK_N):
        offs_n = start + lanes
        centred = tl.where(offs_n < N, load_block(x_ptr + row * N, offs_n, N) - mean, 0.0)
        slope = load_block(dy_ptr + row * N, offs_n, N) * load_block(weight_ptr, offs_n, N)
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
    weight = load_block(weight_ptr, offs_n, N)
    dweight = tl.zeros([BLOCK_N], tl.float32)
    dbias = tl.zeros([BLOCK_N], tl.float32)
    for row in range(tl.program_id(1), M, tl.num_programs(1)):
        row_start = tl.cast(row, tl.int64) * N
        mean, scale = tl.load(sums_ptr + 4 * row), tl.load(sums_ptr + 4 * row + 1)
        level, along = tl.load(sums_ptr + 4 * row + 2), tl.load(sums_ptr + 4 * row + 3)
        normal = (load_block(x_ptr + row_start, offs_n, N) - mean) * scale
        dy = load_block(dy_ptr + row_start, offs_n, N)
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
        parts = backward_by_columns(x, dy.contiguous(), weight, dx, ctx.eps, sms)
        return dx, *summed(parts, x.dtype), None


def solve(x, weight, bias, eps):
    is_training = torch.is_grad_enabled() and (x.requires_grad or weight.requires_grad or bias.requires_grad)
    return (LayerNorm.apply if is_training else forward)(x, weight, bias, eps)
