"""The tolerance by itself, on results that torch computes in a known way."""

import pytest
import torch

from kernelmill.records.op import SpecRecord
from kernelmill.spec.case import Case
from kernelmill.spec.model import Spec
from kernelmill.verify.oracle import chunks
from kernelmill.verify.oracle.reference import Reference
from kernelmill.verify.tolerance import compare
from kernelmill.verify.tolerance.allowance import ORACLE, THOROUGH, Allowance
from kernelmill.verify.tolerance.compare import Tally
from verify.in_torch import first_objection, harness_for

SIZES = {"M": 96, "K": 1024, "N": 80}
MATRICES = {"a": {"shape": ["M", "K"]}, "b": {"shape": ["K", "N"]}}
ROWS = {"x": {"shape": ["M", "K"]}}


def reference_of(body, inputs, dtype="float32", **keys):
    axes = {axis: SIZES[axis] for given in inputs.values() for axis in given["shape"]}
    spec = Spec.model_validate({"op": "op", "inputs": inputs, "dtypes": [dtype], "workloads": [axes], **keys})
    source = f"import torch\ndef reference({', '.join(inputs)}):\n    return {body}"
    return Reference(SpecRecord(spec=spec, reference_source=source), "cpu")


def tally(body, inputs, dtype, candidate, ranges=(), depth=THOROUGH, **keys):
    reference = reference_of(body, inputs, dtype, **keys)
    case = reference.spec.workload_cases[0].model_copy(update={"ranges": dict(ranges)})
    given = reference.inputs(case)
    found = candidate(*given.values())
    (expected,) = Allowance(reference, given, reference.outline(case, given), seed=1).expectations([found], depth)
    result = Tally()
    result.add(found, expected, [0] * found.ndim)
    return result


def term_by_term(a, b):
    total = torch.zeros(len(a), b.shape[1])
    for column, row in zip(a.T, b, strict=True):
        total += column[:, None] * row
    return total


def with_one(values, value):
    values[5, 7] = value
    return values


def through_tf32(a, b):
    return torch.matmul(*((factor.view(torch.int32) & ~0x1FFF).view(torch.float32) for factor in (a, b)))


@pytest.mark.parametrize(
    ("dtype", "candidate", "objection"),
    [
        ("float32", term_by_term, None),
        ("float32", lambda a, b: (a.double() @ b.double()).float(), None),
        ("bfloat16", lambda a, b: (a.float() @ b.float()).bfloat16(), None),
        ("float32", through_tf32, "values off"),
        ("float32", lambda a, b: with_one(a @ b, torch.nan), "1 of 7680 values off, worst at [5, 7]: got nan,"),
        ("float32", lambda a, b: with_one(a @ b, torch.inf), "1 of 7680 values off"),
        ("bfloat16", lambda a, b: (1.01 * (a.float() @ b.float())).bfloat16(), "too large throughout"),
        ("bfloat16", lambda a, b: (a.float() @ b.float() * (1 + 0.015 * torch.eye(96)[3:4].T)).bfloat16(), "row [3]"),
        ("float16", lambda a, b: sum(a[:, at : at + 4] @ b[at : at + 4] for at in range(0, 1024, 4)), "values off"),
    ],
)
def test_a_product(dtype, candidate, objection):
    found = tally("a @ b", MATRICES, dtype, candidate).objection
    assert found is None if objection is None else objection in str(found)


def test_a_long_sum_of_like_signs_may_be_taken_term_by_term():
    found = tally(
        "(a.double() @ b.double()).to(a.dtype)", MATRICES, "float32", term_by_term, {"a": "shifted", "b": "shifted"}
    )
    assert found.objection is None and found.worst < 0.5


def test_tf32_passes_where_the_spec_allows_it():
    assert tally("a @ b", MATRICES, "float32", through_tf32, precision="tf32").objection is None


def test_attention_may_round_its_probabilities_to_the_half_dtype():
    def flash(x):
        weights = (x.float() @ x.float().T / 1024).exp()
        return (weights.bfloat16().float() @ x.float() / weights.sum(-1, keepdim=True)).bfloat16()

    assert tally("(x @ x.T / 1024).softmax(-1) @ x", ROWS, "bfloat16", flash).objection is None


