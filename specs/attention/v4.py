"""Attention in Gluon, with the softmax running beside the products.

In v3 the tensor cores idle while a program takes its softmax. Here one persistent program on each SM has a warp that
only loads, and two warpgroups of 64 queries each. A warpgroup starts this step's scores and the last step's weighted
values together, and takes the softmax while the second product runs. The two also take turns at starting their
products, so that one's softmax falls into the other's turn. With `causal` a program takes a long and a short tile in a
row, which evens out the work. Exact float32 products miss the tensor cores, and heads of over 128 channels do not fit
beside their scores. Both take the kernel of v1.
Traffic: as v3.
"""

import math

import torch
import triton
import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.hopper import mbarrier, tma
from triton.experimental.gluon.nvidia.hopper import TensorDescriptor

REQUIRES = "sm_90a"

CONFIGS = [{"in_turns": True}, {"in_turns": False}]

ROWS = gl.constexpr(64)  # of a warpgroup
BLOCK = gl.constexpr(128)  # the queries of a tile, and the keys of a step
LOG2_E = gl.constexpr(math.log2(math.e))

# These have other names in Triton 3.6.
tma_load = getattr(tma, "async_load", None) or tma.async_copy_global_to_shared
tma_store = getattr(tma, "async_store", None) or tma.async_copy_shared_to_global
sync_warps = getattr(gl, "barrier", None) or gl.thread_barrier


@gluon.constexpr_function
def swizzled(rank):
    return gl.NVMMASharedLayout(swizzle_byte_width=128, element_bitwidth=16, rank=rank)


@gluon.constexpr_function
def accumulator(columns):
    return gl.NVMMADistributedLayout(version=[3, 0], warps_per_cta=[4, 1], instr_shape=[16, columns, 16])


@gluon.jit
def new_barriers(COUNT: gl.constexpr, ARRIVALS: gl.constexpr):
    barriers = gl.allocate_shared_memory(gl.int64, [COUNT, 1], mbarrier.MBarrierLayout())
    for at in gl.static_range(COUNT):
        mbarrier.init(barriers.index(at), ARRIVALS)
    return barriers


@gluon.jit
def new_buffers(desc, SLOTS: gl.constexpr):
    return gl.allocate_shared_memory(desc.dtype, [SLOTS, desc.block_shape[2], desc.block_shape[3]], swizzled(2))


@gluon.jit
def new_ring(desc, SLOTS: gl.constexpr, READERS: gl.constexpr):
    """Load number n goes to slot n % SLOTS. Its lap, n // SLOTS, is the phase of the slot's barriers: full and free."""
    return new_buffers(desc, SLOTS), new_barriers(SLOTS, 1), new_barriers(SLOTS, READERS)


@gluon.jit
def fill(ring, n, desc, b, h, start):
    buffers, full, free = ring
    slot, lap = n % buffers.shape[0], n // buffers.shape[0]
    mbarrier.wait(free.index(slot), (lap & 1) ^ 1)  # a new barrier counts as having ended the lap before the first
    mbarrier.expect(full.index(slot), desc.block_type.nbytes)
    tma_load(desc, [b, h, start, 0], full.index(slot), buffers.index(slot))


@gluon.jit
def take(ring, n):
    buffers, full, _ = ring
    slot, lap = n % buffers.shape[0], n // buffers.shape[0]
    mbarrier.wait(full.index(slot), lap & 1)
    return buffers.index(slot)


@gluon.jit
def arrive(barrier):
    sync_warps()  # one thread arrives for all four warps
    mbarrier.arrive(barrier)


@gluon.jit
def release(ring, n):
    buffers, _, free = ring
    arrive(free.index(n % buffers.shape[0]))


@gluon.jit
def next_tile(tile, run):
    """The programs take turns at runs of that many tiles."""
    return tile + 1 + gl.where((tile + 1) % run == 0, (gl.num_programs(0) - 1) * run, 0)


