"""Both projections as one wide product in Gluon, whose SwiGLU waits until the next tile is under way.

The tiles of the two weights lie side by side in shared memory, so the tensor cores read x once for both. A warp only
loads, and two warpgroups take 64 rows each. A finished tile is rounded at once, as torch rounds the projections, which
halves its registers. What v3 hands to cuBLAS, and a K below 512, goes there too.
Traffic: as v2.
"""

import torch
import triton
import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.hopper import mbarrier, tma
from triton.experimental.gluon.nvidia.hopper import TensorDescriptor

REQUIRES = "sm_90a"

BLOCK = 1024
ROWS = gl.constexpr(64)  # of one warpgroup; a tile has twice as many
COLUMNS = gl.constexpr(128)  # of each projection
QUARTER = gl.constexpr(32)
TERMS = gl.constexpr(64)
FEWEST_STEPS = gl.constexpr(8)  # one for each quarter of each warpgroup
STAGES = gl.constexpr(4)
BAND = gl.constexpr(16)

# These have other names in Triton 3.6.
tma_load = getattr(tma, "async_load", None) or tma.async_copy_global_to_shared
tma_store = getattr(tma, "async_store", None) or tma.async_copy_shared_to_global
sync_warps = getattr(gl, "barrier", None) or gl.thread_barrier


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


