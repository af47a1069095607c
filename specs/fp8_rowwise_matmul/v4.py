"""A product of float8 matrices in Gluon, where one warpgroup multiplies while the other adds.

Every 128 terms the tensor cores' sum has to be added to a float32 total. In v3 all warps do that at once, and the cores
idle. Here a warp only loads, and two warpgroups take half of a 256 x 128 tile each, at their own pace.
A product with few rows or few tiles takes the narrow kernel of v3.
Traffic: as v3.
"""

import torch
import triton
import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.hopper import mbarrier, tma
from triton.experimental.gluon.nvidia.hopper import TensorDescriptor as GluonDescriptor
from triton.tools.tensor_descriptor import TensorDescriptor

REQUIRES = "sm_90a"

TERMS = gl.constexpr(128)  # that the tensor cores sum by themselves, with 13 bits
ROWS = gl.constexpr(64)  # of one instruction; a tile has four such strips
COLUMNS = gl.constexpr(128)

# With three stages each strip has a buffer for its result; with four, two share one. `skinny` is [columns, stages].
DEFAULT = {"stages": 4, "band": 8, "skinny": [64, 12]}
CONFIGS = [DEFAULT, DEFAULT | {"band": 4, "skinny": [32, 16]}, DEFAULT | {"stages": 3, "skinny": [32, 12]}]

# These have other names in Triton 3.6.
tma_load = getattr(tma, "async_load", None) or tma.async_copy_global_to_shared
tma_store = getattr(tma, "async_store", None) or tma.async_copy_shared_to_global
sync_warps = getattr(gl, "barrier", None) or gl.thread_barrier


@gluon.jit
def tile_corner(tile, M, N, BAND: gl.constexpr):
    """Tiles are numbered down the columns of a band of BAND tile rows, and band after band."""
    band_tiles = BAND * gl.cdiv(N, COLUMNS)
    top = tile // band_tiles * BAND
    height = gl.minimum(gl.cdiv(M, 4 * ROWS) - top, BAND)
    within = tile % band_tiles
    return (top + within % height) * 4 * ROWS, within // height * COLUMNS


