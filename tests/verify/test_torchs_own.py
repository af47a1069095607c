"""Torch's own result is never rejected, and nor is one that is computed more finely."""

import os
import random

import pytest
import torch

from kernelmill.execution.devices.base import Budget
from library.harnesses import SPECS, harness_of
from verify.in_torch import cases_of, first_objection, harness_for

REFERENCES = int(os.environ.get("KERNELMILL_TEST_REFERENCES", 30))
TINY = Budget(elements=2**13, volume=2**17, rows=40)

INPUTS = {"x": {"shape": ["M", "N"]}, "y": {"shape": ["M", "N"]}, "w": {"shape": ["N", "N"]}}
ELEMENTWISE = [
    "t + y", "t - y", "t * y", "t * t", "t / (y.abs() + 0.5)", "3.3 * t - 0.1", "t.exp()", "t.abs().log1p()",
    "t.tanh()",
    "t.sigmoid()", "t.sin()", "t.abs().sqrt()", "(t * t + 1e-5).rsqrt()", "F.gelu(t)", "F.silu(t)", "F.softplus(t)",
    "t.relu()", "t.clamp(-0.7, 0.3)", "t.where(t > 0.1, 0.01 * t)", "t.maximum(y.to(t.dtype))", "t.erf()",
    "t.lerp(y.to(t.dtype), 0.3)", "(4 * t).round()", "t.floor() + t", "t.sign() * y",
]  # fmt: skip
REDUCTIONS = [
    "t - t.mean(-1, keepdim=True)", "t * t.square().mean(-1, keepdim=True).add(1e-6).rsqrt()", "t.softmax(-1)",
    "t.log_softmax(-1)", "t - t.logsumexp(-1, keepdim=True)", "t + t.sum(0)",
    "t / t.abs().amax(-1, keepdim=True).add(1)",
    "F.layer_norm(t, t.shape[-1:])", "F.normalize(t, eps=1e-3)", "t.cumsum(-1)", "t * t.var(-1, False, True)",
    "t - t.max(-1, keepdim=True).values", "t.sort().values",
]  # fmt: skip
PRODUCTS = ["t @ w.to(t.dtype)", "F.linear(t, w.to(t.dtype), w[0].to(t.dtype))", "(t @ t.T).softmax(-1) @ t"]
CASTS = [
    "t.float()", "t.to(x.dtype)", "t.half()", "t.bfloat16()", "t.clamp(-400, 400).to(torch.float8_e4m3fn).to(t.dtype)",
    "t.clamp(-100, 100).to(torch.int8).to(t.dtype)",
]  # fmt: skip
ENDINGS = ["t", "t", "t.to(x.dtype)", "t.float()", "t.sum(-1)", "t.mean()", "t.argmax(-1)", "t > 0.3", "t.topk(1)"]


def generated(seed):
    rng = random.Random(seed)
    steps = [rng.choice(rng.choice([ELEMENTWISE, ELEMENTWISE, REDUCTIONS, PRODUCTS, CASTS])) for _ in range(4)]
    return "; ".join(["t = x", *(f"t = {step}" for step in steps[: rng.randint(1, 4)]), rng.choice(ENDINGS)])


@pytest.mark.parametrize("seed", range(REFERENCES))
def test_a_generated_reference_passes_itself(seed):
    body = generated(seed)
    harness = harness_for(INPUTS, body, {"M": 32, "N": 90}, ["float32", "float16", "bfloat16"])
    cases = cases_of(harness, seed, every=4, budget=TINY)[seed % 2 :: 2]
    assert (body, first_objection(harness, None, cases)) == (body, None)

    def in_float64(*inputs):
        oracle = harness.reference.oracle(dict(zip(INPUTS, inputs, strict=True)))
        own = harness.reference.returned(dict(zip(INPUTS, inputs, strict=True)))
        return [exact.to(theirs.dtype) for exact, theirs in zip(oracle, own, strict=True)]

    assert (body, first_objection(harness, in_float64, cases[::4])) == (body, None)


@pytest.mark.parametrize("op", sorted({path.name for path in SPECS.iterdir()} - {"dropout"}))
def test_eager_torch_passes_the_librarys_op(op):
    """Dropout's `check` has tests of its own."""
    harness = harness_of(op)
    cases = cases_of(harness, every=6, budget=Budget(elements=2**15, volume=2**20, rows=40))
    assert first_objection(harness, None, cases[::2] if REFERENCES < 100 else cases) is None


def test_a_running_sum_of_torchs_own_sets_no_allowance():
    inputs = {"x": {"shape": ["M", "N"]}, "at": {"shape": ["M"], "values": {"index": 2}}}
    body = "x.new_zeros(2, x.shape[1]).index_put((at,), x, accumulate=True)"
    harness = harness_for(inputs, body, {"M": 4096, "N": 64}, ["bfloat16"])

    def running(x, at):
        total = torch.zeros(2, x.shape[1], dtype=x.dtype)
        for row, place in zip(x, at.tolist(), strict=True):
            total[place] += row
        return total

    assert first_objection(harness, running, harness.spec.workload_cases)
    assert not first_objection(harness, f"x = x.float(); {body}.bfloat16()", harness.spec.workload_cases)


@pytest.mark.parametrize("seed", range(3))
def test_errors_that_happen_to_cancel_in_a_few_losses_are_no_bias_but_a_hundredth_is(seed):
    inputs = {"x": {"shape": ["M", "K"]}, "w": {"shape": ["N", "K"]}, "at": {"shape": ["M"], "values": {"index": "N"}}}
    body = "F.cross_entropy(F.linear(x, w).float(), at, reduction='none')"
    harness = harness_for(inputs, body, {"M": 6, "K": 64, "N": 64}, ["bfloat16"])
    assert first_objection(harness, None, cases_of(harness, seed)) is None
    assert first_objection(harness, f"1.01 * {body}", cases_of(harness, seed))


def test_a_bias_that_underflow_gives_a_normalised_row_is_allowed():
    """Its small elements vanish and the others grow, so its errors add up to nothing."""
    inputs = {name: {"shape": ["M", "N"], "values": "probabilities"} for name in "xyz"}
    body = "t = x * y * z; t / t.sum(-1, keepdim=True)"
    harness = harness_for(inputs, body, {"M": 64, "N": 300}, ["float16"])
    assert first_objection(harness) is None


@pytest.mark.parametrize("op", sorted({path.name for path in SPECS.iterdir()} - {"dropout", "fp8_rowwise_matmul"}))
def test_torchs_own_backward_passes_for_the_librarys_op(op):
    """Where its spec has no `gradients`, with those of every input that can have one. Torch has none for float8."""
    spec = harness_of(op).spec
    trained = spec.gradients or [name for name in spec.tensors if not spec.objection_to_gradient(name)]
    harness = harness_of(op, gradients=trained).with_backward()
    cases = cases_of(harness, every=6, budget=Budget(elements=2**13, volume=2**18, rows=40))
    assert first_objection(harness, None, cases[::7] if REFERENCES < 100 else cases) is None
