"""relu(x @ weight.T + bias) in Gluon, where a tile is stored while the next one is multiplied.

In v3 the tensor cores idle from a tile's last product until both halves have left the registers. Here a warp only
loads, and two warpgroups take 64 rows each. A finished tile is rounded at once, which halves its registers, and waits
in them until the next tile is under way. Few rows, tiles or terms, float32 and rows that do not begin on 16 bytes take
the kernel of v2.
Traffic: as v3.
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

ROWS = gl.constexpr(64)  # of one warpgroup; a tile has twice as many
COLUMNS = gl.constexpr(256)
TERMS = gl.constexpr(64)
STAGES = gl.constexpr(4)
BAND = gl.constexpr(8)
SKINNY = 32  # rows of x, up to which a tile of 16 rows wastes less than a tall one

# These have other names in Triton 3.6.
tma_load = getattr(tma, "async_load", None) or tma.async_copy_global_to_shared
tma_store = getattr(tma, "async_store", None) or tma.async_copy_shared_to_global
sync_warps = getattr(gl, "barrier", None) or gl.thread_barrier


@triton.jit
def tile_corner(tile, M, N, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr):
    """Tiles are numbered down the columns of a band of BAND tile rows, and band after band."""
    band_tiles = BAND * tl.cdiv(N, BLOCK_N)
    top = tile // band_tiles * BAND
    height = tl.minimum(tl.cdiv(M, BLOCK_M) - top, BAND)
    within = tile % band_tiles
    return (top + within % height) * BLOCK_M, within // height * BLOCK_N


@triton.jit
def linear_relu_tiled(
    x_ptr, w_ptr, bias_ptr, out_ptr, M, N, K, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr
):
    top, left = tile_corner(tl.program_id(0), M, N, BLOCK_M, BLOCK_N)
    offs_m = top + tl.arange(0, BLOCK_M)[:, None]
    offs_n = left + tl.arange(0, BLOCK_N)[None, :]
    bias = tl.load(bias_ptr + offs_n, offs_n < N)
    total = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
    for start in range(0, K, BLOCK_K):
        offs_k = start + tl.arange(0, BLOCK_K)
        x = tl.load(x_ptr + offs_m * K + offs_k[None, :], (offs_m < M) & (offs_k[None, :] < K), other=0.0)
        w = tl.load(w_ptr + offs_n * K + offs_k[:, None], (offs_n < N) & (offs_k[:, None] < K), other=0.0)
        total = tl.dot(x, w, total, input_precision="ieee")
    total = tl.maximum(total + bias.to(tl.float32), 0.0, tl.PropagateNan.ALL)
    tl.store(out_ptr + offs_m * N + offs_n, total, (offs_m < M) & (offs_n < N))


@gluon.jit
def load_tiles(x_desc, w_desc, ring, sizes):
    """Load number n goes to slot n % STAGES. Its lap, n // STAGES, is the phase of the slot's barriers."""
    x_tiles, w_tiles, full, free = ring
    tiles, M, N, K = sizes
    n = 0
    for tile in range(gl.program_id(0), tiles, gl.num_programs(0)):
        top, left = tile_corner(tile, M, N, 2 * ROWS, COLUMNS)
        for start in range(0, K, TERMS):
            slot = n % STAGES
            mbarrier.wait(free.index(slot), (n // STAGES & 1) ^ 1)  # a new barrier has ended the lap before the first
            mbarrier.expect(full.index(slot), x_desc.block_type.nbytes + w_desc.block_type.nbytes)
            tma_load(x_desc, [top, start], full.index(slot), x_tiles.index(slot))
            tma_load(w_desc, [left, start], full.index(slot), w_tiles.index(slot))
            n += 1


@gluon.jit
def rounded_relu(total, dtype: gl.constexpr):
    """One instruction rounds two values and applies the ReLU. It keeps NaN."""
    if dtype == gl.bfloat16:
        out = gl.inline_asm_elementwise("cvt.rn.relu.bf16x2.f32 $0, $2, $1;", "=r,f,f", [total], gl.bfloat16, True, 2)
    else:
        out = gl.inline_asm_elementwise("cvt.rn.relu.f16x2.f32 $0, $2, $1;", "=r,f,f", [total], gl.float16, True, 2)
    return out


@gluon.jit
def halves(values):
    return gl.split(values.reshape(ROWS, 2, COLUMNS // 2).permute(0, 2, 1))


@gluon.jit
def store_half(out_desc, buffer, values, top, left):
    tma.store_wait(0)  # for the buffer's last store; only the threads that sent it wait
    sync_warps()
    buffer.store(values)
    hopper.fence_async_shared()
    sync_warps()
    tma_store(out_desc, [top, left], buffer)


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
def multiply_rows(bias_ptr, out_desc, buffer, ring, sizes, SIDE: gl.constexpr):
    """One warpgroup's rows of each tile. While it rounds a tile, the other has the tensor cores.

    All else is done while a product of its own runs. Between two products, the stores cost 5% at K = 1024 on an H200.
    """
    SUMS: gl.constexpr = gl.NVMMADistributedLayout(version=[3, 0], warps_per_cta=[4, 1], instr_shape=[16, COLUMNS, 16])
    tiles, M, N, K = sizes
    steps = gl.cdiv(K, TERMS)  # two or more
    first, second = halves(gl.zeros([ROWS, COLUMNS], out_desc.dtype, SUMS))
    n, done_top, done_left = 0, 0, 0
    for tile in range(gl.program_id(0), tiles, gl.num_programs(0)):
        running = start_product(ring, n, gl.zeros([ROWS, COLUMNS], gl.float32, SUMS), SIDE, False)
        top, left = tile_corner(tile, M, N, 2 * ROWS, COLUMNS)
        offs_n = left + gl.arange(0, COLUMNS, gl.BlockedLayout([1], [32], [4], [0]))
        two_a_thread = gl.load(bias_ptr + offs_n, offs_n < N)
        total = finish_product(ring, n, running)
        for step in range(1, steps):
            running = start_product(ring, n + step, total, SIDE, True)
            if (n > 0) & (step == gl.minimum(1 + 2 * SIDE, steps - 1)):
                store_half(out_desc, buffer, first, done_top, done_left)
            if (n > 0) & (step == gl.minimum(8 + 2 * SIDE, steps - 1)):
                store_half(out_desc, buffer, second, done_top, done_left + COLUMNS // 2)
            total = finish_product(ring, n + step, running)
        bias = gl.convert_layout(two_a_thread.to(gl.float32), gl.SliceLayout(0, SUMS))[None, :]
        first, second = halves(rounded_relu(total + bias, out_desc.dtype))
        n, done_top, done_left = n + steps, top + SIDE * ROWS, left
    store_half(out_desc, buffer, first, done_top, done_left)
    store_half(out_desc, buffer, second, done_top, done_left + COLUMNS // 2)
    tma.store_wait(0)


@gluon.jit
def new_barriers(ARRIVALS: gl.constexpr):
    barriers = gl.allocate_shared_memory(gl.int64, [STAGES, 1], mbarrier.MBarrierLayout())
    for at in gl.static_range(STAGES):
        mbarrier.init(barriers.index(at), ARRIVALS)
    return barriers


@gluon.jit
def new_buffers(desc, SLOTS: gl.constexpr):
    return gl.allocate_shared_memory(desc.dtype, [SLOTS, desc.block_shape[0], desc.block_shape[1]], desc.layout)


@gluon.jit(do_not_specialize=["tiles", "M", "N", "K"], do_not_specialize_on_alignment=["bias_ptr"])
def linear_relu_deferred(x_desc, w_desc, bias_ptr, out_desc, tiles, M, N, K):
    ring = new_buffers(x_desc, STAGES), new_buffers(w_desc, STAGES), new_barriers(1), new_barriers(2)
    upper, lower, sizes = new_buffers(out_desc, 1).index(0), new_buffers(out_desc, 1).index(0), (tiles, M, N, K)
    hopper.fence_async_shared()
    gl.warp_specialize(
        [
            (multiply_rows, (bias_ptr, out_desc, upper, ring, sizes, 0)),
            (multiply_rows, (bias_ptr, out_desc, lower, ring, sizes, 1)),
            (load_tiles, (x_desc, w_desc, ring, sizes)),
        ],
        worker_num_warps=[4, 1],
        worker_num_regs=[232, 40],
    )


def count_tiles(out, rows, columns):
    return triton.cdiv(out.shape[0], rows) * triton.cdiv(out.shape[1], columns)


def by_pointers(x, weight, bias, out, tile, warps, stages):
    linear_relu_tiled[(count_tiles(out, *tile[:2]),)](
        x, weight, bias, out, *out.shape, x.shape[1], *tile, num_warps=warps, num_stages=stages
    )


def in_blocks(x, rows, columns):
    layout = gl.NVMMASharedLayout(swizzle_byte_width=128, element_bitwidth=16, rank=2)
    return TensorDescriptor(x, list(x.shape), [x.shape[1], 1], [rows.value, columns.value], layout)


def solve(x, weight, bias):
    (M, K), N = x.shape, weight.shape[0]
    x, weight, bias, out = x.contiguous(), weight.contiguous(), bias.contiguous(), x.new_empty(M, N)
    sms = torch.cuda.get_device_properties(x.device).multi_processor_count
    tiles = count_tiles(out, 2 * ROWS.value, COLUMNS.value)
    is_aligned = K % 8 == 0 and N % 8 == 0 and x.data_ptr() % 16 == 0 and weight.data_ptr() % 16 == 0
    if x.dtype == torch.float32:
        by_pointers(x, weight, bias, out, [64, 64, 32], 4, 3)
    elif M <= SKINNY:
        by_pointers(x, weight, bias, out, [16, 32, 256 if is_aligned else 64], 4, 5)
    elif tiles <= sms // 8 or TERMS.value >= K or not is_aligned:
        by_pointers(x, weight, bias, out, [64, 64, 64], 4, 3)
    else:
        operands = in_blocks(x, 2 * ROWS, TERMS), in_blocks(weight, COLUMNS, TERMS)
        grid = (triton.cdiv(tiles, triton.cdiv(tiles, sms)),)
        linear_relu_deferred[grid](*operands, bias, in_blocks(out, ROWS, COLUMNS // 2), tiles, M, N, K, num_warps=4)
    return out
