"""A norm, both projections and SwiGLU, which fetches its weights while the kernel before it drains.

A decode step is a chain of short kernels, and the memory idles between them. From sm_90 on, a kernel can start early.
Traffic: as v2.
"""

import torch
import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

CONFIGS = [
    {"rows": 16, "block_k": 256, "warps": 4},
    {"rows": 8, "block_k": 256, "warps": 2},
    {"rows": 32, "block_k": 256, "warps": 8},
    {"rows": 8, "block_k": 512, "warps": 4},
]


@triton.jit
def prefetch(ptr, count, LINES: tl.constexpr):
    """Has the L2 fetch the start of `count` values. Unlike a load, that is right whatever the last kernel writes."""
    ptrs = ptr + tl.minimum(tl.arange(0, LINES) * 32, count - 1)
    tl.inline_asm_elementwise("prefetch.global.L2 [$1]; // $0", "=r,l", [ptrs], tl.int32, is_pure=False, pack=1)


@triton.jit
def multiply(
    x_ptr, norm_ptr, gate_ptr, up_ptr, out_ptr, M, N, K, eps,
    BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr, EARLY: tl.constexpr,
):  # fmt: skip
    m, first = tl.program_id(0) % M, tl.program_id(0) // M * BLOCK_N
    if EARLY:
        prefetch(gate_ptr + first * K, tl.minimum(N - first, BLOCK_N) * K, BLOCK_N * BLOCK_K // 32)
        prefetch(up_ptr + first * K, tl.minimum(N - first, BLOCK_N) * K, BLOCK_N * BLOCK_K // 32)
        gdc_wait()
        gdc_launch_dependents()
    offs_n = first + tl.arange(0, BLOCK_N)
    gate_sums = tl.zeros([BLOCK_N, BLOCK_K], tl.float32)
    up_sums = tl.zeros([BLOCK_N, BLOCK_K], tl.float32)
    squares = tl.zeros([1, BLOCK_K], tl.float32)
    for start in range(0, K, BLOCK_K):
        offs_k = start + tl.arange(0, BLOCK_K)[None, :]
        offs, inside = offs_n[:, None] * K + offs_k, (offs_n[:, None] < N) & (offs_k < K)
        x = tl.load(x_ptr + m * K + offs_k, offs_k < K, other=0.0).to(tl.float32)
        squares += x * x
        x *= tl.load(norm_ptr + offs_k, offs_k < K, other=0.0)
        gate_sums += x * tl.load(gate_ptr + offs, inside, other=0.0)
        up_sums += x * tl.load(up_ptr + offs, inside, other=0.0)
    scale = tl.rsqrt(tl.sum(squares) / K + eps)
    gate, up = tl.sum(gate_sums, 1) * scale, tl.sum(up_sums, 1) * scale
    tl.store(out_ptr + m * N + offs_n, gate * tl.sigmoid(gate) * up, offs_n < N)


def solve(x, norm, gate, up, eps, config=None):
    (M, K), N = x.shape, len(gate)
    tensors, out = [each.contiguous() for each in (x, norm, gate, up)], x.new_empty(M, N)
    config = config or CONFIGS[0]
    block_k = min(max(triton.next_power_of_2(K), 64), config["block_k"])
    block_n = config["rows"] * config["block_k"] // block_k
    early = torch.cuda.get_device_capability(x.device) >= (9, 0)
    multiply[(M * triton.cdiv(N, block_n),)](
        *tensors, out, M, N, K, eps, block_n, block_k, early,
        num_warps=config["warps"], launch_pdl=early,
    )  # fmt: skip
    return out
