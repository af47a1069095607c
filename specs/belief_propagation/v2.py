"""A message update that reads only the messages along edges.

The adjacency becomes the mask of the load, and a masked lane moves no bytes.
Traffic: one write of the messages; in a sparse graph the reads are next to nothing.
"""

import triton
import triton.language as tl

EPS = tl.constexpr(1e-8)
ONE_NAN = tl.constexpr(1 << 16)  # a count holds the zeros in its low half, and the NaNs in its high half
TILE = 1024


@triton.jit
def load_edges(adjacency_ptr, i, offs_n, N):
    return tl.load(adjacency_ptr + i * N + offs_n, offs_n < N, other=False)


@triton.jit
def load_incoming(messages_ptr, i, offs_n, offs_s, edges, N, S):
    """The messages to i, with 1 for a zero, a NaN or no edge; and the count of each zero and NaN."""
    ptrs = messages_ptr + (offs_n.to(tl.int64) * N + i) * S + offs_s
    m = tl.load(ptrs, edges & (offs_s < S), other=1.0).to(tl.float32)
    count = tl.where(m != m, ONE_NAN, (m == 0).to(tl.int32))
    return tl.where(count > 0, 1.0, m).to(tl.float64), count


@triton.jit
def counted_factor(count):
    return tl.where(count >= ONE_NAN, float("nan"), (count == 0).to(tl.float32))


@triton.jit
def times(a, b):
    return a * b


@triton.jit
def update(messages_ptr, potentials_ptr, adjacency_ptr, out_ptr, N, S, BLOCK_N: tl.constexpr, BLOCK_S: tl.constexpr):
    i = tl.program_id(0).to(tl.int64)
    offs_s = tl.arange(0, BLOCK_S)[None, :]
    products = tl.full([BLOCK_N, BLOCK_S], 1.0, tl.float64)
    counts = tl.zeros([BLOCK_N, BLOCK_S], tl.int32)
    for start in range(0, N, BLOCK_N):
        offs_n = start + tl.arange(0, BLOCK_N)[:, None]
        edges = load_edges(adjacency_ptr, i, offs_n, N)
        factor, count = load_incoming(messages_ptr, i, offs_n, offs_s, edges, N, S)
        products *= factor
        counts += count
    potential = tl.load(potentials_ptr + i * S + offs_s, offs_s < S, other=0.0).to(tl.float32)
    product = tl.reduce(products, 0, times, keep_dims=True) * potential
    all_counts = tl.sum(counts, 0, keep_dims=True)

    for start in range(0, N, BLOCK_N):
        offs_n = start + tl.arange(0, BLOCK_N)[:, None]
        edges = load_edges(adjacency_ptr, i, offs_n, N)
        factor, count = load_incoming(messages_ptr, i, offs_n, offs_s, edges, N, S)
        others = tl.where(edges, product / factor * counted_factor(all_counts - count), 0.0)
        new = (others * (1 / (tl.sum(others, 1, keep_dims=True) + EPS))).to(tl.float32)
        tl.store(out_ptr + (i * N + offs_n) * S + offs_s, new, (offs_n < N) & (offs_s < S))


def solve(messages, potentials, adjacency):
    N, S = potentials.shape
    inputs, out = [x.contiguous() for x in (messages, potentials, adjacency)], messages.new_empty(N, N, S)
    block_s = triton.next_power_of_2(S)
    block_n = min(max(TILE // block_s, 1), triton.next_power_of_2(N))
    update[(N,)](*inputs, out, N, S, block_n, block_s)
    return out
