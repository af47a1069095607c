"""A matrix-vector product and its residual, with a few outputs to a program.

One row of x leaves the tensor cores nothing to reuse, so it takes plain multiplications.
Traffic: one read of the weights for each row of x, and one of that row for each program.
"""

import triton
import triton.language as tl


@triton.jit
def multiply(
    x_ptr, weight_ptr, residual_ptr, out_ptr, M, N, K,
    BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr,
):  # fmt: skip
    m, first = tl.program_id(0) % M, tl.program_id(0) // M * BLOCK_N
    offs_n = first + tl.arange(0, BLOCK_N)
    residual = tl.load(residual_ptr + m * N + offs_n, offs_n < N)
    sums = tl.zeros([BLOCK_N], tl.float32)
    for start in range(0, K, BLOCK_K):
        offs_k = start + tl.arange(0, BLOCK_K)[None, :]
        offs, inside = offs_n[:, None] * K + offs_k, (offs_n[:, None] < N) & (offs_k < K)
        x = tl.load(x_ptr + m * K + offs_k, offs_k < K, other=0.0).to(tl.float32)
        sums += tl.sum(x * tl.load(weight_ptr + offs, inside, other=0.0), 1)
    tl.store(out_ptr + m * N + offs_n, sums + residual, offs_n < N)


def solve(x, weight, residual):
    (M, K), N = x.shape, len(weight)
    tensors, out = [each.contiguous() for each in (x, weight, residual)], x.new_empty(M, N)
    block_k = min(max(triton.next_power_of_2(K), 64), 1024)
    block_n = 4096 // block_k
    multiply[(M * triton.cdiv(N, block_n),)](*tensors, out, M, N, K, block_n, block_k)
    return out
