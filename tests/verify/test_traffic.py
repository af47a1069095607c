"""The least bytes of ops that index their inputs or change them."""

import pytest
import torch

from kernelmill.records.op import SpecRecord
from kernelmill.spec.model import Spec
from kernelmill.verify.cases.sizes import scaled_down
from kernelmill.verify.oracle.reference import Reference
from kernelmill.verify.oracle.traffic import least_bytes
from library.harnesses import SPECS, harness_of

ROW = 16 * 4  # bytes
INPUTS = {"cache": torch.randn(100, 16), "x": torch.randn(4, 16), "at": torch.tensor([7, 3, 7, 50])}
WITHIN = "(torch.arange(100) < at[:, None])"


def rows_moved(body, **keys):
    """Beside the indices."""
    inputs = {name: {"shape": list(tensor.shape)} for name, tensor in INPUTS.items()}
    spec = Spec(op="op", inputs=inputs, dtypes=["float32"], workloads=[{}], **keys)
    source = f"import torch\nimport torch.nn.functional as F\ndef reference(cache, x, at): {body}"
    reference = Reference(SpecRecord(spec=spec, reference_source=source), "cpu")
    outline = reference.outline(spec.workload_cases[0], INPUTS)
    return (least_bytes(reference, INPUTS, outline) - INPUTS["at"].nbytes) / ROW


@pytest.mark.parametrize(
    ("result", "rows"),
    [
        ("cache[at] + x", 3),
        ("F.embedding(at, cache.double()).float() + x", 3),
        ("(cache * 2).T.index_select(1, at).T + x", 3),
        ("cache.view(100, 2, 8)[:, 1].half()[at].repeat(1, 2) + x", 1.5),
        ("cache.gather(0, at[:, None].expand(4, 16)) + x", 3),
        ("cache.expand(4, 100, 16)[torch.arange(4), at] + x", 3),
        ("cache.take(at)[:, None] + x", 3 / 16),
        ("F.embedding_bag(at[:, None], cache) + x", 3),
        ("torch.stack([cache[each] for each in at.tolist()]) + x", 3),
        ("cache.cumsum(0)[at] + x", 100),
        ("cache[at] + cache.relu().amax(0) + x", 100),
        ("cache.view(torch.int16)[at].view(torch.float32) + x", 100),
        (f"cache.masked_fill(~{WITHIN}[..., None], 0).sum(1) + x", 50),
        (f"(cache * {WITHIN}[..., None]).sum(1) + x", 50),
        (f"{WITHIN}.float() @ cache + x", 50),
        (f"torch.where({WITHIN}, x @ cache.T / 4, -torch.inf).softmax(-1) @ cache", 50),
        (f"F.scaled_dot_product_attention(x[None, None], *[cache[None, None]] * 2, {WITHIN})", 50),
        ("torch.where(x > 0, cache[:4], 0) + cache[at]", 6),
    ],
)
def test_only_what_a_result_depends_on_is_read(result, rows):
    assert rows_moved(f"return {result}") == rows + 8  # x is read, and a result of its size is written


@pytest.mark.parametrize(
    ("body", "rows"),
    [
        ("cache[at] = x", 4 + 3),
        ("return cache.index_copy_(0, at, x)", 4 + 3),
        ("cache.view(50, 2, 16)[at // 2, at % 2] = x", 4 + 3),
        ("cache.index_add_(0, at, x)", 4 + 3 + 3),
        ("cache[at] += x", 4 + 3 + 3),
        ("cache[:4] = x; return cache[:10].sum(0)", 4 + 4 + 6 + 1),
        ("return cache.mul_(x[0])", 1 + 100 + 100),
        ("return cache.copy_(x[0])", 1 + 100),
    ],
)
def test_a_change_in_place_is_written_once_and_read_if_it_depends_on_the_old_value(body, rows):
    assert rows_moved(body, mutates=["cache"]) == rows


def test_the_specs_own_figure_wins():
    assert rows_moved("return cache[at]", bytes=32 + 9 * ROW) == 9


def test_decode_attention_counts_the_cache_up_to_each_length():
    harness = harness_of("decode_attention")
    case = scaled_down(harness.spec, harness.spec.workload_cases[2], harness.device.budget)
    outline = harness.reference.outline(case, inputs := harness.reference.inputs(case))
    cached = 2 * int(inputs["lengths"].sum()) * inputs["k_cache"][0, 0].nbytes
    assert least_bytes(harness.reference, inputs, outline) == pytest.approx(cached + 2 * inputs["q"].nbytes, rel=0.01)


WITH_INTEGERS = {path.parent.name for path in SPECS.glob("*/spec.yaml") if "int" in path.read_text()}


@pytest.mark.parametrize("op", sorted(WITH_INTEGERS - {"decode_attention"}))
def test_the_librarys_other_ops_move_all_their_inputs(op):
    harness = harness_of(op)
    for whole in harness.spec.workload_cases:
        case = scaled_down(harness.spec, whole, harness.device.budget)
        outline = harness.reference.outline(case, inputs := harness.reference.inputs(case))
        assert least_bytes(harness.reference, inputs, outline) == outline.least_bytes


def test_a_gradient_that_two_inputs_share_is_written_once():
    harness = harness_of("add_rms_norm").with_backward()
    case = harness.spec.workload_cases[0].model_copy(update={"axes": {"M": 500, "N": 500}})
    outline = harness.reference.outline(case, harness.reference.inputs(case))
    assert outline.least_bytes // (2 * 500 * 500) <= 4 + 2 + 2 + 1  # forward, upstream, at most both inputs again, dx


def test_every_gradient_of_a_case_too_large_to_run_is_counted(monkeypatch):
    harness = harness_of("rms_norm").with_backward()
    case = harness.spec.workload_cases[0].model_copy(update={"axes": {"M": 50, "N": 64}})
    inputs = harness.reference.inputs(case)
    on_values = harness.reference.outline(case, inputs).least_bytes
    monkeypatch.setattr("kernelmill.verify.oracle.reference._HUGE_ELEMENTS", 1)
    assert harness.reference.outline(case, inputs).least_bytes == on_values