@gluon.jit
def load_tiles(x_desc, gate_desc, up_desc, ring, sizes):
    """Load number n goes to slot n % STAGES. Its lap, n // STAGES, is the phase of the slot's barriers."""
    x_tiles, w_tiles, full, free = ring
    tiles, M, N, K = sizes
    n = 0
    for tile in range(gl.program_id(0), tiles, gl.num_programs(0)):
        top, left = tile_corner(tile, M, N, 2 * ROWS, COLUMNS)
        for start in range(0, K, TERMS):
            slot = n % STAGES
            mbarrier.wait(free.index(slot), (n // STAGES & 1) ^ 1)  # a new barrier has ended the lap before the first
            mbarrier.expect(full.index(slot), x_desc.block_type.nbytes + 2 * gate_desc.block_type.nbytes)
            tma_load(x_desc, [top, start], full.index(slot), x_tiles.index(slot))
            tma_load(gate_desc, [left, start], full.index(slot), w_tiles.index(slot).slice(0, COLUMNS))
            tma_load(up_desc, [left, start], full.index(slot), w_tiles.index(slot).slice(COLUMNS, COLUMNS))
            n += 1


@gluon.jit
def halves(values):
    return gl.split(values.reshape(ROWS, 2, values.shape[1] // 2).permute(0, 2, 1))


@gluon.jit
def quarters(values):
    left, right = halves(values)
    return halves(left) + halves(right)


@gluon.jit
def store_quarter(descs, buffers, gates, ups, top, left):
    """`descs` are for the result, and for the projections if they are saved."""
    values = swiglu(gates.to(gl.float32), ups).to(gates.dtype), gates, ups
    tma.store_wait(0)  # for the buffers' last stores; only the threads that sent them wait
    sync_warps()
    for at in gl.static_range(len(descs)):
        buffers.index(at).store(values[at])
    hopper.fence_async_shared()
    sync_warps()
    for at in gl.static_range(len(descs)):
        tma_store(descs[at], [top, left], buffers.index(at))


@gluon.jit
def start_product(ring, n, total, SIDE: gl.constexpr, ADDS: gl.constexpr):
    x_tiles, w_tiles, full, _ = ring
    mbarrier.wait(full.index(n % STAGES), n // STAGES & 1)
    x, w = x_tiles.index(n % STAGES).slice(SIDE * ROWS, ROWS), w_tiles.index(n % STAGES).permute((1, 0))
    return hopper.warpgroup_mma(x, w, total, use_acc=ADDS, is_async=True)


@gluon.jit
def finish_product(ring, n, running):
    _, _, _, free = ring
    total = hopper.warpgroup_mma_wait(0, deps=[running])
    sync_warps()  # one thread arrives for all four warps
    mbarrier.arrive(free.index(n % STAGES))
    return total


@gluon.jit
def multiply_rows(descs, buffers, ring, sizes, SIDE: gl.constexpr):
    """One warpgroup's rows of each tile. The two take turns to store a quarter of the last tile, while products run."""
    SUMS: gl.constexpr = gl.NVMMADistributedLayout([3, 0], warps_per_cta=[4, 1], instr_shape=[16, 2 * COLUMNS, 16])
    tiles, M, N, K = sizes
    gates, ups = halves(gl.zeros([ROWS, 2 * COLUMNS], buffers.dtype, SUMS))
    n, top, left, steps = 0, 0, 0, gl.cdiv(K, TERMS)
    for tile in range(gl.program_id(0), tiles, gl.num_programs(0)):
        total = gl.zeros([ROWS, 2 * COLUMNS], gl.float32, SUMS)
        for step in gl.static_range(FEWEST_STEPS):
            running = start_product(ring, n + step, total, SIDE, step > 0)
            if step % 2 == SIDE:  # noqa: SIM102 - this one is settled by the compiler
                if n > 0:
                    parts = quarters(gates)[step // 2], quarters(ups)[step // 2]
                    store_quarter(descs, buffers, *parts, top, left + step // 2 * QUARTER)
            total = finish_product(ring, n + step, running)
        for later in range(n + FEWEST_STEPS, n + steps):
            total = finish_product(ring, later, start_product(ring, later, total, SIDE, True))
        gates, ups = halves(total.to(buffers.dtype))
        top, left = tile_corner(tile, M, N, 2 * ROWS, COLUMNS)
        n, top = n + steps, top + SIDE * ROWS
    for at in gl.static_range(4):
        store_quarter(descs, buffers, quarters(gates)[at], quarters(ups)[at], top, left + at * QUARTER)
    tma.store_wait(0)


@gluon.jit
def new_barriers(ARRIVALS: gl.constexpr):
    barriers = gl.allocate_shared_memory(gl.int64, [STAGES, 1], mbarrier.MBarrierLayout())
    for at in gl.static_range(STAGES):
        mbarrier.init(barriers.index(at), ARRIVALS)
    return barriers


@gluon.jit(do_not_specialize=["tiles", "M", "N", "K"])
def project(x_desc, gate_desc, up_desc, out_desc, gates_desc, ups_desc, tiles, M, N, K):
    x_tiles = gl.allocate_shared_memory(x_desc.dtype, [STAGES, 2 * ROWS, TERMS], x_desc.layout)
    w_tiles = gl.allocate_shared_memory(x_desc.dtype, [STAGES, 2 * COLUMNS, TERMS], gate_desc.layout)
    upper = gl.allocate_shared_memory(x_desc.dtype, [3, ROWS, QUARTER], out_desc.layout)
    lower = gl.allocate_shared_memory(x_desc.dtype, [3, ROWS, QUARTER], out_desc.layout)
    ring, sizes = (x_tiles, w_tiles, new_barriers(1), new_barriers(2)), (tiles, M, N, K)
    descs = (out_desc,) if gates_desc is None else (out_desc, gates_desc, ups_desc)
    hopper.fence_async_shared()
    gl.warp_specialize(
        [
            (multiply_rows, (descs, upper, ring, sizes, 0)),
            (multiply_rows, (descs, lower, ring, sizes, 1)),
            (load_tiles, (x_desc, gate_desc, up_desc, ring, sizes)),
        ],
        worker_num_warps=[4, 1],
        worker_num_regs=[232, 40],
    )


def by_cublas(x, gate, up):
    gates, ups, out = torch.mm(x, gate.T), torch.mm(x, up.T), x.new_empty(len(x), len(gate))
    activate[(triton.cdiv(out.numel(), BLOCK),)](gates, ups, out, out.numel(), BLOCK)
    return out, gates, ups


def in_blocks(x, rows, columns):
    layout = gl.NVMMASharedLayout(swizzle_byte_width=2 * columns.value, element_bitwidth=16, rank=2)
    return (
        None if x is None else TensorDescriptor(x, list(x.shape), [x.shape[1], 1], [rows.value, columns.value], layout)
    )


def forward(x, gate, up, saves):
    (M, K), N, tensors = x.shape, len(gate), [each.contiguous() for each in (x, gate, up)]
    sms = torch.cuda.get_device_properties(x.device).multi_processor_count
    tiles = triton.cdiv(M, 2 * ROWS.value) * triton.cdiv(N, COLUMNS.value)
    if (
        FEWEST_STEPS.value * TERMS.value > K
        or tiles < sms
        or K % 8
        or N % 8
        or any(each.data_ptr() % 16 for each in tensors)
    ):
        return by_cublas(*tensors)
    outs = [x.new_empty(M, N) if is_needed else None for is_needed in (True, saves, saves)]
    operands = in_blocks(tensors[0], 2 * ROWS, TERMS), *(in_blocks(each, COLUMNS, TERMS) for each in tensors[1:])
    grid = (triton.cdiv(tiles, triton.cdiv(tiles, sms)),)
    project[grid](*operands, *(in_blocks(each, ROWS, QUARTER) for each in outs), tiles, M, N, K, num_warps=4)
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
