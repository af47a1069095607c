"""A product of float8 matrices with a scale for each row of either, by persistent programs that TMA feeds.

A tile of 256 x 128 loads a quarter less for each product than v2's. It has too few registers for both a float32 total
and the tensor cores' own sum, so its upper and lower halves are multiplied one after the other.
A product with few rows is bound by reading b, and gets tiles narrow enough to fill the card.
K and N are multiples of 16, so TMA can take any operand that begins on 16 bytes; others are copied.
Traffic: as v2 with half as many rows of tiles.
"""

import torch
import triton
import triton.language as tl
from triton.tools.tensor_descriptor import TensorDescriptor

REQUIRES = "sm_89"

TERMS = tl.constexpr(128)  # that the tensor cores sum by themselves, with 13 bits
SKINNY = 64  # rows of a, up to which they fit one instruction

# A tile is [rows, columns, warps, stages]. A skinny product takes [columns, stages] from `skinny` and nothing else.
DEFAULT = {"tile": [256, 128, 8, 4], "band": 8, "schedule": "fused", "skinny": [32, 8]}
# Two of these programs fit an SM, and one adds while the other multiplies.
PAIRED = {"tile": [128, 128, 4, 3], "band": 16, "schedule": "single", "skinny": [16, 8]}
COMPACT = PAIRED | {"tile": [128, 64, 4, 3], "skinny": [32, 6]}  # for GPUs other than Hopper: it fits 99 KB
CONFIGS = [
    DEFAULT,
    DEFAULT | {"band": 16, "skinny": [32, 12]},
    DEFAULT | {"schedule": "nested", "skinny": [32, 16]},
    DEFAULT | {"schedule": "single", "skinny": [64, 12]},
    PAIRED,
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
def load_scales(scale_ptr, first, size, BLOCK: tl.constexpr):
    offs = first + tl.arange(0, BLOCK)
    return tl.load(scale_ptr + offs, offs < size)


@triton.jit
def scales_of_halves(scale_a_ptr, scale_b_ptr, top, left, M, N, HALF: tl.constexpr, BLOCK_N: tl.constexpr):
    upper, lower = load_scales(scale_a_ptr, top, M, HALF), load_scales(scale_a_ptr, top + HALF, M, HALF)
    return upper[:, None], lower[:, None], load_scales(scale_b_ptr, left, N, BLOCK_N)[None, :]


@triton.jit
def multiply_tile(
    a_desc, b_desc, scale_a_ptr, scale_b_ptr, c_desc, tile, M, N, K, BAND: tl.constexpr, FUSED: tl.constexpr
):
    HALF: tl.constexpr = c_desc.block_shape[0]
    BLOCK_N: tl.constexpr = c_desc.block_shape[1]
    top, left = tile_corner(tile, M, N, 2 * HALF, BLOCK_N, BAND)
    if not FUSED:  # a fused loop would hold a copy for each stage, and spill
        upper_rows, lower_rows, columns = scales_of_halves(scale_a_ptr, scale_b_ptr, top, left, M, N, HALF, BLOCK_N)
    upper = tl.zeros((HALF, BLOCK_N), tl.float32)
    lower = tl.zeros((HALF, BLOCK_N), tl.float32)
    for step in range(tl.cdiv(K, TERMS)):
        a_upper = a_desc.load([top, step * TERMS])
        a_lower = a_desc.load([top + HALF, step * TERMS])
        b = b_desc.load([left, step * TERMS]).T
        upper += tl.dot(a_upper, b)
        lower += tl.dot(a_lower, b)
    if FUSED:
        upper_rows, lower_rows, columns = scales_of_halves(scale_a_ptr, scale_b_ptr, top, left, M, N, HALF, BLOCK_N)
    c_desc.store([top, left], (upper * upper_rows * columns).to(tl.bfloat16))
    c_desc.store([top + HALF, left], (lower * lower_rows * columns).to(tl.bfloat16))


@triton.jit
def fp8_tma(a_desc, b_desc, scale_a_ptr, scale_b_ptr, c_desc, M, N, K, BAND: tl.constexpr, SCHEDULE: tl.constexpr):
    """A program takes a `single` tile, or many in a loop that is `nested` around the one over K or `fused` with it."""
    FUSED: tl.constexpr = SCHEDULE == "fused"
    if SCHEDULE == "single":
        multiply_tile(a_desc, b_desc, scale_a_ptr, scale_b_ptr, c_desc, tl.program_id(0), M, N, K, BAND, FUSED)
    else:
        tiles = tl.cdiv(M, 2 * c_desc.block_shape[0]) * tl.cdiv(N, c_desc.block_shape[1])
        for tile in tl.range(tl.program_id(0), tiles, tl.num_programs(0), flatten=FUSED):
            multiply_tile(a_desc, b_desc, scale_a_ptr, scale_b_ptr, c_desc, tile, M, N, K, BAND, FUSED)


@triton.jit
def fp8_narrow(a_desc, b_desc, scale_a_ptr, scale_b_ptr, c_ptr, M, N, K):
    BLOCK_M: tl.constexpr = a_desc.block_shape[0]
    BLOCK_N: tl.constexpr = b_desc.block_shape[0]
    top, left = tl.program_id(0) * BLOCK_M, tl.program_id(1) * BLOCK_N
    rows, columns = load_scales(scale_a_ptr, top, M, BLOCK_M), load_scales(scale_b_ptr, left, N, BLOCK_N)
    total = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
    for start in range(0, K, TERMS):
        total += tl.dot(a_desc.load([top, start]), b_desc.load([left, start]).T)
    offs_m, offs_n = top + tl.arange(0, BLOCK_M)[:, None], left + tl.arange(0, BLOCK_N)[None, :]
    tl.store(c_ptr + offs_m * N + offs_n, total * rows[:, None] * columns[None, :], (offs_m < M) & (offs_n < N))


def in_rows(x, rows):
    """A descriptor of an operand, for tiles of that many rows."""
    x = x.contiguous()
    return TensorDescriptor(x.clone() if x.data_ptr() % 16 else x, x.shape, [x.shape[1], 1], [rows, TERMS.value])


def count_tiles(c, tile):
    return triton.cdiv(c.shape[0], tile[0]) * triton.cdiv(c.shape[1], tile[1])


def multiply_in_halves(a, b, scales, c, sms, config):
    (M, K), N = a.shape, b.shape[0]
    block_m, block_n, warps, stages = config["tile"]
    operands = in_rows(a, block_m // 2), in_rows(b, block_n)
    c_desc = TensorDescriptor(c, [M, N], [N, 1], [block_m // 2, block_n])
    tiles = count_tiles(c, config["tile"])
    waves = 1 if config["schedule"] == "single" else triton.cdiv(tiles, sms)
    fp8_tma[(triton.cdiv(tiles, waves),)](
        *operands, *scales, c_desc, M, N, K, config["band"], config["schedule"], num_warps=warps, num_stages=stages
    )


def multiply_narrow(a, b, scales, c, block_n, stages):
    (M, K), N = a.shape, b.shape[0]
    grid = (triton.cdiv(M, SKINNY), triton.cdiv(N, block_n))
    fp8_narrow[grid](in_rows(a, SKINNY), in_rows(b, block_n), *scales, c, M, N, K, num_stages=stages)


def solve(a, b, scale_a, scale_b, config=None):
    scales, c = (scale_a.contiguous(), scale_b.contiguous()), a.new_empty((len(a), len(b)), dtype=torch.bfloat16)
    sms = torch.cuda.get_device_properties(a.device).multi_processor_count
    config = config or (None if torch.cuda.get_device_capability(a.device) == (9, 0) else COMPACT)
    filling = [choice for choice in (DEFAULT, PAIRED) if count_tiles(c, choice["tile"]) > sms // 2]
    if len(a) <= SKINNY:
        multiply_narrow(a, b, scales, c, *(config or DEFAULT)["skinny"])
    elif config or filling:
        multiply_in_halves(a, b, scales, c, sms, config or filling[0])
    else:
        multiply_narrow(a, b, scales, c, 64, 6)
    return c
