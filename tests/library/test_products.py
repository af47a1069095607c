"""The matrix products' large tiles, which no small case gets by default, and float8 sums as Hopper takes them."""

import runpy

import ml_dtypes
import numpy as np
import pytest
import torch

from kernelmill.errors import KernelFault
from kernelmill.execution.devices.interpreter.numerics import fp8_dot
from kernelmill.spec.case import Case
from kernelmill.spec.kernel import Kernel
from kernelmill.verify.drawn import DrawnCase
from kernelmill.verify.harness import Harness
from kernelmill.verify.validator import Validator
from library.harnesses import SPECS, harness_of

FP8 = "fp8_rowwise_matmul"
# With two SMs a program takes several tiles. Each call has the next configuration.
IN_TURN = """
import itertools
_solve, _configs = solve, itertools.cycle(CONFIGS)
def solve(*inputs):
    return _solve(*inputs, config=next(_configs))
"""
WIDENED = """
def reference(a, b, scale_a, scale_b):
    result = a.float() @ b.float().T * scale_a[:, None] * scale_b
    return result.bfloat16() if a.itemsize == 1 else result
"""


def drawn(harness, M, N, K, **changes):
    return DrawnCase(
        harness, harness.spec.workload_cases[0].model_copy(update={"axes": {"M": M, "N": N, "K": K}, **changes})
    )


def kernel(version, old="", new="", tail=""):
    source = (SPECS / f"{version}.py").read_text()
    assert old in source
    return Kernel("version.py", (source.replace(old, new) + tail).encode())


@pytest.mark.parametrize("version", ["matmul/v5", "linear_relu/v3", f"{FP8}/v3"])
def test_every_configuration_is_right_on_ragged_tiles(version):
    harness, configs = harness_of(version.partition("/")[0]), runpy.run_path(str(SPECS / f"{version}.py"))["CONFIGS"]
    with harness.kernel(kernel(version, "multi_processor_count", "multi_processor_count // 66", IN_TURN)) as worker:
        for asked in (
            drawn(harness, 260, 272, 144),
            drawn(harness, 19, 80, 528),
        ):  # the second is skinny, and can be split
            passed_calls = [Validator(harness, worker).judge(asked) for _ in configs]
            assert not any(passed.zeros_would_pass for passed in passed_calls)
            assert len({passed.moved_bytes for passed in passed_calls}) > 1  # so the configurations took effect


@pytest.mark.parametrize(("op", "name"), [(FP8, "fp8_in_turns"), ("linear_relu", "linear_relu_deferred")])
def test_a_gluon_product_compiles_without_spills_and_its_narrow_path_is_right(op, name):
    harness, version = harness_of(op), kernel(f"{op}/v4")
    with harness.kernel(version, "compile") as compiler:
        (compiled,) = harness.compile(compiler, harness.spec.workload_cases[0])
    assert (compiled.name, compiled.spilled_bytes) == (name, 0)
    with harness.kernel(version) as worker:
        for asked in drawn(harness, 19, 80, 528), drawn(harness, 70, 80, 144):
            assert not Validator(harness, worker).judge(asked).zeros_would_pass


def test_linear_swiglu_is_right_in_its_persistent_kernel_and_its_gluon_one_does_not_spill():
    harness = harness_of("linear_swiglu")
    with harness.kernel(kernel("linear_swiglu/v3", "multi_processor_count", "multi_processor_count // 66")) as worker:
        passed = Validator(harness, worker).judge(drawn(harness, 140, 136, 72))
    assert not passed.zeros_would_pass and passed.launches == 1
    with harness.kernel(kernel("linear_swiglu/v4"), "compile") as compiler:
        (compiled,) = harness.compile(compiler, harness.spec.workload_cases[0])
    assert (compiled.name, compiled.spilled_bytes) == ("project", 0)


def test_matmul_reads_a_transposed_b_in_place():
    harness = harness_of("matmul")
    with harness.kernel(kernel("matmul/v5")) as worker:
        for sizes in (70, 72, 136), (3, 72, 136), (70, 33, 65):  # by TMA, skinny, and by pointers
            dense, transposed, strided = (
                Validator(harness, worker).judge(drawn(harness, *sizes, layouts={"b": layout})).launches
                for layout in ("dense", "transposed", "strided")
            )
            assert (dense, transposed, strided) == (1, 1, 2)


def test_the_fused_baseline_computes_linear_relu():
    harness = harness_of("linear_relu")
    asked = drawn(harness, 5, 70, 33)
    found = runpy.run_path(str(SPECS / "linear_relu/reference.py"))["addmm_activation"](*asked.inputs.values())
    (tally,) = asked.tally([found])
    assert tally.objection is None and not tally.zeros_would_pass


