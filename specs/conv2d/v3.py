"""conv2d as an implicit matrix product, with persistent programs that load boxes of pixels by TMA.

A tile's rows are a box of images x rows x columns, so that a tap is the same box shifted. TMA computes the addresses
and fills in zeros outside the image, which is the padding. Boxes have sides that are powers of two, and reach across
images where that wastes less: 2 x 2 pixels of 32 images tile 14 x 14 exactly. For a stride, x is seen as cells of
stride x stride pixels, and a tap takes the same pixel of each cell. The next tile's loads start while this one is
stored. Float32, few or misaligned channels, and images that are not whole cells take the path of v2.
Traffic: as v2, with tiles up to twice as large.
"""

import torch
import triton
import triton.language as tl
from triton.tools.tensor_descriptor import TensorDescriptor

# A tile is block_m pixels by block_n filters, and `resident` programs share an SM.
CONFIGS = [
    {"block_m": 256, "block_n": 64, "warps": 4, "stages": 4, "resident": 1},
    {"block_m": 256, "block_n": 128, "warps": 8, "stages": 3, "resident": 1},
    {"block_m": 128, "block_n": 256, "warps": 8, "stages": 3, "resident": 1},
    {"block_m": 128, "block_n": 128, "warps": 8, "stages": 5, "resident": 1},
    {"block_m": 64, "block_n": 64, "warps": 4, "stages": 4, "resident": 3},
    {"block_m": 256, "block_n": 64, "warps": 8, "stages": 4, "resident": 1},
    {"block_m": 128, "block_n": 64, "warps": 4, "stages": 4, "resident": 2},
]
# For GPUs other than Hopper. It fits 99 KB, and before Hopper Triton turns the descriptors into plain loads.
COMPACT = {"block_m": 128, "block_n": 64, "warps": 4, "stages": 3, "resident": 1}


