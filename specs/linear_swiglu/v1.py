"""Two products by cuBLAS, and one pass over them where torch makes two.

Traffic: that of the products, and one read of each and one write.
"""

import torch
import triton
import triton.language as tl

BLOCK = 1024


@triton.jit
def swiglu(gates, ups):
    return gates * tl.sigmoid(gates) * ups


@triton.jit
def activate(gates_ptr, ups_ptr, out_ptr, count, BLOCK: tl.constexpr):
    offs = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    gates, ups = tl.load(gates_ptr + offs, offs < count), tl.load(ups_ptr + offs, offs < count)
    tl.store(out_ptr + offs, swiglu(gates.to(tl.float32), ups), offs < count)


def forward(x, gate, up):
    gates, ups, out = torch.mm(x, gate.T), torch.mm(x, up.T), x.new_empty(len(x), len(gate))
    activate[(triton.cdiv(out.numel(), BLOCK),)](gates, ups, out, out.numel(), BLOCK)
    return out, gates, ups


# The backward pass adds the second product of dx to the first inside cuBLAS.
# Traffic: three reads and two writes of the result's size, and that of four products.


@triton.jit
def gradients(gates_ptr, ups_ptr, dy_ptr, dgates_ptr, dups_ptr, count, BLOCK: tl.constexpr):
    offs = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    gates = tl.load(gates_ptr + offs, offs < count).to(tl.float32)
    ups = tl.load(ups_ptr + offs, offs < count).to(tl.float32)
    dy = tl.load(dy_ptr + offs, offs < count).to(tl.float32)
    share = tl.sigmoid(gates)
    tl.store(dgates_ptr + offs, dy * ups * share * (1 + gates * (1 - share)), offs < count)
    tl.store(dups_ptr + offs, dy * gates * share, offs < count)


class LinearSwiGLU(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, gate, up):
        out, gates, ups = forward(x, gate, up)
        ctx.save_for_backward(x, gate, up, gates, ups)
        return out

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx, dy):
        x, gate, up, gates, ups = ctx.saved_tensors
        dgates, dups, dx = dy.new_empty(dy.shape), dy.new_empty(dy.shape), None
        tensors = gates.contiguous(), ups.contiguous(), dy.contiguous(), dgates, dups
        gradients[(triton.cdiv(dy.numel(), BLOCK),)](*tensors, dy.numel(), BLOCK)
        if ctx.needs_input_grad[0]:
            dx = torch.mm(dgates, gate)
            torch.addmm(dx, dups, up, out=dx)
        dgate = torch.mm(dgates.T, x) if ctx.needs_input_grad[1] else None
        return dx, dgate, torch.mm(dups.T, x) if ctx.needs_input_grad[2] else None


def solve(x, gate, up):
    if torch.is_grad_enabled() and (x.requires_grad or gate.requires_grad or up.requires_grad):
        return LinearSwiGLU.apply(x, gate, up)
    return forward(x, gate, up)[0]
