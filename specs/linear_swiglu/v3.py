"""Both products and SwiGLU in persistent programs, fed by TMA.

Tiles are twice as wide as in v2. The loop over them is not flattened, which took 1.24x as long on an H200.
Fewer tiles than SMs, and rows that do not begin on 16 bytes, take the path of v1.
Traffic: as v2.
"""

import torch
import triton
import triton.language as tl
from triton.tools.tensor_descriptor import TensorDescriptor

BLOCK = 1024
BAND = tl.constexpr(16)
SIDE = 128  # of a tile


@triton.jit
def swiglu(gates, ups):
    """The tensor cores may be waiting, so it takes eight instructions where tl.sigmoid would make it nineteen."""
    root = tl.rsqrt(1 + tl.exp2(gates * -1.4426950408889634))
    return gates * root * root * ups


@triton.jit
def activate(gates_ptr, ups_ptr, out_ptr, count, BLOCK: tl.constexpr):
    offs = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    gates, ups = tl.load(gates_ptr + offs, offs < count), tl.load(ups_ptr + offs, offs < count)
    tl.store(out_ptr + offs, swiglu(gates.to(tl.float32), ups), offs < count)


@triton.jit
def tile_corner(tile, M, N, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr):
    """Tiles are numbered down the columns of a band of BAND tile rows, and band after band."""
    band_tiles = BAND * tl.cdiv(N, BLOCK_N)
    top = tile // band_tiles * BAND
    height = tl.minimum(tl.cdiv(M, BLOCK_M) - top, BAND)
    within = tile % band_tiles
    return (top + within % height) * BLOCK_M, within // height * BLOCK_N


@triton.jit
def project(x_desc, gate_desc, up_desc, out_desc, gates_desc, ups_desc, tiles, M, N, K):
    SIDE: tl.constexpr = x_desc.block_shape[0]
    BLOCK_K: tl.constexpr = x_desc.block_shape[1]
    for tile in range(tl.program_id(0), tiles, tl.num_programs(0)):
        top, left = tile_corner(tile, M, N, SIDE, SIDE)
        gates, ups = tl.zeros((SIDE, SIDE), tl.float32), tl.zeros((SIDE, SIDE), tl.float32)
        for start in range(0, K, BLOCK_K):
            x = x_desc.load([top, start])
            gates = tl.dot(x, gate_desc.load([left, start]).T, gates)
            ups = tl.dot(x, up_desc.load([left, start]).T, ups)
        if gates_desc is not None:
            gates_desc.store([top, left], gates.to(out_desc.dtype))
            ups_desc.store([top, left], ups.to(out_desc.dtype))
        out_desc.store([top, left], swiglu(gates, ups).to(out_desc.dtype))


def by_cublas(x, gate, up):
    gates, ups, out = torch.mm(x, gate.T), torch.mm(x, up.T), x.new_empty(len(x), len(gate))
    activate[(triton.cdiv(out.numel(), BLOCK),)](gates, ups, out, out.numel(), BLOCK)
    return out, gates, ups


def in_blocks(x, columns):
    return None if x is None else TensorDescriptor(x, list(x.shape), [x.shape[1], 1], [SIDE, columns])


def forward(x, gate, up, saves):
    (M, K), N, tensors = x.shape, len(gate), [each.contiguous() for each in (x, gate, up)]
    sms = torch.cuda.get_device_properties(x.device).multi_processor_count
    tiles = triton.cdiv(M, SIDE) * triton.cdiv(N, SIDE)
    if tiles < sms or K % 8 or N % 8 or any(each.data_ptr() % 16 for each in tensors):
        return by_cublas(*tensors)
    outs = [x.new_empty(M, N) if is_needed else None for is_needed in (True, saves, saves)]
    is_hopper = torch.cuda.get_device_capability(x.device) == (9, 0)
    block_k, stages = (64, 4) if is_hopper else (32, 3)  # the second fits 99 KB
    descs = *(in_blocks(each, block_k) for each in tensors), *(in_blocks(each, SIDE) for each in outs)
    project[(triton.cdiv(tiles, triton.cdiv(tiles, sms)),)](*descs, tiles, M, N, K, num_warps=8, num_stages=stages)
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
