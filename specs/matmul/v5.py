"""a @ b, with loads issued a step earlier, square waves of tiles, and one launch for a skinny product.

v4 asks for a tile two steps before it is needed, which leaves little slack once the operands outgrow the L2. Storing
the result in halves frees the shared memory for a fourth stage. The tiles are shared out evenly, often to 128 programs,
so that a wave covers one patch of the result, which bands of 16 make square. A product with few rows gets tiles
narrow enough to fill the card, which spares the planes and the launch that adds them.
A b whose columns are dense, as in `weight.t()`, is read in place.
Traffic: as v4, but a wave of large tiles reads a fifth less from beyond the L2.
"""

import torch
import triton
import triton.language as tl
from triton.tools.tensor_descriptor import TensorDescriptor

REQUIRES = "sm_90"

SKINNY = 32  # rows of a, up to which a tile of 16 or 32 rows wastes less than a tall one
SHORTEST_SLICE = 256  # a multiple of every BLOCK_K

# A tile is [rows, columns, terms, stages]. `skinny` lacks the rows and is for products that have few: through TMA if
# `slices` is 0, else through pointers with K in that many parts. The other keys are for all other products.
TILES = [128, 256, 64, 4], [128, 128, 64, 5], [64, 128, 128, 4], [64, 64, 128, 6], [64, 32, 256, 4]
DEFAULT = {"tile": TILES[0], "band": 16, "schedule": "fused", "skinny": [64, 128, 8], "slices": 0}
COMPACT = DEFAULT | {"tile": [128, 128, 32, 4], "skinny": [64, 64, 6]}  # for GPUs other than Hopper: it fits 99 KB
CONFIGS = [
    DEFAULT,
    DEFAULT | {"band": 8, "skinny": [64, 256, 5]},
    DEFAULT | {"band": 32, "skinny": [64, 64, 12]},
    DEFAULT | {"tile": [256, 128, 64, 4], "band": 8, "skinny": [32, 256, 4]},
    DEFAULT | {"tile": [128, 256, 32, 8], "skinny": [64, 256, 4], "slices": 1},
    DEFAULT | {"schedule": "nested", "skinny": [64, 128, 7], "slices": 1},
    DEFAULT | {"schedule": "single", "skinny": [128, 128, 5], "slices": 2},
    DEFAULT | {"tile": [256, 128, 64, 4], "band": 8, "schedule": "single", "skinny": [256, 64, 5], "slices": 4},
]


@triton.jit
def tile_corner(tile, M, N, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BAND: tl.constexpr):
    """Tiles are numbered down the columns of a band of BAND tile rows, and band after band."""
    band_tiles = BAND * tl.cdiv(N, BLOCK_N)
    top = tile // band_tiles * BAND
    height = tl.minimum(tl.cdiv(M, BLOCK_M) - top, BAND)
    within = tile % band_tiles
    return (top + within % height) * BLOCK_M, within // height * BLOCK_N


@triton.jit
def multiply_tile(a_desc, b_desc, c_desc, tile, M, N, K, BAND: tl.constexpr, BY_COLUMNS: tl.constexpr):
    BLOCK_M: tl.constexpr = a_desc.block_shape[0]
    BLOCK_K: tl.constexpr = a_desc.block_shape[1]
    HALF: tl.constexpr = c_desc.block_shape[1]
    top, left = tile_corner(tile, M, N, BLOCK_M, 2 * HALF, BAND)
    total = tl.zeros((BLOCK_M, 2 * HALF), tl.float32)
    for step in range(tl.cdiv(K, BLOCK_K)):
        a = a_desc.load([top, step * BLOCK_K])
        b = b_desc.load([left, step * BLOCK_K]).T if BY_COLUMNS else b_desc.load([step * BLOCK_K, left])
        total = tl.dot(a, b, total)
    first, second = total.to(c_desc.dtype).reshape(BLOCK_M, 2, HALF).permute(0, 2, 1).split()
    c_desc.store([top, left], first)
    c_desc.store([top, left + HALF], second)


@triton.jit
def matmul_tma(a_desc, b_desc, c_desc, M, N, K, BAND: tl.constexpr, BY_COLUMNS: tl.constexpr, SCHEDULE: tl.constexpr):
    """A program takes a `single` tile, or many in a loop that is `nested` around the one over K or `fused` with it."""
    if SCHEDULE == "single":
        multiply_tile(a_desc, b_desc, c_desc, tl.program_id(0), M, N, K, BAND, BY_COLUMNS)
    else:
        tiles = tl.cdiv(M, c_desc.block_shape[0]) * tl.cdiv(N, 2 * c_desc.block_shape[1])
        for tile in tl.range(tl.program_id(0), tiles, tl.num_programs(0), flatten=SCHEDULE == "fused"):
            multiply_tile(a_desc, b_desc, c_desc, tile, M, N, K, BAND, BY_COLUMNS)


