"""Launchers whose facts are known from their source. They are compiled and never run."""

import torch
import triton
import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.tools.tensor_descriptor import TensorDescriptor


@triton.autotune([triton.Config({"BLOCK": 1024}), triton.Config({"BLOCK": 1024}, num_stages=2)], key=[])
@triton.jit
def accumulate(x_ptr, out_ptr, count_ptr, BLOCK: tl.constexpr):
    offs = tl.arange(0, BLOCK)
    x = tl.load(x_ptr + tl.program_id(0) * BLOCK + offs, eviction_policy="evict_first")  # accumulate: load
    tl.atomic_add(out_ptr + offs, x, sem="relaxed")  # accumulate: block
    tl.atomic_add(count_ptr, tl.load(count_ptr + 1, volatile=True))  # accumulate: scalar


def atomics(a, b):
    accumulate[(6,)](a, a.new_zeros(1024), a.new_zeros(2, dtype=torch.int32))  # accumulate: launch


@triton.jit
def multiply(a_ptr, b_desc, c_desc, K):
    offs = tl.arange(0, 64)
    total = tl.zeros((64, 64), tl.float32)
    for start in range(0, K, 64):
        a = tl.load(a_ptr + offs[:, None] * K + start + offs[None, :])  # multiply: load
        total = tl.dot(a, b_desc.load([0, start]).T, total)  # multiply: dot
    c_desc.store([0, 0], total)


def fp8_product(a, b):
    a, b, c = a.view(torch.float8_e4m3fn), b.view(torch.float8_e4m3fn), a.new_empty(64, 64, dtype=torch.float32)
    multiply[(1,)](a, TensorDescriptor.from_tensor(b, [64, 64]), TensorDescriptor.from_tensor(c, [64, 64]), 8192)


@triton.jit
def branch(pointers, sizes):
    x_ptr, out_ptr = pointers
    if tl.program_id(0) >= sizes[0]:
        return
    start = 0
    while start < sizes[1]:
        offs = start + tl.arange(0, 128)
        tl.store(out_ptr + offs, tl.load(x_ptr + offs, offs < sizes[1]), offs < sizes[1])
        start += 128


def early_return(a, b):
    branch[(5,)]((a, torch.empty_like(a)), (3, 300))


def endless(a, b):
    branch[(5,)]((a, torch.empty_like(a)), (3, 10**6 + 4))


@gluon.jit
def copy(x_ptr, out_ptr):
    offs = gl.program_id(0) * 512 + gl.arange(0, 512, layout=gl.BlockedLayout([4], [32], [4], [0]))
    x = gl.load(x_ptr + offs)  # copy: load
    gl.store(out_ptr + offs, x)  # copy: store


def in_gluon(a, b):
    copy[(100,)](a, torch.empty_like(a))