@gluon.jit
def load_tiles(a_desc, b_desc, ring, sizes, BAND: gl.constexpr):
    """Load number n goes to slot n % STAGES. Its lap, n // STAGES, is the phase of the slot's barriers."""
    a_strips, b_tiles, full, free = ring
    STAGES: gl.constexpr = b_tiles.shape[0]
    tiles, M, N, K = sizes
    n = 0
    for tile in range(gl.program_id(0), tiles, gl.num_programs(0)):
        top, left = tile_corner(tile, M, N, BAND)
        for start in range(0, K, TERMS):
            slot = n % STAGES
            mbarrier.wait(free.index(slot), (n // STAGES & 1) ^ 1)  # a new barrier has ended the lap before the first
            mbarrier.expect(full.index(slot), (4 * ROWS + COLUMNS) * TERMS)
            tma_load(b_desc, [left, start], full.index(slot), b_tiles.index(slot))
            for strip in gl.static_range(4):
                tma_load(a_desc, [top + strip * ROWS, start], full.index(slot), a_strips.index(4 * slot + strip))
            n += 1


@gluon.jit
def load_scales(scale_ptr, first, size, BLOCK: gl.constexpr, LAYOUT: gl.constexpr):
    offs = first + gl.arange(0, BLOCK, LAYOUT)
    return gl.load(scale_ptr + offs, offs < size)


@gluon.jit
def multiply(a, b, like):
    return hopper.warpgroup_mma_wait(0, deps=[hopper.warpgroup_mma(a, b, like, use_acc=False, is_async=True)])


@gluon.jit
def store_strip(c_desc, buffers, at, values, top, left):
    buffer = buffers.index(at % buffers.shape[0])
    tma.store_wait(buffers.shape[0] - 1)  # for the buffer's last store; only the threads that sent it wait
    sync_warps()
    buffer.store(values.to(gl.bfloat16))
    hopper.fence_async_shared()
    sync_warps()
    tma_store(c_desc, [top, left], buffer)


@gluon.jit
def multiply_strips(scale_a_ptr, scale_b_ptr, c_desc, buffers, ring, sizes, SIDE: gl.constexpr, BAND: gl.constexpr):
    """One warpgroup's two strips of each tile. It has registers for both totals and for one of the cores' sums."""
    SUMS: gl.constexpr = gl.NVMMADistributedLayout(version=[3, 0], warps_per_cta=[4, 1], instr_shape=[16, COLUMNS, 32])
    a_strips, b_tiles, full, free = ring
    STAGES: gl.constexpr = b_tiles.shape[0]
    tiles, M, N, K = sizes
    n = 0
    for tile in range(gl.program_id(0), tiles, gl.num_programs(0)):
        top, left = tile_corner(tile, M, N, BAND)
        top += 2 * SIDE * ROWS
        upper_rows = load_scales(scale_a_ptr, top, M, ROWS, gl.SliceLayout(1, SUMS))
        lower_rows = load_scales(scale_a_ptr, top + ROWS, M, ROWS, gl.SliceLayout(1, SUMS))
        one_a_thread = load_scales(scale_b_ptr, left, N, COLUMNS, gl.BlockedLayout([1], [32], [4], [0]))
        zeros = gl.zeros([ROWS, COLUMNS], gl.float32, SUMS)
        upper, lower = zeros, zeros
        for _ in range(0, K, TERMS):
            slot = n % STAGES
            mbarrier.wait(full.index(slot), n // STAGES & 1)
            b = b_tiles.index(slot).permute((1, 0))
            upper += multiply(a_strips.index(4 * slot + 2 * SIDE), b, zeros)
            sums = multiply(a_strips.index(4 * slot + 2 * SIDE + 1), b, zeros)
            sync_warps()  # one thread arrives for all four warps
            mbarrier.arrive(free.index(slot))
            lower += sums
            n += 1
        columns = gl.convert_layout(one_a_thread, gl.SliceLayout(0, SUMS))[None, :]
        store_strip(c_desc, buffers, 0, upper * upper_rows[:, None] * columns, top, left)
        store_strip(c_desc, buffers, 1, lower * lower_rows[:, None] * columns, top + ROWS, left)
    tma.store_wait(0)


@gluon.jit
def new_barriers(COUNT: gl.constexpr, ARRIVALS: gl.constexpr):
    barriers = gl.allocate_shared_memory(gl.int64, [COUNT, 1], mbarrier.MBarrierLayout())
    for at in gl.static_range(COUNT):
        mbarrier.init(barriers.index(at), ARRIVALS)
    return barriers


@gluon.jit
def new_buffers(desc, SLOTS: gl.constexpr):
    return gl.allocate_shared_memory(desc.dtype, [SLOTS, desc.block_shape[0], desc.block_shape[1]], desc.layout)


@gluon.jit(do_not_specialize=["tiles", "M"])
def fp8_in_turns(
    a_desc, b_desc, scale_a_ptr, scale_b_ptr, c_desc, tiles, M, N, K, STAGES: gl.constexpr, BAND: gl.constexpr
):
    a_strips, b_tiles = new_buffers(a_desc, 4 * STAGES), new_buffers(b_desc, STAGES)
    ring = a_strips, b_tiles, new_barriers(STAGES, 1), new_barriers(STAGES, 2)
    first, second, sizes = new_buffers(c_desc, 5 - STAGES), new_buffers(c_desc, 5 - STAGES), (tiles, M, N, K)
    hopper.fence_async_shared()
    gl.warp_specialize(
        [
            (multiply_strips, (scale_a_ptr, scale_b_ptr, c_desc, first, ring, sizes, 0, BAND)),
            (multiply_strips, (scale_a_ptr, scale_b_ptr, c_desc, second, ring, sizes, 1, BAND)),
            (load_tiles, (a_desc, b_desc, ring, sizes, BAND)),
        ],
        worker_num_warps=[4, 1],
        worker_num_regs=[232, 40],
    )


@triton.jit
def fp8_narrow(a_desc, b_desc, scale_a_ptr, scale_b_ptr, c_ptr, M, N, K):
    BLOCK_N: tl.constexpr = b_desc.block_shape[0]
    top, left = tl.program_id(0) * ROWS, tl.program_id(1) * BLOCK_N
    offs_m, offs_n = top + tl.arange(0, ROWS)[:, None], left + tl.arange(0, BLOCK_N)[None, :]
    rows, columns = tl.load(scale_a_ptr + offs_m, offs_m < M), tl.load(scale_b_ptr + offs_n, offs_n < N)
    total = tl.zeros((ROWS, BLOCK_N), tl.float32)
    for start in range(0, K, TERMS):
        total += tl.dot(a_desc.load([top, start]), b_desc.load([left, start]).T)
    tl.store(c_ptr + offs_m * N + offs_n, total * rows * columns, (offs_m < M) & (offs_n < N))


def dense(x):
    """K and N are multiples of 16, so TMA can take any dense operand that begins on 16 bytes."""
    x = x.contiguous()
    return x.clone() if x.data_ptr() % 16 else x


def in_blocks(x, rows, columns):
    layout = gl.NVMMASharedLayout(swizzle_byte_width=128, element_bitwidth=8 * x.itemsize, rank=2)
    return GluonDescriptor(x, list(x.shape), [x.shape[1], 1], [rows.value, columns.value], layout)


def multiply_narrow(a, b, scales, c, block_n, stages):
    (M, K), N = a.shape, len(b)
    a_desc = TensorDescriptor(a, [M, K], [K, 1], [ROWS.value, TERMS.value])
    b_desc = TensorDescriptor(b, [N, K], [K, 1], [block_n, TERMS.value])
    grid = (triton.cdiv(M, ROWS.value), triton.cdiv(N, block_n))
    fp8_narrow[grid](a_desc, b_desc, *scales, c, M, N, K, num_stages=stages)


def solve(a, b, scale_a, scale_b, config=None):
    (M, K), N, config = a.shape, len(b), config or DEFAULT
    a, b, scales = dense(a), dense(b), (scale_a.contiguous(), scale_b.contiguous())
    c = a.new_empty((M, N), dtype=torch.bfloat16)
    sms = torch.cuda.get_device_properties(a.device).multi_processor_count
    tiles = triton.cdiv(M, 4 * ROWS.value) * triton.cdiv(N, COLUMNS.value)
    if ROWS.value >= M:
        multiply_narrow(a, b, scales, c, *config["skinny"])
    elif tiles <= sms // 8:
        multiply_narrow(a, b, scales, c, 64, 6)
    else:
        operands, c_desc = (in_blocks(a, ROWS, TERMS), in_blocks(b, COLUMNS, TERMS)), in_blocks(c, ROWS, COLUMNS)
        grid = (triton.cdiv(tiles, triton.cdiv(tiles, sms)),)
        fp8_in_turns[grid](*operands, *scales, c_desc, tiles, M, N, K, config["stages"], config["band"], num_warps=4)
    return c
