"""x[rows of g] @ weights[g] for each group g, in tiles that TMA feeds.

The programs work out no addresses and no masks for their loads: TMA loads rows past a group's end too, and they are not
stored. Tiles of 128 x 128 with three stages are small enough for two programs to an SM. Eight ragged groups of 256 rows
at N = K = 1600 take 22.0 us so on an H200, against 27.5 in one wave of tiles with 320 columns.
Float32, and rows that do not begin on 16 bytes, take the path of v2.
Traffic: as v2.
"""

import torch
import triton
import triton.language as tl
from triton.tools.tensor_descriptor import TensorDescriptor

FEW_ROWS = 16  # in the mean group, up to which a tall tile would be nearly empty

TALL = {"block_m": 128, "block_n": 128, "block_k": 64, "warps": 4, "stages": 3}
SHORT = {"block_m": 64, "block_n": 64, "block_k": 128, "warps": 4, "stages": 3}
CONFIGS = [
    TALL,
    TALL | {"block_n": 256, "warps": 8, "stages": 4},
    TALL | {"block_m": 64, "stages": 4},
    SHORT,
    SHORT | {"block_n": 32},
]


@triton.jit
def find_rows(ends_ptr, tile, G, BLOCK_M: tl.constexpr, BLOCK_G: tl.constexpr):
    """The group of that row of tiles, its first row, and the group's end. Past the last tile, both rows are 0."""
    groups = tl.arange(0, BLOCK_G)
    ends = tl.load(ends_ptr + groups, groups < G, other=0)
    starts = tl.load(ends_ptr + groups - 1, (groups > 0) & (groups < G), other=0)
    tiles = tl.cdiv(ends - starts, BLOCK_M)
    within = tile - (tl.cumsum(tiles, 0) - tiles)
    owns = (within >= 0) & (within < tiles)
    top = tl.sum(tl.where(owns, starts + within * BLOCK_M, 0))
    return tl.sum(tl.where(owns, groups, 0)), top, tl.sum(tl.where(owns, ends, 0))


@triton.jit
def multiply_tile(
    x_ptr, w_ptr, ends_ptr, out_ptr, G, N, K, stride_xm, stride_xk, stride_wg, stride_wk, stride_wn,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr, BLOCK_G: tl.constexpr,
):  # fmt: skip
    across = tl.cdiv(N, BLOCK_N)
    group, top, end = find_rows(ends_ptr, tl.program_id(0) // across, G, BLOCK_M, BLOCK_G)
    if top < end:
        offs_m = top.to(tl.int64) + tl.arange(0, BLOCK_M)[:, None]
        offs_n = tl.program_id(0) % across * BLOCK_N + tl.arange(0, BLOCK_N)[None, :]
        x_rows = x_ptr + offs_m * stride_xm
        w_columns = w_ptr + group.to(tl.int64) * stride_wg + offs_n.to(tl.int64) * stride_wn
        total = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
        for first in range(0, K, BLOCK_K):
            offs_k = first + tl.arange(0, BLOCK_K)
            inside, far_k = offs_k < K, offs_k.to(tl.int64)
            x = tl.load(x_rows + far_k[None, :] * stride_xk, (offs_m < end) & inside[None, :], other=0.0)
            w = tl.load(w_columns + far_k[:, None] * stride_wk, inside[:, None] & (offs_n < N), other=0.0)
            total = tl.dot(x, w, total, input_precision="ieee")
        tl.store(out_ptr + offs_m * N + offs_n, total, (offs_m < end) & (offs_n < N))


def most_tiles(rows, G, block_m):
    """How many rows of tiles the worst split takes: every group ends in a tile of one row."""
    return min((rows + G * (block_m - 1)) // block_m, rows)


def multiply_by_pointers(x, weights, ends, out):
    (G, K, N), rows = weights.shape, x.shape[0]
    if x.dtype == torch.float32:  # exact products run outside the tensor cores, from registers
        block_m, block_n, block_k, warps = 32, 64, 32, 4
    elif rows <= FEW_ROWS * G:
        block_m, block_n, block_k, warps = 16, 64, 64, 4
    else:
        block_m, block_n, block_k, warps = 128, 128, 64, 8
    block_g = max(triton.next_power_of_2(G), 32)
    multiply_tile[(most_tiles(rows, G, block_m) * triton.cdiv(N, block_n),)](
        x, weights, ends, out, G, N, K, *x.stride(), *weights.stride(), block_m, block_n, block_k, block_g,
        num_warps=warps,
    )  # fmt: skip


@triton.jit
def multiply_fed_tile(x_desc, w_desc, ends_ptr, out_ptr, G, N, K, BLOCK_G: tl.constexpr):
    BLOCK_M: tl.constexpr = x_desc.block_shape[0]
    BLOCK_K: tl.constexpr = x_desc.block_shape[1]
    BLOCK_N: tl.constexpr = w_desc.block_shape[2]
    across = tl.cdiv(N, BLOCK_N)
    group, top, end = find_rows(ends_ptr, tl.program_id(0) // across, G, BLOCK_M, BLOCK_G)
    if top < end:
        left = tl.program_id(0) % across * BLOCK_N
        total = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
        for first in range(0, K, BLOCK_K):
            x = x_desc.load([top, first])
            w = w_desc.load([group, first, left]).reshape(BLOCK_K, BLOCK_N)
            total = tl.dot(x, w, total)
        offs_m = top + tl.arange(0, BLOCK_M)[:, None]
        offs_n = left + tl.arange(0, BLOCK_N)[None, :]
        tl.store(out_ptr + offs_m.to(tl.int64) * N + offs_n, total, (offs_m < end) & (offs_n < N))


def suits_tma(tensor):
    *outer, inner = tensor.stride()
    is_aligned = tensor.data_ptr() % 16 == 0 and all(stride > 0 and stride % 8 == 0 for stride in outer)
    return tensor.element_size() == 2 and inner == 1 and is_aligned


def solve(x, weights, ends, config=None):
    (G, K, N), rows = weights.shape, x.shape[0]
    ends, out = ends.contiguous(), x.new_empty(rows, N)
    if not (suits_tma(x) and suits_tma(weights)):
        multiply_by_pointers(x, weights, ends, out)
        return out
    config = config or (SHORT if rows <= 2 * FEW_ROWS * G else TALL)
    block_m, block_n, block_k = config["block_m"], config["block_n"], config["block_k"]
    x_desc = TensorDescriptor.from_tensor(x, [block_m, block_k])
    w_desc = TensorDescriptor.from_tensor(weights, [1, block_k, block_n])
    multiply_fed_tile[(most_tiles(rows, G, block_m) * triton.cdiv(N, block_n),)](
        x_desc, w_desc, ends, out, G, N, K, max(triton.next_power_of_2(G), 32),
        num_warps=config["warps"], num_stages=config["stages"],
    )  # fmt: skip
    return out
