"""Both products in one kernel, with SwiGLU in its registers.

Traffic: that of the products, which are written only if the backward pass needs them, and one write.
"""

import torch
import triton
import triton.language as tl

BLOCK = 1024
BAND = tl.constexpr(16)


@triton.jit
def swiglu(gates, ups):
    return gates * tl.sigmoid(gates) * ups


@triton.jit
def tile_corner(tile, M, N, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr):
    """Tiles are numbered down the columns of a band of BAND tile rows, and band after band."""
    band_tiles = BAND * tl.cdiv(N, BLOCK_N)
    top = tile // band_tiles * BAND
    height = tl.minimum(tl.cdiv(M, BLOCK_M) - top, BAND)
    within = tile % band_tiles
    return (top + within % height) * BLOCK_M, within // height * BLOCK_N


@triton.jit
def project(
    x_ptr, gate_ptr, up_ptr, out_ptr, gates_ptr, ups_ptr, M, N, K,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr,
):  # fmt: skip
    top, left = tile_corner(tl.program_id(0), M, N, BLOCK_M, BLOCK_N)
    offs_m, offs_n = top + tl.arange(0, BLOCK_M)[:, None], left + tl.arange(0, BLOCK_N)[None, :]
    gates, ups = tl.zeros((BLOCK_M, BLOCK_N), tl.float32), tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
    for start in range(0, K, BLOCK_K):
        offs_k = start + tl.arange(0, BLOCK_K)
        x = tl.load(x_ptr + offs_m * K + offs_k[None, :], (offs_m < M) & (offs_k[None, :] < K), other=0.0)
        offs, inside = offs_n * K + offs_k[:, None], (offs_n < N) & (offs_k[:, None] < K)
        gates = tl.dot(x, tl.load(gate_ptr + offs, inside, other=0.0), gates)
        ups = tl.dot(x, tl.load(up_ptr + offs, inside, other=0.0), ups)
    offs, inside = offs_m * N + offs_n, (offs_m < M) & (offs_n < N)
    if gates_ptr is not None:
        tl.store(gates_ptr + offs, gates, inside)
        tl.store(ups_ptr + offs, ups, inside)
    tl.store(out_ptr + offs, swiglu(gates, ups), inside)


def forward(x, gate, up, saves):
    (M, K), N = x.shape, len(gate)
    outs = [x.new_empty(M, N) if is_needed else None for is_needed in (True, saves, saves)]
    tensors, grid = [each.contiguous() for each in (x, gate, up)], (triton.cdiv(M, 128) * triton.cdiv(N, 64),)
    project[grid](*tensors, *outs, M, N, K, BLOCK_M=128, BLOCK_N=64, BLOCK_K=64, num_warps=8, num_stages=3)
    return outs


# The backward pass is that of v1.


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
        out, gates, ups = forward(x, gate, up, saves=True)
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
    return forward(x, gate, up, saves=False)[0]
