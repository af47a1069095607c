"""A norm, both projections and SwiGLU, where each program first works out the norm for itself.

That costs less than a launch for it would, since x is in the cache.
Traffic: one read of the weights for each row of x, and two of that row for each program.
"""

import triton
import triton.language as tl


@triton.jit
def multiply(
    x_ptr, norm_ptr, gate_ptr, up_ptr, out_ptr, M, N, K, eps,
    BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr,
):  # fmt: skip
    m, first = tl.program_id(0) % M, tl.program_id(0) // M * BLOCK_N
    offs_n = first + tl.arange(0, BLOCK_N)
    squares = tl.zeros([BLOCK_K], tl.float32)
    for start in range(0, K, BLOCK_K):
        offs_k = start + tl.arange(0, BLOCK_K)
        x = tl.load(x_ptr + m * K + offs_k, offs_k < K, other=0.0).to(tl.float32)
        squares += x * x
    scale = tl.rsqrt(tl.sum(squares) / K + eps)

    gate_sums = tl.zeros([BLOCK_N], tl.float32)
    up_sums = tl.zeros([BLOCK_N], tl.float32)
    for start in range(0, K, BLOCK_K):
        offs_k = start + tl.arange(0, BLOCK_K)[None, :]
        offs, inside = offs_n[:, None] * K + offs_k, (offs_n[:, None] < N) & (offs_k < K)
        x = tl.load(x_ptr + m * K + offs_k, offs_k < K, other=0.0).to(tl.float32)
        x *= scale * tl.load(norm_ptr + offs_k, offs_k < K, other=0.0)
        gate_sums += tl.sum(x * tl.load(gate_ptr + offs, inside, other=0.0), 1)
        up_sums += tl.sum(x * tl.load(up_ptr + offs, inside, other=0.0), 1)
    tl.store(out_ptr + m * N + offs_n, gate_sums * tl.sigmoid(gate_sums) * up_sums, offs_n < N)


def solve(x, norm, gate, up, eps):
    (M, K), N = x.shape, len(gate)
    tensors, out = [each.contiguous() for each in (x, norm, gate, up)], x.new_empty(M, N)
    block_k = min(max(triton.next_power_of_2(K), 64), 1024)
    block_n = 4096 // block_k
    multiply[(M * triton.cdiv(N, block_n),)](*tensors, out, M, N, K, eps, block_n, block_k)
    return out