def test_a_value_may_fall_on_either_side_of_a_jump_that_float32_cannot_place():
    def by_a_reciprocal(x):
        return (x * (1 / 0.0003)).floor()

    drawn = "(x / 0.0003).floor()", ROWS, "float32"
    assert tally(*drawn, by_a_reciprocal).objection is None
    assert "values off" in str(tally(*drawn, by_a_reciprocal, depth=ORACLE).objection)
    assert "values off" in str(tally(*drawn, lambda x: by_a_reciprocal(x.half().float())).objection)


def test_small_probabilities_count_beside_large_ones():
    def flushed(x):  # 1e-6 would be at the edge of these rows' float32 noise, on either side by the draw
        return (exact := (4 * x.float()).softmax(-1)).where(exact > 1e-5, 0.0).bfloat16()

    assert "values off" in str(tally("(4 * x).softmax(-1)", ROWS, "bfloat16", flushed).objection)


def test_an_exponential_may_flush_what_is_below_float32s_normal_numbers():
    def flushed(x):
        return (small := (x / 4 - 90).exp()).where(small >= 2.0**-126, 0.0) * 1e6

    assert tally("(x / 4 - 90).exp() * 1e6", ROWS, "float32", flushed).objection is None
    assert "values off" in str(tally("(x / 4 - 80).exp() * 1e6", ROWS, "float32", lambda x: 0 * x).objection)


def test_a_large_output_is_compared_in_slices_with_the_same_finding(monkeypatch):
    drawn = "a @ b", MATRICES, "float32", lambda a, b: with_one(a @ b, 1e3)
    whole = tally(*drawn, depth=ORACLE)
    monkeypatch.setattr(compare, "_AT_ONCE", 200)
    sliced = tally(*drawn, depth=ORACLE)
    assert (sliced.objection, sliced.values) == (whole.objection, whole.values) and sliced.objection.place == [5, 7]


def test_a_jump_in_the_op_does_not_widen_the_tolerance():
    assert tally("(8 * x).floor()", ROWS, "bfloat16", lambda x: (8 * x).round()).objection
    assert tally("8 * x.floor()", ROWS, "bfloat16", lambda x: 8 * (x.ceil() - 1)).objection


def test_a_reference_that_casts_to_float32_still_gives_a_float64_oracle():
    (truth,) = reference_of("(x.float() + torch.ones(1) / 3).to(x.dtype)", ROWS).oracle({"x": torch.zeros(1, 1)})
    assert truth.item() == 1 / 3


def test_rows_of_one_value_do_not_rest_on_torchs_luck(monkeypatch):
    def by_exp(x):
        return 0.5 * x * (2 - 2 / ((2 * 0.7978845608028654 * (x + 0.044715 * x**3)).exp() + 1))

    monkeypatch.setitem(SIZES, "M", 16385)
    monkeypatch.setitem(SIZES, "K", 1)
    assert tally("torch.nn.functional.gelu(x, approximate='tanh')", ROWS, "float32", by_exp).objection is None


def test_a_kernel_may_see_a_tail_that_the_oracle_cancels_to_zero(monkeypatch):
    def by_sigmoid(x):
        return x * (2 * 0.7978845608028654 * (x + 0.044715 * x**3)).sigmoid()

    monkeypatch.setitem(SIZES, "K", 1)
    drawn = "torch.nn.functional.gelu(x - 11, approximate='tanh')", ROWS, "float32"
    assert tally(*drawn, lambda x: by_sigmoid(x - 11)).objection is None
    assert "values off" in str(tally(*drawn, lambda x: by_sigmoid(x - 11), depth=ORACLE).objection)
    assert "values off" in str(tally(*drawn, lambda x: by_sigmoid(x - 11) - 1e-4).objection)


def test_a_loss_may_be_log_sum_exp_less_a_logit(monkeypatch):
    monkeypatch.setitem(SIZES, "K", 2)
    logits, body = (
        {"x": {"shape": ["M", "K"], "values": "logits"}},
        "-x.log_softmax(-1).amax(-1, keepdim=True).mean(-1)",
    )
    found = tally(body, logits, "float32", lambda x: x.logsumexp(-1) - x.amax(-1), {"x": "sunken"})
    assert found.objection is None


def test_an_integer_may_be_as_float32_rounds_it():
    body = "(x * 12.7).round().to(torch.int8)"
    assert tally(body, ROWS, "bfloat16", lambda x: (x.float() * 12.7).round().to(torch.int8)).objection is None


def test_integers_are_exact():
    assert tally("x.argmax(-1)", ROWS, "float32", lambda x: x.argmax(-1)).objection is None
    assert "96 of 96" in str(tally("x.argmax(-1)", ROWS, "float32", lambda x: x.argmax(-1) + 1).objection)


