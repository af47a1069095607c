"""The rules for a backward pass, on autograd functions that are written in torch and judged in this process."""

import contextlib

import pytest
import torch

from kernelmill.errors import KernelFault, SpecError
from kernelmill.execution.worker.backward import RECIPE, UPSTREAM, Caller
from kernelmill.spec.model import Spec
from kernelmill.verify.tolerance.allowance import Allowance
from verify.in_torch import cases_of, first_objection, harness_for

ROWS = {"x": {"shape": ["M", "N"]}, "w": {"shape": ["N"]}}
HEADS = {name: {"shape": ["H", "S", 16]} for name in "qkv"}


def scaling(fault=""):
    """Of x by w, beside twice x."""
    kept = {}

    class Scale(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, w):
            ctx.save_for_backward(x.clone() if fault == "uses up what it saved" else x, w)
            ctx.set_materialize_grads(False)
            kept[x.shape] = x
            return x * w, 2 * x

        @staticmethod
        def backward(ctx, dy, dz):
            x, w = ctx.saved_tensors
            x = kept[x.shape] if fault == "keeps x in a global" else x
            x = ctx.saved_tensors[0] if fault == "unpacks twice" else x
            dz = dy if dz is None and fault == "takes one gradient for the other" else dz
            dy, dz = (torch.zeros_like(x) if each is None else each for each in (dy, dz))
            terms = x.mul_(dy) if fault == "uses up what it saved" else x.float() * dy
            dw = sum(terms.to(x.dtype), torch.zeros_like(w)) if fault == "sums in half" else terms.sum(0)
            dx = dy.float() * w + 2 * dz.float()
            dx = dx.nan_to_num() if fault == "loses a NaN" else dx
            dw = dw.nan_to_num() if fault == "loses a NaN" else dw
            is_frozen = fault == "skips too much" and not ctx.needs_input_grad[0]
            return dx, None if is_frozen else dw

    return Scale.apply


@pytest.fixture(scope="module")
def harness():
    return harness_for(ROWS, "x * w, 2 * x", {"M": 600, "N": 48}, gradients=["x", "w"]).with_backward()


def test_a_right_backward_pass_passes_in_every_scenario(harness):
    cases = cases_of(harness, every=8)
    assert len({case.backward.scenario for case in cases}) == 7
    assert first_objection(harness, scaling(), cases) is None


@pytest.mark.parametrize(
    ("fault", "words"),
    [
        ("keeps x in a global", "after a second forward call"),
        ("takes one gradient for the other", "with output 2 unused"),
        ("skips too much", "(frozen)"),
        ("loses a NaN", "upstream gradient (with one NaN)"),
    ],
)
def test_a_fault_shows_in_its_scenario(harness, fault, words):
    assert words in first_objection(harness, scaling(fault), cases_of(harness, every=100))


def test_a_running_sum_in_half_precision_is_wrong(harness):
    case = harness.spec.workload_cases[0].model_copy(update={"dtype": "bfloat16"})
    assert first_objection(harness, scaling("sums in half"), [case])


@pytest.mark.parametrize(
    ("fault", "words"), [("uses up what it saved", "modified by an inplace"), ("unpacks twice", "already unpacked")]
)
def test_what_autograd_refuses_in_a_scenario_is_raised(harness, fault, words):
    with pytest.raises(RuntimeError, match=words):
        first_objection(harness, scaling(fault), cases_of(harness, every=100))


def test_a_result_that_is_detached_is_wrong(harness):
    with pytest.raises(KernelFault, match="no backward pass here"):
        first_objection(harness, "(x * w).detach(), (2 * x).detach()")


class Flash(torch.autograd.Function):
    """Saves its rounded result and one logarithm for each row, and rounds the operands of each product."""

    @staticmethod
    def forward(ctx, q, k, v):
        scores = q.float() @ k.float().mT / 4
        out = (scores.softmax(-1).to(q.dtype).float() @ v.float()).to(q.dtype)
        ctx.save_for_backward(q, k, v, out, scores.logsumexp(-1, keepdim=True))
        return out

    @staticmethod
    def backward(ctx, dout):
        dtype, (q, k, v, out, lse, dout) = dout.dtype, (each.float() for each in (*ctx.saved_tensors, dout))
        weights = (q @ k.mT / 4 - lse).exp()
        slopes = (weights * (dout @ v.mT - (dout * out).flip(-1).sum(-1, keepdim=True))).to(dtype).float()
        return slopes @ k / 4, slopes.mT @ q / 4, weights.to(dtype).float().mT @ dout


