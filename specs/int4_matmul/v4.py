"""An int4 matmul that unpacks two weights with one instruction, in the registers from which they are multiplied.

In v3 Triton passes the unpacked weights through shared memory. A sum may take its terms in any order, so here they come
in the order in which a thread's four words hold them, and x is put into that order. The scale and the zero are applied
once to a group's sums.
Traffic: as v3.
"""

import torch
import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

GROUP = tl.constexpr(128)
MOST_SPLITS = 8
CONFIGS = [
    {"block_n": 128, "warps": 4, "stages": 3, "per_sm": 3},
    {"block_n": 128, "warps": 8, "stages": 3, "per_sm": 2},
    {"block_n": 128, "warps": 4, "stages": 3, "per_sm": 2},
    {"block_n": 64, "warps": 4, "stages": 3, "per_sm": 7},
]
# The masks of two nibbles, and two of the float whose last bit is worth 1. As arguments they join one instruction.
BITS = {torch.bfloat16: (0x000F000F, 0x43004300), torch.float16: (0x000F000F, 0x64006400)}


@triton.jit
def levels_of(words, mask, bits, dtype: tl.constexpr):
    """Adds two axes to the words' own. At [j, h] on them is a word's weight number 4 h + j."""
    pairs = tl.expand_dims(words, -1) >> (tl.arange(0, 4) ^ 1) * 4 & mask | bits
    floats = tl.join(pairs.to(tl.int16), (pairs >> 16).to(tl.int16)).to(dtype, bitcast=True)
    return floats - (136 if dtype == tl.bfloat16 else 1032)


@triton.jit(do_not_specialize=["mask", "bits"])
def multiply(
    x_ptr, words_ptr, scales_ptr, zeros_ptr, out_ptr, M, N, groups, span, mask, bits,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, EARLY: tl.constexpr,
):  # fmt: skip
    """Works out a tile of the transposed result, over `span` groups."""
    if EARLY:
        gdc_wait()
        gdc_launch_dependents()
    offs_m, offs_n = tl.arange(0, BLOCK_M), tl.program_id(0) * BLOCK_N + tl.arange(0, BLOCK_N)
    rows, first = tl.minimum(offs_n, N - 1) * groups, tl.program_id(1) * span
    total = tl.zeros([BLOCK_N, BLOCK_M], tl.float32)
    for group in range(first, tl.minimum(first + span, groups)):
        scale, zero = tl.load(scales_ptr + rows + group), tl.load(zeros_ptr + rows + group)
        words = tl.load(words_ptr + (rows[:, None] + group) * 16 + tl.arange(0, 16))
        x = tl.load(x_ptr + (offs_m[:, None] * groups + group) * GROUP + tl.arange(0, GROUP), offs_m[:, None] < M, 0.0)
        sums = tl.sum(x.to(tl.float32), 1)
        # Four threads share a row of weights, and the tensor cores take two terms from each in turn.
        levels = levels_of(words, mask, bits, x.dtype).reshape(BLOCK_N, 4, 4, 4, 2).permute(0, 2, 3, 1, 4)
        x = x.reshape(BLOCK_M, 4, 4, 2, 4).permute(0, 2, 4, 1, 3).reshape(BLOCK_M, GROUP)
        total += tl.dot(levels.reshape(BLOCK_N, GROUP), x.T) * scale[:, None]
        total += sums * zero[:, None]
    inside = (offs_m < M) & (offs_n[:, None] < N)
    tl.store(out_ptr + (tl.program_id(1) * M + offs_m) * N + offs_n[:, None], total, inside)


@triton.jit(do_not_specialize=["splits"])
def add_planes(planes_ptr, out_ptr, size, splits, BLOCK_P: tl.constexpr, BLOCK: tl.constexpr, EARLY: tl.constexpr):
    if EARLY:
        gdc_wait()
        gdc_launch_dependents()
    offs_p, offs = tl.arange(0, BLOCK_P)[:, None], tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    planes = tl.load(planes_ptr + offs_p * size + offs, (offs_p < splits) & (offs < size), other=0.0)
    tl.store(out_ptr + offs, tl.sum(planes, 0), offs < size)


def solve(x, packed, scales, zeros, config=None):
    M, (N, groups), config = len(x), scales.shape, config or CONFIGS[0]
    words = (packed.clone() if packed.data_ptr() % 4 else packed).view(torch.int32)
    tensors, out = (x.contiguous(), words, scales, zeros), x.new_empty(M, N)
    early = torch.cuda.get_device_capability(x.device) >= (9, 0)
    tiles, block_m = triton.cdiv(N, config["block_n"]), max(triton.next_power_of_2(M), 16)
    wanted = config["per_sm"] * torch.cuda.get_device_properties(x.device).multi_processor_count
    span = triton.cdiv(groups, max(min(wanted // tiles, MOST_SPLITS), 1))
    splits = triton.cdiv(groups, span)
    planes = x.new_empty(splits, M, N, dtype=torch.float32) if splits > 1 else out
    multiply[tiles, splits](
        *tensors, planes, M, N, groups, span, *BITS[x.dtype], block_m, config["block_n"], early,
        num_warps=config["warps"], num_stages=config["stages"], launch_pdl=early,
    )  # fmt: skip
    if splits > 1:
        add_planes[(triton.cdiv(M * N, 512),)](planes, out, M * N, splits, MOST_SPLITS, 512, early, launch_pdl=early)
    return out