def test_a_result_of_zeros_proves_nothing():
    assert tally("x - x", ROWS, "float32", torch.zeros_like).zeros_would_pass


@pytest.mark.parametrize(
    ("body", "axes"),
    [
        ("x.relu()", ["M", "K"]),
        ("x.softmax(-1)", ["M"]),
        ("x / x.sum()", []),
        ("x[:, 1:] - x[:, :-1]", ["M"]),  # the pieces agree with the whole, but leave out what lies between them
    ],
)
def test_the_axes_along_which_nothing_mixes_are_found(body, axes):
    reference = reference_of(body, ROWS)
    assert chunks.separable_axes(reference, reference.spec.workload_cases[0]) == axes


def test_chunks_cover_the_output_once(monkeypatch):
    monkeypatch.setattr(chunks, "CHUNK_ELEMENTS", 20000)
    reference = reference_of("(a @ b).T", MATRICES)
    spec, case = reference.spec, reference.spec.workload_cases[0]
    inputs = reference.inputs(case)
    pieces, total = (
        list(chunks.chunks(reference, ["M"], case, inputs, reference.outline(case, inputs))),
        torch.zeros(80, 96),
    )
    for chunk in pieces:
        (part,) = reference.oracle(chunk.inputs)
        chunks.region(total, chunk.origin_in(total, part, spec), part).add_(part)
    assert len(pieces) == 5
    torch.testing.assert_close(total, reference.oracle(inputs)[0].float())


def test_a_chunk_is_aligned_as_cublas_wants_the_scales_of_a_product(monkeypatch):
    monkeypatch.setattr(chunks, "CHUNK_ELEMENTS", 2**14)
    monkeypatch.setitem(SIZES, "M", 17)
    reference = reference_of("x * scale[:, None]", ROWS | {"scale": {"shape": ["M"]}})
    case = reference.spec.workload_cases[0]
    inputs = reference.inputs(case)
    _, second = chunks.chunks(reference, ["M"], case, inputs, reference.outline(case, inputs))
    assert second.inputs["scale"].data_ptr() % 16 == 0 and second.inputs["scale"].equal(inputs["scale"][9:])


def test_a_float32_sum_of_equal_terms_may_err_the_same_way_at_every_step():
    harness = harness_for({name: {"shape": ["K", "N"]} for name in "ab"}, "(a * b).sum(0)", {"K": 9, "N": 8})
    case = Case(axes={"K": 30000, "N": 8}, dtype="float32", layouts=dict.fromkeys("ab", "broadcast"))
    assert first_objection(harness, "sum(a * b)", [case]) is None
    assert first_objection(harness, "(a * b).sum(0) * 1.01", [case])
    assert first_objection(harness, "(a * b)[1:].sum(0)", [case.model_copy(update={"layouts": {"a": "broadcast"}})])


def test_half_of_the_least_float16_may_be_rounded_up_where_the_terms_cancel():
    made = """
def make_inputs(sizes, dtype, generator, device):
    return {"a": torch.tensor([[1, -0.9]], dtype=dtype), "b": torch.full((2, 1), 1000, dtype=dtype)}
"""
    harness = harness_for(MATRICES, "(a * 2**-25) @ b", {"M": 1, "K": 2, "N": 1}, ["float16"], made)
    cases = [harness.spec.workload_cases[0].model_copy(update={"seed": seed}) for seed in range(10)]
    assert first_objection(harness, "(a.float() * 2**-25 * (1 + 2**-22)).half() @ b", cases) is None
    assert first_objection(harness, "(a * 2**-25 + 4 * 2**-24) @ b", cases)


@pytest.mark.parametrize(
    ("operand", "passes"),
    [("a * 255.87", True), ("a * 250", False), ("(a.float() * 256).clamp(max=65504).half()", False)],
)
def test_an_operand_may_overflow_only_if_it_is_within_some_roundings_of_the_largest_float16(operand, passes):
    made = """
def make_inputs(sizes, dtype, generator, device):
    return {"a": torch.full((1, 1), 256, dtype=dtype), "b": torch.full((1, 1), 0.5, dtype=dtype)}
"""
    harness = harness_for(MATRICES, f"({operand}) @ b", dict.fromkeys("MKN", 1), ["float16"], made)
    assert (first_objection(harness, "(a * 256) @ b", harness.spec.workload_cases) is None) == passes