def test_attention_may_be_differentiated_as_flash_attention_is():
    body = "(q @ k.mT / 4).float().softmax(-1).to(v.dtype) @ v"
    harness = harness_for(HEADS, body, {"H": 64, "S": 30}, gradients=list("qkv")).with_backward()
    assert first_objection(harness, Flash.apply, cases_of(harness, every=4)[::2]) is None


def test_the_rounding_of_attentions_saved_result_does_not_average_out_over_many_keys():
    body = "(q @ k.mT / 4).float().softmax(-1).to(v.dtype) @ v"
    harness = harness_for(HEADS, body, {"H": 1, "S": 700}, gradients=list("qkv")).with_backward()
    far = harness.spec.workload_cases[0].model_copy(update={"dtype": "float16", "ranges": {"v": "shifted"}})
    assert first_objection(harness, Flash.apply, [far.model_copy(update={"seed": seed}) for seed in range(3)]) is None


@pytest.mark.parametrize(("off", "is_right"), [(0, True), (2**-20, False)])
@pytest.mark.parametrize(
    "body",
    [
        "F.layer_norm(x, [3], w, eps=1.0)",
        "F.layer_norm(x, [3], eps=1.0) * w",
        "(x - x.mean(1, True)) * w",
        "(x - x.sum(1, True) / 3) * w",
    ],
)
def test_a_mean_may_take_a_rounded_reciprocal_though_all_rows_then_err_one_way(body, off, is_right):
    rows = {"x": {"shape": ["M", 3]}, "w": {"shape": [3]}}
    harness = harness_for(rows, body, {"M": 2**16}, ["float32"], gradients=["w"]).with_backward()
    changes = {"ranges": {"x": "shifted"}, "layouts": {UPSTREAM: "broadcast"}}
    norm = "c = c * (c.square().mean(-1, True) + 1).rsqrt();" * ("norm" in body)
    kernel = f"c = x - x.sum(-1, True) * {(1 + off) / 3}; {norm} c * w"
    found = first_objection(harness, kernel, [harness.spec.workload_cases[0].model_copy(update=changes)])
    assert (found is None) == is_right


@pytest.mark.parametrize(("factor", "is_right"), [(1, True), (1 + 2**-14, False)])
def test_a_router_may_be_differentiated_as_a_softmax_of_its_chosen_logits(factor, is_right):
    logits = {"x": {"shape": ["M", "E"], "values": "logits"}}
    body = "w = x.softmax(-1).topk(2)[0]; w / w.sum(-1, True)"
    harness = harness_for(logits, body, {"M": 40, "E": 256}, ["float32"], gradients=["x"]).with_backward()
    cases = [harness.spec.workload_cases[0].model_copy(update={"ranges": {"x": "outliers"}})]
    kernel = f"y = x.topk(2)[0].softmax(-1); y.detach() + (y - y.detach()) * {factor}"
    cases.append(harness.spec.workload_cases[0])
    assert (first_objection(harness, kernel, cases) is None) == is_right


def test_a_reference_may_use_sgn_whose_gradient_has_no_memory():
    harness = harness_for(ROWS, "x.sgn() * x * w", {"M": 8, "N": 9}, gradients=["x"]).with_backward()
    assert first_objection(harness, "x.abs() * w", harness.spec.workload_cases) is None


def test_an_embedding_bag_with_fewer_bags_than_words_has_gradients():
    inputs = {"table": {"shape": ["V", "D"]}, "words": {"shape": ["B", 3], "values": {"index": "V"}}}
    body, sizes = "F.embedding_bag(words, table)", {"V": 50, "D": 8, "B": 4}
    harness = harness_for(inputs, body, sizes, gradients=["table"]).with_backward()
    harness.reference.outline(case := harness.spec.workload_cases[0], harness.reference.inputs(case))
    assert first_objection(harness, "table[words].mean(1)", [case]) is None
    assert first_objection(harness, "y = table[words].mean(1); 3 * y - 2 * y.detach()", [case])


