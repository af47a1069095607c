"""A product of float8 matrices with a scale for each row of either, on the float8 tensor cores.

Those keep 13 bits of a sum, so a long one would stop growing. Each step sums 128 terms from zero, and is then added to
a float32 total. Tiles are larger, and are taken in bands that share the L2.
Traffic: as v1 with half as many rows and columns of tiles.
"""

import torch
import triton
import triton.language as tl

REQUIRES = "sm_89"

BAND = tl.constexpr(16)
TERMS = tl.constexpr(128)
BLOCK = 128


@triton.jit
def tile_corner(tile, M, N, BLOCK: tl.constexpr):
    """Tiles are numbered down the columns of a band of BAND tile rows, and band after band."""
    band_tiles = BAND * tl.cdiv(N, BLOCK)
    top = tile // band_tiles * BAND
    height = tl.minimum(tl.cdiv(M, BLOCK) - top, BAND)
    within = tile % band_tiles
    return (top + within % height) * BLOCK, within // height * BLOCK


@triton.jit
def fp8_banded(a_ptr, b_ptr, scale_a_ptr, scale_b_ptr, c_ptr, M, N, K, BLOCK: tl.constexpr):
    top, left = tile_corner(tl.program_id(0), M, N, BLOCK)
    offs_m = top + tl.arange(0, BLOCK)[:, None]
    offs_n = left + tl.arange(0, BLOCK)[None, :]
    total = tl.zeros((BLOCK, BLOCK), tl.float32)
    for start in range(0, K, TERMS):
        offs_k = start + tl.arange(0, TERMS)
        a = tl.load(a_ptr + offs_m * K + offs_k[None, :], (offs_m < M) & (offs_k[None, :] < K), other=0.0)
        b = tl.load(b_ptr + offs_n * K + offs_k[:, None], (offs_n < N) & (offs_k[:, None] < K), other=0.0)
        total += tl.dot(a, b)
    total = total * tl.load(scale_a_ptr + offs_m, offs_m < M) * tl.load(scale_b_ptr + offs_n, offs_n < N)
    tl.store(c_ptr + offs_m * N + offs_n, total, (offs_m < M) & (offs_n < N))


def solve(a, b, scale_a, scale_b):
    (M, K), N = a.shape, b.shape[0]
    inputs = [tensor.contiguous() for tensor in (a, b, scale_a, scale_b)]
    c = a.new_empty((M, N), dtype=torch.bfloat16)
    fp8_banded[(triton.cdiv(M, BLOCK) * triton.cdiv(N, BLOCK),)](*inputs, c, M, N, K, BLOCK, num_warps=8, num_stages=4)
    return c
