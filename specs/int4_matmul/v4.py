"""An int4 matmul that does without the tensor cores for one row of x.

Triton passes unpacked weights to the tensor cores through shared memory, at about six instructions to a weight. One row
needs about four: a mask makes the nibble a float where it lies, and the scale is applied once to a word's sum.
Traffic: as v3.
"""

import torch
import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

GROUP = tl.constexpr(128)
MOST_SPLITS = 8
CONFIGS = [
    {"block_n": 64, "warps": 4, "stages": 4, "per_sm": 4, "rows": 16, "groups": 8},
    {"block_n": 64, "warps": 4, "stages": 6, "per_sm": 1, "rows": 8, "groups": 8},
    {"block_n": 64, "warps": 4, "stages": 4, "per_sm": 7, "rows": 16, "groups": 4},
    {"block_n": 128, "warps": 4, "stages": 4, "per_sm": 4, "rows": 16, "groups": 16},
    {"block_n": 128, "warps": 8, "stages": 5, "per_sm": 2, "rows": 16, "groups": 2},
    {"block_n": 128, "warps": 4, "stages": 3, "per_sm": 7, "rows": 32, "groups": 4},
]


@triton.jit
def levels_of(nibbles, dtype: tl.constexpr):
    BASE: tl.constexpr = 128 if dtype == tl.bfloat16 else 1024  # where the dtype's last bit is worth 1
    BITS: tl.constexpr = 0x4300 if dtype == tl.bfloat16 else 0x6400
    return (nibbles.to(tl.uint16) | BITS).to(dtype, bitcast=True) - (BASE + 8)