def test_where_autograd_gives_nan_a_kernel_may_give_a_number():
    class Length(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.save_for_backward(x)
            return x.norm(dim=1)

        @staticmethod
        def backward(ctx, dy):
            (x,) = ctx.saved_tensors
            return dy[:, None] * (x / x.norm(dim=1, keepdim=True)).nan_to_num()

    harness = harness_for({"x": ROWS["x"]}, "x.square().sum(1).sqrt()", {"M": 8, "N": 9}, gradients=["x"])
    harness = harness.with_backward()
    case = harness.spec.workload_cases[0].model_copy(update={"ranges": {"x": "zeros"}})
    assert first_objection(harness, Length.apply, [case]) is None


def test_an_op_that_works_in_place_has_gradients_too():
    harness = harness_for(ROWS, "x.mul_(3).add_(w)", {"M": 8, "N": 9}, gradients=["x", "w"], mutates=["x"])
    harness = harness.with_backward()
    cases = cases_of(harness, every=100)[:20]
    assert first_objection(harness, "x.add_(w / 3).mul_(3)", cases) is None
    assert first_objection(harness, "x.mul_(3).add_(w.detach())", cases)


@pytest.mark.parametrize(
    ("gradients", "words"),
    [(["y"], "the tensor inputs are x and at"), (["x", "x"], "twice"), (["at"], "int64: only floats")],
)
def test_a_spec_names_only_inputs_that_can_have_a_gradient(gradients, words):
    inputs = {"x": {"shape": ["N"]}, "at": {"shape": ["N"], "values": {"index": "N"}}}
    with pytest.raises(ValueError, match=words):
        Spec(op="op", inputs=inputs, dtypes=["float32"], workloads=[{"N": 4}], gradients=gradients)


def test_a_check_needs_one_for_the_gradients_beside_it():
    with pytest.raises(SpecError, match="define check_gradients"):
        harness_for(ROWS, "x * w", {"M": 8, "N": 9}, extra="def check(*_): pass", gradients=["x"])


def test_a_row_of_one_value_may_be_rounded_to_either_neighbour():
    """Each row of v's gradient is one sum of rounded weights, if the upstream gradient is one number."""
    body = "(q @ k.mT / 4).float().softmax(-1).to(v.dtype) @ v"
    heads = HEADS | {"v": {"shape": ["H", "S", 64]}}
    harness = harness_for(heads, body, {"H": 128, "S": 65}, ["float16"], gradients=["v"]).with_backward()
    changes = {"ranges": {"k": "small", UPSTREAM: "shifted"}, "layouts": {UPSTREAM: "expanded"}}
    cases = [harness.spec.workload_cases[0].model_copy(update=changes | {"seed": seed}) for seed in range(2)]
    assert first_objection(harness, Flash.apply, cases) is None


@pytest.mark.parametrize("marks", [True, False])
def test_an_input_that_is_changed_in_place_has_to_be_marked_dirty(marks):
    class Halve(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            x.data.mul_(0.5)
            ctx.mark_dirty(*[x] * marks)
            return x

        @staticmethod
        def backward(ctx, dy):
            return dy / 2

    given = {"x": torch.ones(3), UPSTREAM: torch.ones(3), RECIPE: {"trained": ["x"], "used": [0], "scenario": "plain"}}
    with contextlib.nullcontext() if marks else pytest.raises(KernelFault, match="mark_dirty"):
        assert Caller(Halve.apply, (), ["x"], contextlib.nullcontext)(given)[1].tolist() == [0.5] * 3


@pytest.fixture
def without_torchs_own_run(monkeypatch):
    """It may happen to err as the kernel does, but on another device it need not."""
    monkeypatch.setattr(Allowance, "_add_torchs", lambda _: None)


def test_a_weight_too_small_for_float16_may_give_a_slope_that_is_rounded_up(without_torchs_own_run):
    made = """
def make_inputs(sizes, dtype, generator, device):
    q, k, v = torch.randn(3, *sizes.values(), 16, generator=generator)
    return {"q": (q + 1000).half(), "k": (k / 80).half(), "v": (4 * v).half()}
"""
    body = "(q.float() @ k.float().mT / 4).softmax(-1).to(v.dtype) @ v"
    harness = harness_for(HEADS, body, {"H": 8192, "S": 2}, ["float16"], made, gradients=["k"]).with_backward()
    assert first_objection(harness, Flash.apply, harness.spec.workload_cases) is None


def test_a_backward_pass_may_add_up_the_scores_in_another_order(without_torchs_own_run):
    class Reordered(Flash):
        @staticmethod
        def forward(ctx, q, k, v):
            scores = q.flip(-1) @ k.flip(-1).mT / 4
            ctx.save_for_backward(q, k, v, out := scores.softmax(-1) @ v, scores.logsumexp(-1, keepdim=True))
            return out

    body = "(q @ k.mT / 4).softmax(-1) @ v"
    harness = harness_for(HEADS, body, {"H": 512, "S": 2}, ["float32"], gradients=["v"]).with_backward()
    case = harness.spec.workload_cases[0].model_copy(update={"ranges": {"q": "shifted"}})
    assert first_objection(harness, Reordered.apply, [case]) is None
    assert first_objection(harness, f"y = {body}; 1.05 * y - 0.05 * y.detach()", [case])
