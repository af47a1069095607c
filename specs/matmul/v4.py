"""a @ b, with one persistent program on each SM, fed by the tensor memory accelerator.

TMA computes the addresses and handles the edges, which frees the registers for a 128 x 256 tile. With the two
loops fused, the next tile's loads start while this one is being stored. TMA needs rows that begin on 16 bytes;
other shapes, skinny ones and float32 take the path of v3.
Traffic: as v3, with half as many columns of tiles.
"""

import torch
import triton
import triton.language as tl
from triton.tools.tensor_descriptor import TensorDescriptor

REQUIRES = "sm_90"

BAND = tl.constexpr(8)
SKINNY = 32  # rows of a, up to which a tile of 16 rows wastes less than a tall one
SHORTEST_SLICE = 256  # a multiple of every BLOCK_K
TILE, COMPACT = (128, 256, 64), (128, 128, 32)  # the second fits the 99 KB of an RTX card


@triton.jit
def tile_corner(tile, M, N, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr):
    """Tiles are numbered down the columns of a band of BAND tile rows, and band after band."""
    band_tiles = BAND * tl.cdiv(N, BLOCK_N)
    top = tile // band_tiles * BAND
    height = tl.minimum(tl.cdiv(M, BLOCK_M) - top, BAND)
    within = tile % band_tiles
    return (top + within % height) * BLOCK_M, within // height * BLOCK_N


@triton.jit
def matmul_persistent(a_desc, b_desc, c_desc, M, N, K, SMS: tl.constexpr):
    BLOCK_M: tl.constexpr = a_desc.block_shape[0]
    BLOCK_K: tl.constexpr = b_desc.block_shape[0]
    BLOCK_N: tl.constexpr = b_desc.block_shape[1]
    for tile in tl.range(tl.program_id(0), tl.cdiv(M, BLOCK_M) * tl.cdiv(N, BLOCK_N), SMS, flatten=True):
        top, left = tile_corner(tile, M, N, BLOCK_M, BLOCK_N)
        total = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
        for step in range(tl.cdiv(K, BLOCK_K)):
            total = tl.dot(a_desc.load([top, step * BLOCK_K]), b_desc.load([step * BLOCK_K, left]), total)
        c_desc.store([top, left], total.to(c_desc.dtype))


@triton.jit
def matmul_slice(
    a_ptr, b_ptr, c_ptr, M, N, K, span, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr
):
    """Sums `span` terms of one tile, into the plane of c that belongs to this slice of K."""
    top, left = tile_corner(tl.program_id(0), M, N, BLOCK_M, BLOCK_N)
    offs_m = top + tl.arange(0, BLOCK_M)[:, None]
    offs_n = left + tl.arange(0, BLOCK_N)[None, :]
    first = tl.program_id(1) * span
    total = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
    for start in range(first, tl.minimum(first + span, K), BLOCK_K):
        offs_k = start + tl.arange(0, BLOCK_K)
        a = tl.load(a_ptr + offs_m * K + offs_k[None, :], (offs_m < M) & (offs_k[None, :] < K), other=0.0)
        b = tl.load(b_ptr + offs_k[:, None] * N + offs_n, (offs_k[:, None] < K) & (offs_n < N), other=0.0)
        total = tl.dot(a, b, total, input_precision="ieee")
    tl.store(c_ptr + (tl.program_id(1) * M + offs_m) * N + offs_n, total, (offs_m < M) & (offs_n < N))


@triton.jit
def add_planes(planes_ptr, c_ptr, size, planes, BLOCK: tl.constexpr):
    offs = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    total = tl.zeros((BLOCK,), tl.float32)
    for plane in range(planes):
        total += tl.load(planes_ptr + plane * size + offs, offs < size)
    tl.store(c_ptr + offs, total, offs < size)


def multiply_in_slices(a, b, c, sms):
    (M, K), N = a.shape, b.shape[1]
    if a.dtype == torch.float32:
        block_m, block_n, block_k, warps, stages = 64, 64, 32, 4, 3
    elif M <= SKINNY:
        block_m, block_n, block_k, warps, stages = 16, 128, 64, 4, 5
    else:
        block_m, block_n, block_k, warps, stages = 128, 128, 64, 8, 3
    tiles = triton.cdiv(M, block_m) * triton.cdiv(N, block_n)
    wanted = max(2 * sms // tiles, 1)
    span = triton.cdiv(K, wanted * SHORTEST_SLICE) * SHORTEST_SLICE
    slices = triton.cdiv(K, span)
    planes = c if slices == 1 else a.new_empty((slices, M, N), dtype=torch.float32)
    matmul_slice[(tiles, slices)](
        a, b, planes, M, N, K, span, block_m, block_n, block_k, num_warps=warps, num_stages=stages
    )
    if slices > 1:
        add_planes[(triton.cdiv(M * N, 512),)](planes, c, M * N, slices, BLOCK=512)


def solve(a, b):
    (M, K), N = a.shape, b.shape[1]
    a, b, c = a.contiguous(), b.contiguous(), a.new_empty(M, N)
    sms = torch.cuda.get_device_properties(a.device).multi_processor_count
    aligned = K % 8 == 0 and N % 8 == 0 and a.data_ptr() % 16 == 0 and b.data_ptr() % 16 == 0
    if a.dtype == torch.float32 or M <= SKINNY or not aligned:
        multiply_in_slices(a, b, c, sms)
        return c
    tile_m, tile_n, tile_k = COMPACT if torch.cuda.get_device_capability(a.device)[0] == 12 else TILE
    a_desc = TensorDescriptor(a, [M, K], [K, 1], [tile_m, tile_k])
    b_desc = TensorDescriptor(b, [K, N], [N, 1], [tile_k, tile_n])
    c_desc = TensorDescriptor(c, [M, N], [N, 1], [tile_m, tile_n])
    tiles = triton.cdiv(M, tile_m) * triton.cdiv(N, tile_n)
    matmul_persistent[(min(sms, tiles),)](a_desc, b_desc, c_desc, M, N, K, sms, num_warps=8, num_stages=3)
    return c
