"""SwiGLU that treats rows which lie end to end as one.

In v2 each row ends in a block that is partly idle, and a short row is nothing else. One long row has one such block.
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
    out = gate.new_empty(gate.shape)
    if gate.is_contiguous() and up.is_contiguous():
        gate, up = gate.view(1, out.numel()), up.view(1, out.numel())
    M, N = gate.shape
    swiglu_rows[(M * triton.cdiv(N, BLOCK_N),)](gate, up, out, N, *gate.stride(), *up.stride(), BLOCK_N)
    return out


# The backward pass joins the rows too, if all three tensors allow it.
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
        if gate.is_contiguous() and up.is_contiguous() and dy.is_contiguous():
            gate, up, dy = (tensor.view(1, dy.numel()) for tensor in (gate, up, dy))
        M, N = dy.shape
        strides = gate.stride(), up.stride(), dy.stride()
        gradients[(M * triton.cdiv(N, BLOCK_N),)](gate, up, dy, dgate, dup, N, *strides, BLOCK_N)
        return dgate, dup


def solve(gate, up):
    is_training = torch.is_grad_enabled() and (gate.requires_grad or up.requires_grad)
    return (SwiGLU.apply if is_training else forward)(gate, up)
