"""SwiGLU that follows the strides.

A model usually gets gate and up as the two halves of one projection. Copying those views would cost more than the op.
Traffic: one read of gate and of up, one write.
"""

import torch
import triton
import triton.language as tl

BLOCK_N = 1024


@triton.jit
def swiglu_rows(gate_ptr, up_ptr, out_ptr, N, stride_gm, stride_gn, stride_um, stride_un, BLOCK_N: tl.constexpr):
    blocks = tl.cdiv(N, BLOCK_N)
    row = (tl.program_id(0) // blocks).to(tl.int64)
    offs_n = (tl.program_id(0) % blocks).to(tl.int64) * BLOCK_N + tl.arange(0, BLOCK_N)
    inside = offs_n < N
    gate = tl.load(gate_ptr + row * stride_gm + offs_n * stride_gn, inside).to(tl.float32)
    up = tl.load(up_ptr + row * stride_um + offs_n * stride_un, inside).to(tl.float32)
    tl.store(out_ptr + row * N + offs_n, gate * tl.sigmoid(gate) * up, inside)


def forward(gate, up):
    M, N = gate.shape
    out = gate.new_empty(M, N)
    swiglu_rows[(M * triton.cdiv(N, BLOCK_N),)](gate, up, out, N, *gate.stride(), *up.stride(), BLOCK_N)
    return out


# The backward pass follows the strides too, those of the upstream gradient among them.
# Traffic: one read of gate, of up and of the upstream gradient, and two writes.


@triton.jit
def gradients(gate_ptr, up_ptr, dy_ptr, dgate_ptr, dup_ptr, N, strides_g, strides_u, strides_d, BLOCK_N: tl.constexpr):
    blocks = tl.cdiv(N, BLOCK_N)
    row = (tl.program_id(0) // blocks).to(tl.int64)
    offs_n = (tl.program_id(0) % blocks).to(tl.int64) * BLOCK_N + tl.arange(0, BLOCK_N)
    inside = offs_n < N
    gate = tl.load(gate_ptr + row * strides_g[0] + offs_n * strides_g[1], inside).to(tl.float32)
    up = tl.load(up_ptr + row * strides_u[0] + offs_n * strides_u[1], inside).to(tl.float32)
    dy = tl.load(dy_ptr + row * strides_d[0] + offs_n * strides_d[1], inside).to(tl.float32)
    share = tl.sigmoid(gate)
    tl.store(dgate_ptr + row * N + offs_n, dy * up * share * (1 + gate * (1 - share)), inside)
    tl.store(dup_ptr + row * N + offs_n, dy * gate * share, inside)


class SwiGLU(torch.autograd.Function):
    @staticmethod
    def forward(ctx, gate, up):
        ctx.save_for_backward(gate, up)
        return forward(gate, up)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx, dy):
        gate, up = ctx.saved_tensors
        dgate, dup = gate.new_empty(gate.shape), up.new_empty(up.shape)
        M, N = dy.shape
        strides = gate.stride(), up.stride(), dy.stride()
        gradients[(M * triton.cdiv(N, BLOCK_N),)](gate, up, dy, dgate, dup, N, *strides, BLOCK_N)
        return dgate, dup


def solve(gate, up):
    is_training = torch.is_grad_enabled() and (gate.requires_grad or up.requires_grad)
    return (SwiGLU.apply if is_training else forward)(gate, up)