def test_the_call_that_a_gpu_gets_has_operands_and_scales_as_torch_wants_them():
    harness = harness_of(FP8)
    inputs = {name: value.to("meta") for name, value in drawn(harness, 3, 32, 48).inputs.items()}
    (result,) = harness.reference.returned(inputs)
    assert (result.shape, result.dtype) == ((3, 32), torch.bfloat16)


@pytest.mark.parametrize(
    ("terms", "total", "imprecise_terms", "wanted"),
    [
        ([256, 2**-5], 0, 128, 256 + 2**-5),  # the thirteenth bit
        ([256, *[2**-6] * 31], 0, 128, 256),  # each term is cut before any is added
        ([256, -(2**-6)], 0, 128, 256),  # towards zero
        ([256, 256, 2**-5], 0, 128, 512),  # and so is the sum
        ([1] * 128, 2**14, 128, 2**14 + 128),
        ([1] * 128, 2**14, 2**30, 2**14),
    ],
)
def test_float8_tensor_cores_keep_13_bits(terms, total, imprecise_terms, wanted):
    a = np.array([terms + [0] * (128 - len(terms))], ml_dtypes.float8_e4m3fn)
    assert fp8_dot(a, np.ones_like(a).T, np.full((1, 1), total, np.float32), imprecise_terms).item() == wanted


def on_hopper(a, b, scale_a, scale_b):
    """torch._scaled_mm with use_fast_accum=False."""
    left, right = (factor.view(torch.uint8).numpy().view(ml_dtypes.float8_e4m3fn) for factor in (a, b))
    sums = fp8_dot(left, right.T, np.zeros((len(a), len(b)), np.float32), 128)
    return torch.from_numpy(sums) * scale_a[:, None] * scale_b


def test_torchs_own_product_passes_only_for_a_reference_that_uses_those_cores():
    harness = harness_of(FP8)
    other = Harness(harness.environment, harness.snapshot.model_copy(update={"reference_source": WIDENED}))
    asked = [drawn(judge, 256, 128, 128, ranges={"b": "mixed"}) for judge in (harness, other)]
    found = on_hopper(*asked[0].inputs.values()).bfloat16()
    (fair,), (strict,) = (one.tally([found]) for one in asked)
    assert fair.objection is None and fair.worst < 0.3
    assert "values off" in str(strict.objection)


def test_torchs_own_product_passes_where_b_repeats_one_row():
    """Each row of the result is then one sum 64 times over, and among many rows some cancel."""
    asked = drawn(harness_of(FP8), 4096, 64, 256, layouts={"b": "broadcast"})
    (tally,) = asked.tally([on_hopper(*asked.inputs.values()).bfloat16()])
    assert tally.objection is None and not tally.zeros_would_pass


def test_a_row_of_one_value_may_fall_on_either_side_of_a_tie(monkeypatch):
    harness = harness_of("linear_relu")
    given = {"x": torch.tensor([[1, 2**-8]]), "weight": torch.ones(64, 2), "bias": torch.full([64], 2**-30)}
    monkeypatch.setattr(harness.reference, "inputs", lambda _: {name: x.bfloat16() for name, x in given.items()})
    asked = drawn(harness, 1, 64, 2)  # float32 loses the bias, and the tie goes down
    objections = [
        asked.tally([torch.full((1, 64), value, dtype=torch.bfloat16)])[0].objection
        for value in (1, 1 + 2**-7, 1 + 2**-6)
    ]
    assert objections[:2] == [None, None] and "too large throughout" in str(objections[2])


def test_a_float8_product_may_not_be_one_percent_high():
    asked = drawn(harness_of(FP8), 16, 128, 256)
    (tally,) = asked.tally([(1.01 * on_hopper(*asked.inputs.values())).bfloat16()])
    assert "too large throughout" in str(tally.objection)


def test_a_sum_that_stays_on_the_float8_tensor_cores_is_wrong():
    harness = harness_of(FP8)
    asked = drawn(harness, 2, 16, 4112)
    with harness.kernel(kernel(f"{FP8}/v2")) as worker:
        assert not Validator(harness, worker).judge(asked).zeros_would_pass
    fast = kernel(f"{FP8}/v2", "total += tl.dot(a, b)", "total = tl.dot(a, b, total)")
    with harness.kernel(fast) as worker, pytest.raises(KernelFault, match="values off"):
        Validator(harness, worker).judge(asked)


@pytest.mark.parametrize("version", ["v3", "v4"])
def test_free_energy_keeps_its_digits_where_a_belief_is_near_the_only_policy(version):
    """A GPU adds a product's terms one by one, which errs several times as much. So this has to leave a margin."""
    harness = harness_of("expected_free_energy")
    ranges = {"observations": "small", "beliefs": "peaks", "policies": "peaks"}
    case = Case(axes={"B": 257, "S": 64, "P": 1}, dtype="float32", ranges=ranges)
    with harness.kernel(kernel(f"expected_free_energy/{version}")) as worker:
        assert Validator(harness, worker).judge(DrawnCase(harness, case)).tolerance_used < 0.35