@gluon.jit
def place_of(tile, H, T, S, CAUSAL: gl.constexpr):
    """Its batch, head, first query and steps. A head's tiles go last, first, second to last, second and so on."""
    tiles, steps = gl.cdiv(T, BLOCK), gl.cdiv(S, BLOCK)
    head, within = tile // tiles, tile % tiles
    row = gl.where(within % 2 == 0, tiles - 1 - within // 2, within // 2)
    return head // H, head % H, row * BLOCK, gl.minimum(row + 1, steps) if CAUSAL else steps


@gluon.jit
def load_tiles(descs, rings, work, group, CAUSAL: gl.constexpr):
    """Loads in the order of use. Keys go from the last to the first, so that only the first step needs a mask."""
    q_desc, k_desc, v_desc = descs
    q_ring, k_ring, v_ring = rings
    tiles, run, H, T, S, _ = work
    tile, queries, n = gl.program_id(0) * run, 0, 0
    while tile < tiles:
        b, h, top, steps = place_of(tile, H, T, S, CAUSAL)
        fill(k_ring, n, k_desc, b, h // group, (steps - 1) * BLOCK)
        fill(q_ring, queries, q_desc, b, h, top)
        fill(q_ring, queries + 1, q_desc, b, h, top + ROWS)
        for step in range(1, steps):
            fill(k_ring, n + step, k_desc, b, h // group, (steps - 1 - step) * BLOCK)
            fill(v_ring, n + step - 1, v_desc, b, h // group, (steps - step) * BLOCK)
        fill(v_ring, n + steps - 1, v_desc, b, h // group, 0)
        tile, queries, n = next_tile(tile, run), queries + 2, n + steps


@gluon.jit
def start_scores(q, k_ring, turns, n, SIDE: gl.constexpr, IN_TURNS: gl.constexpr):
    k = take(k_ring, n)
    if IN_TURNS:
        mbarrier.wait(turns.index(SIDE), (n & 1) ^ (1 - SIDE))  # side 0 has the first turn without waiting
    unused = gl.zeros([ROWS, BLOCK], gl.float32, accumulator(BLOCK))
    return hopper.warpgroup_mma(q, k.permute((1, 0)), unused, use_acc=False, is_async=True)


@gluon.jit
def start_values(weights, v_ring, n, total):
    return hopper.warpgroup_mma(weights, take(v_ring, n), total, is_async=True)


@gluon.jit
def as_operand(weights, dtype: gl.constexpr, D: gl.constexpr):
    return gl.convert_layout(weights.to(dtype), gl.DotOperandLayout(0, accumulator(D), 2), assert_trivial=True)


@gluon.jit
def scale_rows(total, factors):
    return total * gl.convert_layout(factors, gl.SliceLayout(1, total.type.layout), assert_trivial=True)[:, None]


@gluon.jit
def store_rows(desc, buffer, rows, b, h, start):
    tma.store_wait(0)  # for the tile before; only the threads that sent it wait
    sync_warps()
    buffer.store(rows.to(desc.dtype))
    hopper.fence_async_shared()
    sync_warps()
    tma_store(desc, [b, h, start, 0], buffer)


@gluon.jit
def attend_rows(out_desc, outs, rings, turns, work, SIDE: gl.constexpr, CAUSAL: gl.constexpr, IN_TURNS: gl.constexpr):
    """One warpgroup's half of each tile."""
    D: gl.constexpr = out_desc.block_shape[3]
    q_ring, k_ring, v_ring = rings
    tiles, run, H, T, S, rate = work
    tile, queries, n = gl.program_id(0) * run, SIDE, 0
    while tile < tiles:
        b, h, top, steps = place_of(tile, H, T, S, CAUSAL)
        q = take(q_ring, queries)
        scoring = start_scores(q, k_ring, turns, n, SIDE, IN_TURNS)
        if IN_TURNS:
            arrive(turns.index(1 - SIDE))
        scores = hopper.warpgroup_mma_wait(0, deps=[scoring])
        release(k_ring, n)

        offs_m = top + SIDE * ROWS + gl.arange(0, ROWS, gl.SliceLayout(1, accumulator(BLOCK)))[:, None]
        offs_n = (steps - 1) * BLOCK + gl.arange(0, BLOCK, gl.SliceLayout(0, accumulator(BLOCK)))[None, :]
        seen = offs_n <= gl.minimum(offs_m, S - 1) if CAUSAL else offs_n < S
        scores = gl.where(seen, scores, float("-inf"))
        peak = gl.max(scores, 1)
        scores = gl.exp2((scores - peak[:, None]) * rate)
        mass, weights = gl.sum(scores, 1), as_operand(scores, out_desc.dtype, D)
        total = gl.zeros([ROWS, D], gl.float32, accumulator(D))

        for step in range(n + 1, n + steps):
            scoring = start_scores(q, k_ring, turns, step, SIDE, IN_TURNS)
            adding = start_values(weights, v_ring, step - 1, total)
            if IN_TURNS:
                arrive(turns.index(1 - SIDE))
            scores = hopper.warpgroup_mma_wait(1, deps=[scoring])  # products end in order
            release(k_ring, step)
            higher = gl.maximum(peak, gl.max(scores, 1))
            scores = gl.exp2((scores - higher[:, None]) * rate)
            fade = gl.exp2((peak - higher) * rate)
            peak, mass = higher, mass * fade + gl.sum(scores, 1)
            take(v_ring, step - 1)  # passes at once, but its branch keeps ptxas from moving the next wait up
            total = hopper.warpgroup_mma_wait(0, deps=[adding])
            release(v_ring, step - 1)
            total, weights = scale_rows(total, fade), as_operand(scores, out_desc.dtype, D)

        adding = start_values(weights, v_ring, n + steps - 1, total)
        release(q_ring, queries)
        total = hopper.warpgroup_mma_wait(0, deps=[adding])
        release(v_ring, n + steps - 1)
        store_rows(out_desc, outs.index(SIDE), scale_rows(total, 1 / mass), b, h, top + SIDE * ROWS)
        tile, queries, n = next_tile(tile, run), queries + 2, n + steps
    tma.store_wait(0)


@gluon.jit(do_not_specialize=["tiles", "run", "H", "T", "S", "group"])
def attend(
    q_desc, k_desc, v_desc, out_desc, tiles, run, H, T, S, group, scale, CAUSAL: gl.constexpr, IN_TURNS: gl.constexpr
):
    STAGES: gl.constexpr = 256 // q_desc.block_shape[3]  # 128 KiB of keys and values
    rings = new_ring(q_desc, 2, 1), new_ring(k_desc, STAGES, 2), new_ring(v_desc, STAGES, 2)
    outs, turns, work = new_buffers(out_desc, 2), new_barriers(2, 1), (tiles, run, H, T, S, LOG2_E * scale)
    hopper.fence_async_shared()
    gl.warp_specialize(
        [
            (attend_rows, (out_desc, outs, rings, turns, work, 0, CAUSAL, IN_TURNS)),
            (attend_rows, (out_desc, outs, rings, turns, work, 1, CAUSAL, IN_TURNS)),
            (load_tiles, ((q_desc, k_desc, v_desc), rings, work, group, CAUSAL)),
        ],
        worker_num_warps=[4, 1],
        worker_num_regs=[232, 40],
    )


@triton.jit
def load_rows(ptr, head, offs, S, D, BLOCK_D: tl.constexpr):
    offs_d = tl.arange(0, BLOCK_D)
    return tl.load(ptr + head * S * D + (offs[:, None] * D + offs_d), (offs[:, None] < S) & (offs_d < D), other=0.0)


@triton.jit(do_not_specialize=["T", "S", "group"])
def attend_plainly(
    q_ptr, k_ptr, v_ptr, out_ptr, T, S, D, group, scale, CAUSAL: tl.constexpr, TILE: tl.constexpr, BLOCK_D: tl.constexpr
):
    tiles = tl.cdiv(T, TILE)
    head = (tl.program_id(0) // tiles).to(tl.int64)
    top = tl.program_id(0) % tiles * TILE
    offs_m, offs_d = top + tl.arange(0, TILE), tl.arange(0, BLOCK_D)
    q = load_rows(q_ptr, head, offs_m, T, D, BLOCK_D)

    peak = tl.full((TILE,), float("-inf"), tl.float32)
    mass = tl.zeros((TILE,), tl.float32)
    total = tl.zeros((TILE, BLOCK_D), tl.float32)
    for start in range(0, tl.minimum(top + 1, S) if CAUSAL else S, TILE):
        offs_n = start + tl.arange(0, TILE)
        k = load_rows(k_ptr, head // group, offs_n, S, D, BLOCK_D)
        v = load_rows(v_ptr, head // group, offs_n, S, D, BLOCK_D)
        seen = offs_n[None, :] <= tl.minimum(offs_m, S - 1)[:, None] if CAUSAL else offs_n[None, :] < S
        scores = tl.where(seen, tl.dot(q, k.T, input_precision="ieee"), float("-inf"))
        higher = tl.maximum(peak, tl.max(scores, 1))
        weights = tl.exp((scores - higher[:, None]) * scale)
        fade = tl.exp((peak - higher) * scale)
        peak, mass = higher, mass * fade + tl.sum(weights, 1)
        total = tl.dot(weights.to(v.dtype), v, total * fade[:, None], input_precision="ieee")
    inside = (offs_m[:, None] < T) & (offs_d < D)
    tl.store(out_ptr + head * T * D + (offs_m[:, None] * D + offs_d), total / mass[:, None], inside)


def tiles_of(x, rows):
    *outer, inner = x.stride()
    if inner != 1 or x.data_ptr() % 16 or any(not stride or stride * x.itemsize % 16 for stride in outer):
        x = x.new_empty(x.shape).copy_(x)
    block = [1, 1, rows.value, triton.next_power_of_2(x.shape[3])]
    return TensorDescriptor(x, list(x.shape), list(x.stride()), block, swizzled(4))


def solve(q, k, v, causal, config=None):
    (B, H, T, D), (_, G, S, _) = q.shape, k.shape
    out, rest = q.new_empty(q.shape), (H // G, D**-0.5, causal)
    if q.dtype == torch.float32 or D > 128:
        inputs = [x.contiguous() for x in (q, k, v)]
        tile, warps, stages = (32, 8, 1) if q.dtype == torch.float32 else (64, 4, 2)
        attend_plainly[(B * H * triton.cdiv(T, tile),)](
            *inputs, out, T, S, D, *rest, tile, triton.next_power_of_2(D), num_warps=warps, num_stages=stages
        )
        return out
    sms = torch.cuda.get_device_properties(q.device).multi_processor_count
    tiles = B * H * triton.cdiv(T, BLOCK.value)
    run = 2 if causal and tiles > sms else 1
    descs = tiles_of(q, ROWS), tiles_of(k, BLOCK), tiles_of(v, BLOCK), tiles_of(out, ROWS)
    in_turns = (config or CONFIGS[0])["in_turns"]
    attend[(min(triton.cdiv(tiles, run), sms),)](*descs, tiles, run, H, T, S, *rest, in_turns, num_warps=4)
    return out
