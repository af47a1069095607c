"""The sum and its norm in one pass, with one program to a row.

The norm is that of the rounded sum, which is what the next block and the backward pass see.
Traffic: two reads and two writes, where the two ops take three and two.
"""

import torch
import triton
import triton.language as tl


@triton.jit
def add_and_norm(x_ptr, residual_ptr, weight_ptr, out_ptr, total_ptr, N, eps, BLOCK_N: tl.constexpr):
    offs_n = tl.arange(0, BLOCK_N)
    offs, inside = tl.program_id(0).to(tl.int64) * N + offs_n, offs_n < N
    total = tl.load(x_ptr + offs, inside, other=0.0) + tl.load(residual_ptr + offs, inside, other=0.0)
    tl.store(total_ptr + offs, total, inside)
    total = total.to(tl.float32)
    scale = tl.rsqrt(tl.sum(total * total) / N + eps)
    tl.store(out_ptr + offs, total * scale * tl.load(weight_ptr + offs_n, inside), inside)


def forward(x, residual, weight, eps):
    M, N = x.shape
    tensors, outs = (x.contiguous(), residual.contiguous(), weight.contiguous()), (x.new_empty(M, N), x.new_empty(M, N))
    block_n = max(triton.next_power_of_2(N), 512)
    add_and_norm[(M,)](*tensors, *outs, N, eps, block_n, num_warps=min(block_n // 512, 16))
    return outs


# The backward pass saves the sum, and gives x and the residual one gradient. A program walks down the rows, and adds up
# its part of the weight's gradient in float32. A second kernel adds those parts.
# Traffic: one read of the sum and of both upstream gradients, and one write.


@triton.jit
def gradients(
    total_ptr, dy_ptr, dtotal_ptr, weight_ptr, dx_ptr, parts_ptr, M, N, eps,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr,
):  # fmt: skip
    offs_n = tl.arange(0, BLOCK_N)[None, :]
    weight = tl.load(weight_ptr + offs_n, offs_n < N, other=0.0).to(tl.float32)
    dweight = tl.zeros([BLOCK_M, BLOCK_N], tl.float32)
    for top in range(tl.program_id(0) * BLOCK_M, M, tl.num_programs(0) * BLOCK_M):
        offs_m = tl.cast(top, tl.int64) + tl.arange(0, BLOCK_M)[:, None]
        offs, inside = offs_m * N + offs_n, (offs_m < M) & (offs_n < N)
        total = tl.load(total_ptr + offs, inside, other=0.0).to(tl.float32)
        dy = tl.load(dy_ptr + offs, inside, other=0.0).to(tl.float32)
        dtotal = tl.load(dtotal_ptr + offs, inside)
        slope = dy * weight
        scale = tl.rsqrt(tl.sum(total * total, 1, keep_dims=True) / N + eps)
        along = tl.sum(slope * total, 1, keep_dims=True) / N * scale
        normal = total * scale
        tl.store(dx_ptr + offs, (slope - normal * along) * scale + dtotal, inside)
        dweight += tl.where(offs_m < M, dy * normal, 0.0)
    tl.store(parts_ptr + tl.program_id(0) * N + offs_n, tl.sum(dweight, 0, keep_dims=True), offs_n < N)


@triton.jit
def add_up(parts_ptr, out_ptr, P, N, BLOCK_P: tl.constexpr, BLOCK_N: tl.constexpr):
    offs_n = tl.program_id(0) * BLOCK_N + tl.arange(0, BLOCK_N)
    total = tl.zeros([BLOCK_P, BLOCK_N], tl.float32)
    for start in range(0, P, BLOCK_P):
        offs_p = start + tl.arange(0, BLOCK_P)[:, None]
        total += tl.load(parts_ptr + offs_p * N + offs_n, (offs_p < P) & (offs_n < N), other=0.0)
    tl.store(out_ptr + offs_n, tl.sum(total, 0), offs_n < N)


class AddRMSNorm(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, residual, weight, eps):
        out, total = forward(x, residual, weight, eps)
        ctx.save_for_backward(total, weight)
        ctx.eps = eps
        return out, total

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx, dy, dtotal):
        total, weight = (saved.contiguous() for saved in ctx.saved_tensors)
        (M, N), sms = total.shape, torch.cuda.get_device_properties(total.device).multi_processor_count
        block_m, block_n = 1, max(triton.next_power_of_2(N), 512)
        tile = block_m * block_n
        programs = min(triton.cdiv(M, block_m), sms * max(8192 // tile, 1))
        dx, dweight, parts = (
            total.new_empty(M, N),
            total.new_empty(N),
            total.new_empty(programs, N, dtype=torch.float32),
        )
        tensors = total, dy.contiguous(), dtotal.contiguous(), weight, dx, parts
        gradients[(programs,)](*tensors, M, N, ctx.eps, block_m, block_n, num_warps=min(tile // 512, 16))
        add_up[(triton.cdiv(N, 32),)](parts, dweight, programs, N, BLOCK_P=128, BLOCK_N=32)
        return dx, dx, dweight, None


def solve(x, residual, weight, eps):
    is_training = torch.is_grad_enabled() and (x.requires_grad or residual.requires_grad or weight.requires_grad)
    return (AddRMSNorm.apply if is_training else forward)(x, residual, weight, eps)
