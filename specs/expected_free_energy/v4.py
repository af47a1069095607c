"""Expected free energy on the tensor cores.

One TF32 product is too coarse for terms that nearly cancel. "tf32x3" splits each factor into a high and a low part and
takes three products, which keeps nearly all of float32's digits and still outruns the plain multiply-adds of v3.
Traffic: one read of the observations and beliefs for each BLOCK_P policies, and one write. The policies stay in the
L2.
"""

import triton
import triton.language as tl

EPS = tl.constexpr(1e-8)  # too small for float16, so all arithmetic is in float32
BLOCK_B, BLOCK_P, BLOCK_S = 64, 32, 16


@triton.jit
def load_tile(ptr, rows, offs_s, R, S):
    inside = (rows[:, None] < R) & (offs_s[None, :] < S)
    return tl.load(ptr + rows[:, None] * S + offs_s[None, :], inside, other=0.0).to(tl.float32)


@triton.jit
def free_energy(
    o_ptr, q_ptr, pi_ptr, out_ptr, B, P, S, BLOCK_B: tl.constexpr, BLOCK_P: tl.constexpr, BLOCK_S: tl.constexpr
):
    offs_b = tl.program_id(0).to(tl.int64) * BLOCK_B + tl.arange(0, BLOCK_B)
    offs_p = tl.program_id(1).to(tl.int64) * BLOCK_P + tl.arange(0, BLOCK_P)
    total = tl.zeros([BLOCK_B, BLOCK_P], tl.float32)
    for start in range(0, S, BLOCK_S):
        offs_s = start + tl.arange(0, BLOCK_S)
        o = load_tile(o_ptr, offs_b, offs_s, B, S)
        q = load_tile(q_ptr, offs_b, offs_s, B, S)
        pi = load_tile(pi_ptr, offs_p, offs_s, P, S)
        cross = tl.dot(q, tl.log(pi * S + EPS * S).T, input_precision="tf32x3")
        cross = tl.dot(q * o, pi.T, cross, input_precision="tf32x3")
        total += tl.sum(q * tl.log(q * S + EPS * S), 1, keep_dims=True) - cross
    inside = (offs_b[:, None] < B) & (offs_p[None, :] < P)
    tl.store(out_ptr + offs_b[:, None] * P + offs_p[None, :], total, inside)


def solve(observations, beliefs, policies):
    (B, S), P = beliefs.shape, len(policies)
    inputs, out = [x.contiguous() for x in (observations, beliefs, policies)], beliefs.new_empty(B, P)
    grid = triton.cdiv(B, BLOCK_B), triton.cdiv(P, BLOCK_P)
    free_energy[grid](*inputs, out, B, P, S, BLOCK_B, BLOCK_P, BLOCK_S)
    return out
