"""A norm and a matrix-vector product in one sweep, where each lane keeps a sum of its own.

The norm's scale is one number, so it can wait for the end, and the weights are asked for at once.
Traffic: one read of the weights for each row of x, and one of that row for each program.
"""

import triton
import triton.language as tl


@triton.jit
def multiply(
    x_ptr, norm_ptr, weight_ptr, out_ptr, M, N, K, eps,
    BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr,
):  # fmt: skip
    m, first = tl.program_id(0) % M, tl.program_id(0) // M * BLOCK_N
    offs_n = first + tl.arange(0, BLOCK_N)
    sums = tl.zeros([BLOCK_N, BLOCK_K], tl.float32)
    squares = tl.zeros([1, BLOCK_K], tl.float32)
    for start in range(0, K, BLOCK_K):
        offs_k = start + tl.arange(0, BLOCK_K)[None, :]
        offs, inside = offs_n[:, None] * K + offs_k, (offs_n[:, None] < N) & (offs_k < K)
        x = tl.load(x_ptr + m * K + offs_k, offs_k < K, other=0.0).to(tl.float32)
        squares += x * x
        x *= tl.load(norm_ptr + offs_k, offs_k < K, other=0.0)
        sums += x * tl.load(weight_ptr + offs, inside, other=0.0)
    scale = tl.rsqrt(tl.sum(squares) / K + eps)
    tl.store(out_ptr + m * N + offs_n, tl.sum(sums, 1) * scale, offs_n < N)


def solve(x, norm, weight, eps):
    (M, K), N = x.shape, len(weight)
    tensors, out = [each.contiguous() for each in (x, norm, weight)], x.new_empty(M, N)
    block_k = min(max(triton.next_power_of_2(K), 64), 1024)
    block_n = 4096 // block_k
    multiply[(M * triton.cdiv(N, block_n),)](*tensors, out, M, N, K, eps, block_n, block_k)
    return out
