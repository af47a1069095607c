"""Dropout's `check`, on masks that torch draws in right and in wrong ways."""

import runpy

import numpy as np
import pytest
import torch

from library.harnesses import SPECS

check = runpy.run_path(str(SPECS / "dropout/reference.py"))["check"]


def uniform(count, seed):
    return torch.from_numpy(np.random.default_rng(seed).random(count))


def dropping(numbers=uniform, scale=lambda p: 1 / (1 - p) if p < 1 else 0, share=lambda p: p):
    def solve(x, p, seed):
        kept = numbers(x.numel(), seed).view(x.shape) >= share(p)
        return torch.where(kept, x.float() * scale(p), 0).to(x.dtype)

    return solve


def verdict(solve, count, p=0.1, dtype=torch.bfloat16, size=1):
    inputs = (size * torch.randn(count, generator=torch.Generator().manual_seed(0))).to(dtype), p, 1234
    return check(inputs, solve(*inputs), solve)


@pytest.mark.parametrize("p", [0, 0.1, 0.5, 0.9, 1])
@pytest.mark.parametrize("count", [0, 1, 2, 33, 100_000])
def test_a_right_mask_passes(count, p):
    assert verdict(dropping(), count, p) is None


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
def test_torchs_own_passes_even_where_it_overflows(dtype):
    reference = check.__globals__["reference"]
    with torch.random.fork_rng():
        assert verdict(reference, 50_001, 0.9, dtype, size=3000) is None


def test_the_mask_may_depend_on_the_layout():
    def in_memory_order(x, p, seed):
        return dropping()(x, p, seed) if x.is_contiguous() else dropping()(x.T, p, seed).T

    inputs = torch.randn(40, 50).T, 0.5, 7
    assert check(inputs, in_memory_order(*inputs), lambda x, *rest: in_memory_order(x.contiguous(), *rest)) is None


WRONG = {
    "unscaled": (dropping(scale=lambda p: 1), 100, "neither 0 nor"),
    "one percent high": (dropping(scale=lambda p: 1.01 / (1 - p)), 1000, "neither 0 nor"),
    "keeps a share of p": (dropping(share=lambda p: 1 - p), 100, "keeps"),
    "p in sixteenths": (dropping(share=lambda p: round(16 * p) / 16), 100_000, "keeps"),
    "no seed": (dropping(lambda n, _: uniform(n, None)), 1000, "the same seed"),
    "one number for four": (dropping(lambda n, s: uniform(n // 4, s).repeat_interleave(4)), 10_000, "the one 1 places"),
    "every block alike": (dropping(lambda n, s: uniform(1000, s).repeat(n // 1000)), 10_000, "the one 1000 places"),
    "a counter that wraps": (dropping(lambda n, s: uniform(2**21, s).repeat(2)), 2**22, f"the one {2**21} places"),
    "ignores the seed": (dropping(lambda n, _: uniform(n, 0)), 10_000, "a shift of 0"),
    "the seed is an offset": (dropping(lambda n, s: uniform(n + s, 0)[s:]), 10_001, "a shift of 1"),
    "32 bits of the seed": (dropping(lambda n, s: uniform(n, s % 2**32)), 10_000, "are related"),
}


@pytest.mark.parametrize("fault", WRONG)
def test_a_wrong_mask_is_named(fault):
    solve, count, reason = WRONG[fault]
    assert reason in verdict(solve, count)
