"""silu(gate) * up in one pass, which spares eager torch's write and read of silu(gate).

Traffic: one read of gate and of up, one write. A view is copied first, which is another read and write of it.
"""

import torch
import triton
import triton.language as tl

BLOCK = 1024


@triton.jit
def swiglu(gate_ptr, up_ptr, out_ptr, N, BLOCK: tl.constexpr):
    offs = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    inside = offs < N
    gate = tl.load(gate_ptr + offs, inside).to(tl.float32)
    up = tl.load(up_ptr + offs, inside).to(tl.float32)
    tl.store(out_ptr + offs, gate * tl.sigmoid(gate) * up, inside)


def forward(gate, up):
    out = gate.new_empty(gate.shape)
    swiglu[(triton.cdiv(out.numel(), BLOCK),)](gate.contiguous(), up.contiguous(), out, out.numel(), BLOCK)
    return out


# The backward pass takes the sigmoid again, which costs less than to save it.
# Traffic: one read of gate, of up and of the upstream gradient, and two writes.


@triton.jit
def gradients(gate_ptr, up_ptr, dy_ptr, dgate_ptr, dup_ptr, N, BLOCK: tl.constexpr):
    offs = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    inside = offs < N
    gate = tl.load(gate_ptr + offs, inside).to(tl.float32)
    up = tl.load(up_ptr + offs, inside).to(tl.float32)
    dy = tl.load(dy_ptr + offs, inside).to(tl.float32)
    share = tl.sigmoid(gate)
    tl.store(dgate_ptr + offs, dy * up * share * (1 + gate * (1 - share)), inside)
    tl.store(dup_ptr + offs, dy * gate * share, inside)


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
        dense = [tensor.contiguous() for tensor in (gate, up, dy)]
        gradients[(triton.cdiv(dy.numel(), BLOCK),)](*dense, dgate, dup, dy.numel(), BLOCK)
        return dgate, dup


def solve(gate, up):
    is_training = torch.is_grad_enabled() and (gate.requires_grad or up.requires_grad)
    return (SwiGLU.apply if is_training else forward)(gate, up)
