"""A matmul that unpacks its weights in registers, a group at a time.

The weights are the left operand, since the tensor cores want many rows there. High nibbles meet the even columns of
x and low ones the odd, so the weights need no interleaving.
Traffic: one read of the packed weights, and one of x for each program.
"""

import triton
import triton.language as tl

GROUP = tl.constexpr(128)


@triton.jit
def levels_of(nibbles, dtype: tl.constexpr):
    return (nibbles.to(tl.float32) - 8).to(dtype)


@triton.jit
def multiply(
    x_ptr, packed_ptr, scales_ptr, zeros_ptr, out_ptr, M, N, K,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr,
):  # fmt: skip
    """Works out a tile of the transposed result."""
    offs_m, offs_n = tl.arange(0, BLOCK_M)[:, None], tl.program_id(0) * BLOCK_N + tl.arange(0, BLOCK_N)[:, None]
    rows, groups = tl.minimum(offs_n, N - 1), K // GROUP
    total = tl.zeros([BLOCK_N, BLOCK_M], tl.float32)
    for group in range(groups):
        x = tl.load(x_ptr + offs_m * K + group * GROUP + tl.arange(0, GROUP), offs_m < M, other=0.0)
        even, odd = x.reshape(BLOCK_M, GROUP // 2, 2).split()
        packed = tl.load(packed_ptr + (rows * groups + group) * (GROUP // 2) + tl.arange(0, GROUP // 2))
        scale, zero = tl.load(scales_ptr + rows * groups + group), tl.load(zeros_ptr + rows * groups + group)
        total = tl.dot(tl.fma(levels_of(packed >> 4, x.dtype), scale, zero), even.T, total)
        total = tl.dot(tl.fma(levels_of(packed & 15, x.dtype), scale, zero), odd.T, total)
    tl.store(out_ptr + offs_m.T * N + offs_n, total, (offs_m.T < M) & (offs_n < N))


def solve(x, packed, scales, zeros):
    (M, K), N = x.shape, len(packed)
    out, block_m = x.new_empty(M, N), max(triton.next_power_of_2(M), 16)
    multiply[(triton.cdiv(N, 64),)](x.contiguous(), packed, scales, zeros, out, M, N, K, block_m, 64)
    return out
