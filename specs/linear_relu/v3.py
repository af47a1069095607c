"""relu(x @ weight.T + bias), with one persistent program on each SM, fed by the tensor memory accelerator.

With a short K a tile is soon done, so its edges count: the next tile's loads start while this one is finished, and TMA
stores the result in the background. It goes in halves, which leaves shared memory for a fourth stage. Few rows get
narrow tiles that fill the card. Those, float32, and rows that do not begin on 16 bytes take the kernel of v2.
Traffic: as v2, with half as many columns of tiles.
"""

import torch
import triton
import triton.language as tl
from triton.tools.tensor_descriptor import TensorDescriptor

SKINNY = 32  # rows of x, up to which a tile of 16 rows wastes less than a tall one

# A tile is [rows, columns, terms, warps, stages]. A skinny product takes the `skinny` one and nothing else.
DEFAULT = {"tile": [128, 256, 64, 8, 4], "band": 8, "fused": True, "programs_per_sm": 1, "skinny": [16, 32, 256, 4, 5]}
# Two of these programs fit an SM, and one stores while the other multiplies.
PAIRED = DEFAULT | {"tile": [128, 128, 64, 4, 3], "band": 16, "programs_per_sm": 2}
# For GPUs other than Hopper. It fits 99 KB, and before Hopper Triton turns the descriptors into plain loads.
COMPACT = DEFAULT | {"tile": [128, 128, 32, 4, 4], "skinny": [16, 32, 128, 4, 5]}
CONFIGS = [
    DEFAULT,
    DEFAULT | {"band": 16, "skinny": [16, 32, 128, 4, 9]},
    DEFAULT | {"tile": [128, 256, 64, 8, 3], "skinny": [16, 16, 256, 2, 5]},
    DEFAULT | {"tile": [256, 128, 64, 8, 4], "band": 4, "skinny": [16, 32, 512, 4, 3]},
    DEFAULT | {"fused": False, "skinny": [16, 64, 128, 4, 6]},
    PAIRED | {"skinny": [16, 16, 128, 2, 9]},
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
def linear_relu_tiled(
    x_ptr, w_ptr, bias_ptr, out_ptr, M, N, K, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr
):
    top, left = tile_corner(tl.program_id(0), M, N, BLOCK_M, BLOCK_N, 16)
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


@triton.jit
def linear_relu_persistent(x_desc, w_desc, bias_ptr, out_desc, M, N, K, BAND: tl.constexpr, FUSED: tl.constexpr):
    BLOCK_M: tl.constexpr = x_desc.block_shape[0]
    BLOCK_K: tl.constexpr = x_desc.block_shape[1]
    BLOCK_N: tl.constexpr = w_desc.block_shape[0]
    tiles = tl.cdiv(M, BLOCK_M) * tl.cdiv(N, BLOCK_N)
    for tile in tl.range(tl.program_id(0), tiles, tl.num_programs(0), flatten=FUSED):
        top, left = tile_corner(tile, M, N, BLOCK_M, BLOCK_N, BAND)
        offs_n = left + tl.arange(0, BLOCK_N)
        if not FUSED:  # a fused loop would hold a copy for each stage, and spill
            bias = tl.load(bias_ptr + offs_n, offs_n < N)
        total = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
        for step in range(tl.cdiv(K, BLOCK_K)):
            total = tl.dot(x_desc.load([top, step * BLOCK_K]), w_desc.load([left, step * BLOCK_K]).T, total)
        if FUSED:
            bias = tl.load(bias_ptr + offs_n, offs_n < N)
        total = tl.maximum(total + bias.to(tl.float32)[None, :], 0.0, tl.PropagateNan.ALL)
        first, second = total.to(out_desc.dtype).reshape(BLOCK_M, 2, BLOCK_N // 2).permute(0, 2, 1).split()
        out_desc.store([top, left], first)
        out_desc.store([top, left + BLOCK_N // 2], second)


def count_tiles(out, tile):
    return triton.cdiv(out.shape[0], tile[0]) * triton.cdiv(out.shape[1], tile[1])


def by_pointers(x, weight, bias, out, tile):
    linear_relu_tiled[(count_tiles(out, tile),)](
        x, weight, bias, out, *out.shape, x.shape[1], *tile[:3], num_warps=tile[3], num_stages=tile[4]
    )


def by_tma(x, weight, bias, out, sms, config):
    (M, K), N = x.shape, weight.shape[0]
    block_m, block_n, block_k, warps, stages = config["tile"]
    x_desc = TensorDescriptor(x, [M, K], [K, 1], [block_m, block_k])
    w_desc = TensorDescriptor(weight, [N, K], [K, 1], [block_n, block_k])
    out_desc = TensorDescriptor(out, [M, N], [N, 1], [block_m, block_n // 2])
    tiles = count_tiles(out, config["tile"])
    waves = triton.cdiv(tiles, sms * config["programs_per_sm"])
    linear_relu_persistent[(triton.cdiv(tiles, waves),)](
        x_desc, w_desc, bias, out_desc, M, N, K, config["band"], config["fused"], num_warps=warps, num_stages=stages
    )


def default_config(out, sms):
    """The largest tile that keeps most of the card at work."""
    if torch.cuda.get_device_capability(out.device) != (9, 0):
        return COMPACT
    filling = [config for config in (DEFAULT, PAIRED) if count_tiles(out, config["tile"]) > sms // 2]
    return filling[0] if filling else DEFAULT | {"tile": [64, 64, 128, 4, 4]}


def solve(x, weight, bias, config=None):
    (M, K), N = x.shape, weight.shape[0]
    x, weight, bias, out = x.contiguous(), weight.contiguous(), bias.contiguous(), x.new_empty(M, N)
    sms = torch.cuda.get_device_properties(x.device).multi_processor_count
    config = config or default_config(out, sms)
    if x.dtype == torch.float32:
        by_pointers(x, weight, bias, out, [64, 64, 32, 4, 3])
    elif K % 8 or N % 8 or x.data_ptr() % 16 or weight.data_ptr() % 16:
        by_pointers(x, weight, bias, out, [16, 64, 64, 4, 3] if M <= SKINNY else [128, 128, 64, 8, 3])
    elif M <= SKINNY:
        by_pointers(x, weight, bias, out, config["skinny"])
    else:
        by_tma(x, weight, bias, out, sms, config)
    return out