@triton.jit
def multiply(
    x_ptr, packed_ptr, scales_ptr, zeros_ptr, out_ptr, M, N, K, span,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, EARLY: tl.constexpr,
):  # fmt: skip
    """Works out a tile of the transposed result, over `span` groups."""
    if EARLY:
        gdc_wait()
        gdc_launch_dependents()
    offs_m, offs_n = tl.arange(0, BLOCK_M)[:, None], tl.program_id(0) * BLOCK_N + tl.arange(0, BLOCK_N)[:, None]
    rows, groups = tl.minimum(offs_n, N - 1), K // GROUP
    total = tl.zeros([BLOCK_N, BLOCK_M], tl.float32)
    first = tl.program_id(1) * span
    last = tl.minimum(first + span, groups) - 1
    scale, zero = tl.load(scales_ptr + rows * groups + first), tl.load(zeros_ptr + rows * groups + first)
    for group in range(first, last + 1):
        x = tl.load(x_ptr + offs_m * K + group * GROUP + tl.arange(0, GROUP), offs_m < M, other=0.0)
        even, odd = x.reshape(BLOCK_M, GROUP // 2, 2).split()
        packed = tl.load(packed_ptr + (rows * groups + group) * (GROUP // 2) + tl.arange(0, GROUP // 2))
        coming = rows * groups + tl.minimum(group + 1, last)  # Triton does not pipeline loads this narrow
        next_scale, next_zero = tl.load(scales_ptr + coming), tl.load(zeros_ptr + coming)
        total = tl.dot(tl.fma(levels_of(packed >> 4, x.dtype), scale, zero), even.T, total)
        total = tl.dot(tl.fma(levels_of(packed & 15, x.dtype), scale, zero), odd.T, total)
        scale, zero = next_scale, next_zero
    tl.store(out_ptr + (tl.program_id(1) * M + offs_m.T) * N + offs_n, total, (offs_m.T < M) & (offs_n < N))


@triton.jit(do_not_specialize=["one"])
def multiply_row(
    x_ptr, words_ptr, scales_ptr, zeros_ptr, out_ptr, N, groups, one,
    BLOCK_N: tl.constexpr, BLOCK_G: tl.constexpr, STAGES: tl.constexpr, EARLY: tl.constexpr,
):  # fmt: skip
    """A word holds eight weights. `one` is the bits of 1.0: from a register, it joins the mask's instruction."""
    if EARLY:
        gdc_wait()
        gdc_launch_dependents()
    offs_n = tl.program_id(0) * BLOCK_N + tl.arange(0, BLOCK_N)
    rows, offs_w, places = tl.minimum(offs_n, N - 1)[:, None], tl.arange(0, 16), tl.arange(0, 8)
    # With its byte at the top of a mantissa, a high nibble reads as 1 + n / 16, and a low one as 1 + n / 256.
    shifts, masks = 15 - places // 2 * 8, tl.where(places % 2 == 0, 0xF << 19, 0xF << 15)
    steps = tl.where(places % 2 == 0, 16.0, 256.0)
    scaled, offsets = tl.zeros([BLOCK_N, BLOCK_G, 16], tl.float32), tl.zeros([BLOCK_N, BLOCK_G], tl.float32)
    for start in tl.range(0, groups, BLOCK_G, num_stages=STAGES):
        offs_g = start + tl.arange(0, BLOCK_G)[None, :]
        own, inside = rows * groups + offs_g, offs_g < groups
        words = tl.load(words_ptr + own[:, :, None] * 16 + offs_w, inside[:, :, None])
        scale = tl.load(scales_ptr + own, inside, other=0.0).to(tl.float32)
        zero = tl.load(zeros_ptr + own, inside, other=0.0)
        offs_k = (offs_g[:, :, None] * 16 + offs_w)[:, :, :, None] * 8 + places
        x = tl.load(x_ptr + offs_k, inside[:, :, None, None], other=0.0).to(tl.float32)
        moved = words[:, :, :, None] << tl.maximum(shifts, 0) >> tl.maximum(-shifts, 0)
        sums = tl.sum((moved & masks | one).to(tl.float32, bitcast=True) * (steps * x), 3)
        scaled += (sums - tl.sum((steps + 8) * x, 3)) * scale[:, :, None]
        offsets += tl.sum(tl.sum(x, 3), 2) * zero
    tl.store(out_ptr + offs_n, tl.sum(tl.sum(scaled, 2) + offsets, 1), offs_n < N)


@triton.jit(do_not_specialize=["splits"])
def add_planes(planes_ptr, out_ptr, size, splits, BLOCK_P: tl.constexpr, BLOCK: tl.constexpr, EARLY: tl.constexpr):
    if EARLY:
        gdc_wait()
        gdc_launch_dependents()
    offs_p, offs = tl.arange(0, BLOCK_P)[:, None], tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    planes = tl.load(planes_ptr + offs_p * size + offs, (offs_p < splits) & (offs < size), other=0.0)
    tl.store(out_ptr + offs, tl.sum(planes, 0), offs < size)


def solve(x, packed, scales, zeros, config=None):
    (M, K), (N, groups), config = x.shape, scales.shape, config or CONFIGS[0]
    early = torch.cuda.get_device_capability(x.device) >= (9, 0)
    if M == 1 and packed.data_ptr() % 4 == 0:
        out, words, block_g = x.new_empty(M, N), packed.view(torch.int32), config["groups"]
        multiply_row[(triton.cdiv(N, config["rows"]),)](
            x.contiguous(), words, scales, zeros, out, N, groups, 0x3F800000,
            config["rows"], block_g, config["stages"], early, num_warps=block_g // 2, launch_pdl=early,
        )  # fmt: skip
        return out
    tiles, block_m = triton.cdiv(N, config["block_n"]), max(triton.next_power_of_2(M), 8)
    wanted = config["per_sm"] * torch.cuda.get_device_properties(x.device).multi_processor_count
    span = triton.cdiv(groups, max(min(wanted // tiles, MOST_SPLITS), 1))
    out, splits = x.new_empty(M, N), triton.cdiv(groups, span)
    planes = x.new_empty(splits, M, N, dtype=torch.float32) if splits > 1 else out
    multiply[tiles, splits](
        x.contiguous(), packed, scales, zeros, planes, M, N, K, span, block_m, config["block_n"], early,
        num_warps=config["warps"], num_stages=config["stages"], launch_pdl=early,
    )  # fmt: skip
    if splits > 1:
        add_planes[(triton.cdiv(M * N, 512),)](planes, out, M * N, splits, MOST_SPLITS, 512, early, launch_pdl=early)
    return out