@triton.jit
def matmul_slice(
    a_ptr,
    b_ptr,
    c_ptr,
    M,
    N,
    K,
    span,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
    BY_COLUMNS: tl.constexpr,
):
    """Sums `span` terms of one tile, into the plane of c that belongs to this slice of K."""
    top, left = tile_corner(tl.program_id(0), M, N, BLOCK_M, BLOCK_N, 8)
    offs_m = top + tl.arange(0, BLOCK_M)[:, None]
    offs_n = left + tl.arange(0, BLOCK_N)[None, :]
    first = tl.program_id(1) * span
    total = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
    for start in range(first, tl.minimum(first + span, K), BLOCK_K):
        offs_k = start + tl.arange(0, BLOCK_K)
        offs_b = offs_n * K + offs_k[:, None] if BY_COLUMNS else offs_k[:, None] * N + offs_n
        a = tl.load(a_ptr + offs_m * K + offs_k[None, :], (offs_m < M) & (offs_k[None, :] < K), other=0.0)
        b = tl.load(b_ptr + offs_b, (offs_k[:, None] < K) & (offs_n < N), other=0.0)
        total = tl.dot(a, b, total, input_precision="ieee")
    tl.store(c_ptr + (tl.program_id(1) * M + offs_m) * N + offs_n, total, (offs_m < M) & (offs_n < N))


@triton.jit
def add_planes(planes_ptr, c_ptr, size, planes, BLOCK: tl.constexpr):
    offs = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    total = tl.zeros((BLOCK,), tl.float32)
    for plane in range(planes):
        total += tl.load(planes_ptr + plane * size + offs, offs < size)
    tl.store(c_ptr + offs, total, offs < size)


def count_tiles(c, tile):
    return triton.cdiv(c.shape[0], tile[0]) * triton.cdiv(c.shape[1], tile[1])


def warps_for(tile):
    return 8 if tile[0] * tile[1] >= 128 * 128 else 4


def multiply_by_tma(a, b, c, sms, tile, band, schedule):
    (M, K), N, by_columns = a.shape, b.shape[1], not b.is_contiguous()
    block_m, block_n, block_k, stages = tile
    a_desc = TensorDescriptor(a, [M, K], [K, 1], [block_m, block_k])
    if by_columns:
        b_desc = TensorDescriptor(b, [N, K], [K, 1], [block_n, block_k])
    else:
        b_desc = TensorDescriptor(b, [K, N], [N, 1], [block_k, block_n])
    c_desc = TensorDescriptor(c, [M, N], [N, 1], [block_m, block_n // 2])
    tiles = count_tiles(c, tile)
    waves = 1 if schedule == "single" else triton.cdiv(tiles, sms)
    matmul_tma[(triton.cdiv(tiles, waves),)](
        a_desc, b_desc, c_desc, M, N, K, band, by_columns, schedule, num_warps=warps_for(tile), num_stages=stages
    )


def multiply_in_slices(a, b, c, tile, wanted):
    (M, K), N, by_columns = a.shape, b.shape[1], not b.is_contiguous()
    span = triton.cdiv(K, wanted * SHORTEST_SLICE) * SHORTEST_SLICE
    slices = triton.cdiv(K, span)
    planes = c if slices == 1 else a.new_empty((slices, M, N), dtype=torch.float32)
    matmul_slice[(count_tiles(c, tile), slices)](
        a, b, planes, M, N, K, span, *tile[:3], by_columns, num_warps=warps_for(tile), num_stages=tile[3]
    )
    if slices > 1:
        add_planes[(triton.cdiv(M * N, 512),)](planes, c, M * N, slices, BLOCK=512)


def default_config(c, K, sms):
    """The largest tile that keeps most of the card at work. A long sum into a few narrow tiles is split."""
    M, N = c.shape
    if torch.cuda.get_device_capability(c.device) != (9, 0):
        return COMPACT
    if M > SKINNY:
        filling = [tile for tile in TILES if tile[0] < 2 * M and count_tiles(c, tile) > sms // 2]
        return DEFAULT | {"tile": filling[0] if filling else TILES[-1]}
    if triton.cdiv(N, 64) > sms:
        return DEFAULT | {"skinny": [64, 128, 6]}  # so that two programs fit an SM
    narrow_tiles = triton.cdiv(N, 32)
    if narrow_tiles > sms:
        return DEFAULT
    is_split = 2 * narrow_tiles <= sms and K > 4 * SHORTEST_SLICE
    return DEFAULT | {"skinny": [32, 256, 4], "slices": sms // narrow_tiles if is_split else 0}


def solve(a, b, config=None):
    (M, K), N = a.shape, b.shape[1]
    a, b, c = a.contiguous(), b if b.t().is_contiguous() else b.contiguous(), a.new_empty(M, N)
    sms = torch.cuda.get_device_properties(a.device).multi_processor_count
    config = config or default_config(c, K, sms)
    aligned = K % 8 == 0 and N % 8 == 0 and a.data_ptr() % 16 == 0 and b.data_ptr() % 16 == 0
    if a.dtype == torch.float32 or not aligned:
        # Exact float32 products run outside the tensor cores, from registers, and need a smaller tile.
        tile = [64, 64, 32, 3] if a.dtype == torch.float32 else [16, 128, 64, 5] if M <= SKINNY else [128, 128, 64, 3]
        multiply_in_slices(a, b, c, tile, max(2 * sms // count_tiles(c, tile), 1))
    elif M > SKINNY:
        multiply_by_tma(a, b, c, sms, config["tile"], config["band"], config["schedule"])
    elif config["slices"]:
        multiply_in_slices(a, b, c, [triton.cdiv(M, 16) * 16, *config["skinny"]], config["slices"])
    else:
        multiply_by_tma(a, b, c, sms, [triton.cdiv(M, 16) * 16, *config["skinny"]], 1, "single")
    return c