@triton.jit(do_not_specialize=["pixels", "H", "W", "R", "P", "Q", "stride", "padding"])
def convolve_by_runs(
    x_ptr, w_ptr, out_ptr, pixels, H, W, C, K, R, run, P, Q, stride, padding,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr,
):  # fmt: skip
    """`run` is S * C, the values under one row of a filter. Places along a row of x count values, not pixels."""
    across = tl.cdiv(K, BLOCK_N)
    offs_m = tl.program_id(0) // across * BLOCK_M + tl.arange(0, BLOCK_M)[:, None]
    offs_n = tl.program_id(0) % across * BLOCK_N + tl.arange(0, BLOCK_N)[None, :]
    top = tl.where(offs_m < pixels, offs_m // Q % P * stride - padding, H)  # a lane without a pixel is below the image
    left = (offs_m % Q * stride - padding) * C
    corners = x_ptr + ((offs_m // Q // P).to(tl.int64) * H + top) * W * C + left
    filters = w_ptr + offs_n * R * run
    pieces = tl.cdiv(run, BLOCK_K)
    total = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
    for step in range(R * pieces):
        r, offs_k = step // pieces, step % pieces * BLOCK_K + tl.arange(0, BLOCK_K)
        row, place = top + r, left + offs_k[None, :]
        inside = (row >= 0) & (row < H) & (place >= 0) & (place < W * C) & (offs_k[None, :] < run)
        x = tl.load(corners + (r * W * C + offs_k[None, :]), inside, other=0.0)
        w = tl.load(filters + (r * run + offs_k[:, None]), (offs_k[:, None] < run) & (offs_n < K), other=0.0)
        total = tl.dot(x, w, total, input_precision="ieee")
    tl.store(out_ptr + offs_m.to(tl.int64) * K + offs_n, total, (offs_m < pixels) & (offs_n < K))


@triton.jit(do_not_specialize=["tiles", "across", "columns", "rows"])
def convolve_by_boxes(
    x_desc, w_desc, out_desc, tiles, across, columns, rows,
    C: tl.constexpr, R: tl.constexpr, S: tl.constexpr, STRIDE: tl.constexpr, PADDING: tl.constexpr,
):  # fmt: skip
    """Tiles are numbered through `across` blocks of filters, then `columns` and `rows` of boxes, then the images."""
    BOX_B: tl.constexpr = out_desc.block_shape[0]
    BOX_P: tl.constexpr = out_desc.block_shape[1]
    BOX_Q: tl.constexpr = out_desc.block_shape[2]
    BLOCK_M: tl.constexpr = BOX_B * BOX_P * BOX_Q
    BLOCK_N: tl.constexpr = w_desc.block_shape[0]
    BLOCK_K: tl.constexpr = w_desc.block_shape[1]
    PIECES: tl.constexpr = C // BLOCK_K
    for tile in tl.range(tl.program_id(0), tiles, tl.num_programs(0), flatten=True):
        box, first = tile // across, tile % across * BLOCK_N
        image, top, left = box // columns // rows * BOX_B, box // columns % rows * BOX_P, box % columns * BOX_Q
        # Transposed: as the left operand, a reshaped box would make a detour through the registers.
        total = tl.zeros((BLOCK_N, BLOCK_M), tl.float32)
        for step in range(R * S * PIECES):
            # The tap's offset plus PADDING cells: it is never negative, so that // and % round down.
            down = step // PIECES // S + PADDING * (STRIDE - 1)
            along = step // PIECES % S + PADDING * (STRIDE - 1)
            row, column = top + down // STRIDE - PADDING, left + along // STRIDE - PADDING
            x = x_desc.load([image, row, down % STRIDE, column, along % STRIDE * C + step % PIECES * BLOCK_K])
            total = tl.dot(w_desc.load([first, step * BLOCK_K]), x.reshape(BLOCK_M, BLOCK_K).T, total)
        out_desc.store([image, top, left, first], total.to(out_desc.dtype).T.reshape(BOX_B, BOX_P, BOX_Q, BLOCK_N))


def launch_runs(x, weight, out, stride, padding):
    (B, H, W, C), (K, R, S, _), (_, P, Q, _) = x.shape, weight.shape, out.shape
    # Exact float32 products, and loads of single values, need the registers that a large tile would take.
    if x.dtype == torch.float32 or C % 16:
        block_m, block_n, block_k, warps = 64, 64, 32, 4
    else:
        block_m, block_n, block_k, warps = (128, 128, 64, 8) if K > 64 else (128, 64, 64, 4)
    convolve_by_runs[(triton.cdiv(B * P * Q, block_m) * triton.cdiv(K, block_n),)](
        x, weight, out, B * P * Q, H, W, C, K, R, S * C, P, Q, stride, padding, block_m, block_n, block_k,
        num_warps=warps,
    )  # fmt: skip


def box_of(pixels, sizes):
    """Doubles the side that then overhangs least, and of equals the innermost."""
    box = [1, 1, 1]
    for _ in range(pixels.bit_length() - 1):
        growth = [(size + -size % (2 * side)) / (size + -size % side) for size, side in zip(sizes, box, strict=True)]
        box[min((2, 1, 0), key=growth.__getitem__)] *= 2
    return box


def default_config(pixels, K, sms):
    """The tile with which the busiest SM loads least."""

    def loads(config):
        height, width = config["block_m"], config["block_n"]
        return triton.cdiv(triton.cdiv(pixels, height) * triton.cdiv(K, width), sms) * (height + width)

    return min(CONFIGS[:5], key=loads)


def launch_boxes(x, weight, out, stride, padding, config):
    K, R, S, C = weight.shape
    if (R, S, stride, padding) == (1, 1, 1, 0):  # no pixel needs a neighbour, so they may as well form one row
        x, out = x.view(1, 1, -1, C), out.view(1, 1, -1, K)
    (B, H, W, _), (_, P, Q, _) = x.shape, out.shape
    sms = torch.cuda.get_device_properties(x.device).multi_processor_count
    is_hopper = torch.cuda.get_device_capability(x.device) == (9, 0)
    config = config or (default_config(B * P * Q, K, sms) if is_hopper else COMPACT)
    block_n, block_k = config["block_n"], min(C & -C, 64)  # it divides C, so no step straddles two taps
    box_b, box_p, box_q = box_of(config["block_m"], (B, P, Q))
    cells = [B, H // stride, stride, W // stride, stride * C]
    cell_strides = [H * W * C, stride * W * C, W * C, stride * C, 1]
    x_desc = TensorDescriptor(x, cells, cell_strides, [box_b, box_p, 1, box_q, block_k])
    w_desc = TensorDescriptor(weight, [K, R * S * C], [R * S * C, 1], [block_n, block_k])
    out_desc = TensorDescriptor(out, [B, P, Q, K], [P * Q * K, Q * K, K, 1], [box_b, box_p, box_q, block_n])
    across, columns, rows = triton.cdiv(K, block_n), triton.cdiv(Q, box_q), triton.cdiv(P, box_p)
    tiles = across * columns * rows * triton.cdiv(B, box_b)
    convolve_by_boxes[(min(tiles, config["resident"] * sms),)](
        x_desc, w_desc, out_desc, tiles, across, columns, rows, C, R, S, stride, padding,
        num_warps=config["warps"], num_stages=config["stages"],
    )  # fmt: skip


def solve(x, weight, *, stride, padding, config=None):
    x, weight = x.permute(0, 2, 3, 1).contiguous(), weight.permute(0, 2, 3, 1).contiguous()
    (B, H, W, C), (K, R, S, _) = x.shape, weight.shape
    out = x.new_empty(B, (H + 2 * padding - R) // stride + 1, (W + 2 * padding - S) // stride + 1, K)
    is_aligned = C % 16 == 0 and K % 8 == 0 and x.data_ptr() % 16 == 0 and weight.data_ptr() % 16 == 0
    if x.element_size() == 2 and is_aligned and H % stride == 0 and W % stride == 0:
        launch_boxes(x, weight, out, stride, padding, config)
    else:
        launch_runs(x, weight, out, stride, padding)
    return out.permute(0, 3, 1, 2)
