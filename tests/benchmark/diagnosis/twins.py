"""Launchers with one flaw each, and their fixed twins. They are compiled and never run."""

import torch
import triton
import triton.language as tl


@triton.jit
def double(x_ptr, out_ptr, n, BLOCK: tl.constexpr):
    offs = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    x = tl.load(x_ptr + offs, offs < n)  # double: load
    tl.store(out_ptr + offs, x + x, offs < n)


def doubled(x, block=1024):
    out, n = torch.empty_like(x), x.numel()
    double[(triton.cdiv(n, block),)](x, out, n, block)  # double: launch
    return out


def plain(a, b):
    doubled(a)


def small_blocks(a, b):
    doubled(a, block=128)


def odd_length(a, b):
    doubled(a.view(-1)[:-1])


def in_two_steps(a, b):
    doubled(doubled(a))


def copied_first(a, b):
    doubled(a.clone())


def one_row(a, b):
    doubled(a[0])


def row_by_row(a, b):
    for row in a[:64]:
        doubled(row)


def all_rows_at_once(a, b):
    doubled(a[:64])


@triton.jit
def fill(out_ptr, stride, BLOCK: tl.constexpr):
    offs = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(out_ptr + offs * stride, 1.0)  # fill: store


def scattered_stores(a, b):
    fill[(4096,)](torch.empty_like(a), 4, 1024)


def narrow_stores(a, b):
    fill[(65536,)](torch.empty_like(a), 1, 256)


def wide_stores(a, b):
    fill[(16384,)](torch.empty_like(a), 1, 1024)


@triton.jit
def sum_columns(x_ptr, out_ptr, rows, N, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr):
    offs_n = tl.program_id(0) * BLOCK_N + tl.arange(0, BLOCK_N)
    total = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
    for start in range(0, rows, BLOCK_M):
        offs_m = tl.program_id(1) * rows + start + tl.arange(0, BLOCK_M)
        total += tl.load(x_ptr + offs_m[:, None] * N + offs_n[None, :])  # sum_columns: load
    tl.store(out_ptr + tl.program_id(1) * N + offs_n, tl.sum(total, 0))


def summed(x, block_m, block_n, slices):
    M, N = x.shape
    out = x.new_empty(slices, N)
    sum_columns[N // block_n, slices](x, out, M // slices, N, block_m, block_n)  # sum_columns: launch


def single_columns(a, b):
    summed(a, 128, 1, slices=1)


def whole_columns(a, b):
    summed(a, 8, 128, slices=1)


def sliced_columns(a, b):
    summed(a, 8, 128, slices=32)


def few_short_columns(a, b):
    summed(a[:16], 8, 128, slices=1)


@triton.jit
def copy_some(x_ptr, count_ptr, out_ptr, BLOCK: tl.constexpr):
    for block in range(tl.program_id(0), tl.load(count_ptr), tl.num_programs(0)):
        offs = block * BLOCK + tl.arange(0, BLOCK)
        tl.store(out_ptr + offs, tl.load(x_ptr + offs))


def steered_by_data(a, b):
    for x in a, b:
        copy_some[(1024,)](x, b.view(torch.int32)[0, :1], torch.empty_like(x), 1024)


@triton.jit
def load_block(ptr, start, BLOCK: tl.constexpr):
    return tl.load(ptr + start + tl.arange(0, BLOCK)).to(tl.float32)


@triton.jit
def scale_in_sweeps(x_ptr, weight_ptr, out_ptr, N, BLOCK: tl.constexpr):
    row = tl.program_id(0) * N
    total = 0.0
    for start in range(0, N, BLOCK):
        total += tl.sum(load_block(x_ptr + row, start, BLOCK))
    for start in range(0, N, BLOCK):  # scale_in_sweeps: second
        scaled = load_block(x_ptr + row, start, BLOCK) * load_block(weight_ptr, start, BLOCK) * total
        tl.store(out_ptr + row + start + tl.arange(0, BLOCK), scaled)


@triton.jit
def scale_held(x_ptr, weight_ptr, out_ptr, N: tl.constexpr):
    offs = tl.program_id(0) * N + tl.arange(0, N)
    x = tl.load(x_ptr + offs).to(tl.float32)  # scale_held: load
    tl.store(out_ptr + offs, x * load_block(weight_ptr, 0, N) * tl.sum(x))


def two_sweeps(a, b):
    scale_in_sweeps[(4096,)](a, b[0].clone(), torch.empty_like(a), 4096, 1024)


def held(a, b):
    scale_held[(4096,)](a, b[0].clone(), torch.empty_like(a), 4096)


def held_in_few_registers(a, b):
    scale_held[(2048,)](a, b[:2].clone(), torch.empty_like(a), 8192, maxnreg=24)


def held_alone(a, b):
    scale_held[(512,)](a, b[:8].clone(), torch.empty_like(a), 32768, num_warps=32)


@triton.jit
def multiply(a_ptr, b_ptr, c_ptr, N, TILE: tl.constexpr, HOW: tl.constexpr):
    offs_m = tl.program_id(0) * TILE + tl.arange(0, TILE)[:, None]
    offs_n = tl.program_id(1) * TILE + tl.arange(0, TILE)[None, :]
    total = tl.zeros((TILE, TILE), tl.float32)
    for start in range(0, N, 16):
        offs_k = start + tl.arange(0, 16)
        a, b = tl.load(a_ptr + offs_m * N + offs_k[None, :]), tl.load(b_ptr + offs_k[:, None] * N + offs_n)
        if HOW == "by hand":
            total += tl.sum(a[:, None, :] * b.T[None, :, :], 2)  # multiply: by hand
        elif HOW == "cast":
            total = tl.dot(a.to(tl.float32), b.to(tl.float32), total, input_precision="ieee")  # multiply: cast
        else:
            total = tl.dot(a, b, total)  # multiply: dot
    tl.store(c_ptr + offs_m * N + offs_n, total)


def multiplied(a, b, tiles, tile, how="dot", warps=1):
    multiply[tiles](a, b, torch.empty_like(a), 4096, tile, how, num_warps=warps, num_stages=1)  # multiply: launch


def product_by_hand(a, b):
    multiplied(a, b, (256, 256), 16, "by hand")


def product_in_float32(a, b):
    multiplied(a, b, (256, 256), 16, "cast")


def product_by_mma(a, b):
    multiplied(a, b, (256, 256), 16)


def product_in_small_tiles(a, b):
    multiplied(a, b, (64, 64), 64, warps=4)


def product(a, b):
    multiplied(a, b, (32, 32), 128, warps=8)


def a_wave_and_a_bit(a, b):
    multiplied(a, b, (12, 12), 128, warps=8)


def one_wave(a, b):
    multiplied(a, b, (12, 11), 128, warps=8)
