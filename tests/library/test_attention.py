"""Attention's oracle, and its kernels over several tiles, which the interpreter's own cases hardly reach."""

import itertools
import math
import runpy

import pytest
import torch

from kernelmill.errors import KernelFault
from kernelmill.spec.case import Backward, Case
from kernelmill.spec.kernel import Kernel
from kernelmill.verify.drawn import DrawnCase
from kernelmill.verify.validator import Validator
from library.harnesses import SPECS, harness_of
from support import edited

FOLDER = SPECS / "attention"
CASES = [
    # Whole tiles below the diagonal, and a ragged one on it.
    Case(
        axes={"B": 1, "H": 1, "G": 1, "T": 257, "S": 257, "D": 64}, dtype="bfloat16", scalars={"causal": True}, seed=1
    ),
    # Whole tiles and a ragged one, in rows that TMA reads in place and rows that it cannot.
    Case(
        axes={"B": 1, "H": 1, "G": 1, "T": 70, "S": 130, "D": 80},
        dtype="float16",
        scalars={"causal": False},
        layouts={"q": "offset", "k": "sliced", "v": "transposed"},
        seed=2,
    ),
    # A whole band of heads and a narrow one, with two tiles each, and keys that five heads share.
    Case(axes={"B": 2, "H": 5, "G": 1, "T": 40, "S": 33, "D": 64}, dtype="float32", scalars={"causal": True}, seed=3),
]


@pytest.fixture(scope="module")
def harness():
    return harness_of("attention")


def judge(harness, source, cases):
    with harness.kernel(Kernel("kernel.py", source.encode())) as worker:
        return [Validator(harness, worker).judge(DrawnCase(harness, case)) for case in cases]


@pytest.mark.parametrize("causal", [False, True])
def test_the_oracle_follows_the_formula_when_it_takes_two_queries_at_a_time(causal):
    names = runpy.run_path(str(FOLDER / "reference.py"))
    names["oracle"].__globals__["SCORES_AT_ONCE"] = 2 * 3 * 5
    q, k, v = torch.randn(3, 1, 3, 5, 4, dtype=torch.float64)
    wanted = torch.empty_like(q)
    for h, i in itertools.product(range(3), range(5)):
        weights = [math.exp(q[0, h, i] @ k[0, h, j] / 2) for j in range(i + 1 if causal else 5)]
        wanted[0, h, i] = sum(weight * v[0, h, j] for j, weight in enumerate(weights)) / sum(weights)
    for function in "oracle", "reference", "flash":
        torch.testing.assert_close(names[function](q, k, v, causal), wanted, rtol=0, atol=1e-12)


@pytest.mark.parametrize(("causal", "T", "pairs"), [(False, 5, 25), (True, 5, 15), (True, 2, 3), (True, 7, 25)])
def test_the_floor_counts_only_the_keys_that_a_query_sees(harness, causal, T, pairs):
    case = Case(axes={"B": 2, "H": 3, "G": 3, "T": T, "S": 5, "D": 64}, dtype="float16", scalars={"causal": causal})
    assert DrawnCase(harness, case).outline.flops == 2 * 3 * pairs * 4 * 64


def test_weights_may_be_rounded_where_the_values_cancel_but_a_bias_still_shows(harness):
    axes, ranges = {"B": 8, "H": 64, "G": 64, "T": 3, "S": 3, "D": 64}, {"k": "small", "v": "tied"}
    drawn = DrawnCase(harness, Case(axes=axes, dtype="bfloat16", scalars={"causal": False}, ranges=ranges))
    torchs = harness.reference.returned(drawn.inputs)[0]
    assert drawn.tally([torchs])[0].objection is None
    assert drawn.tally([(1.02 * torchs.float()).bfloat16()])[0].objection  # all its weights may be 0.4% high at once
    axes = {"B": 1, "H": 4, "G": 4, "T": 100, "S": 100, "D": 64}
    drawn = DrawnCase(harness, Case(axes=axes, dtype="bfloat16", scalars={"causal": False}))
    assert drawn.tally([(1.01 * harness.reference.oracle(drawn.inputs)[0]).bfloat16()])[0].objection


@pytest.mark.parametrize(("heads", "keys", "q"), [(256, 7, "shifted"), (1024, 2, "unit")])
def test_float32_scores_may_be_summed_in_another_order_than_torchs(harness, heads, keys, q):
    """As tl.dot does on a GPU. Under the interpreter it shares torch's order, and so its errors."""
    axes, ranges = {"B": heads // 256, "H": 256, "G": 256, "T": keys, "S": keys, "D": 128}, {"q": q, "k": "shifted"}
    drawn = DrawnCase(harness, Case(axes=axes, dtype="float32", scalars={"causal": False}, ranges=ranges, seed=1))
    q, k, v, _ = drawn.inputs.values()
    scores = sum(q[..., [d]] * k[..., [d]].mT for d in reversed(range(128)))
    found = ((scores - scores.amax(-1, keepdim=True)) * 128**-0.5).softmax(-1) @ v
    (fair,) = drawn.tally([found])
    assert fair.objection is None and not fair.zeros_would_pass
    for wrong in 1.001 * found, harness.reference.returned(drawn.inputs | {"k": k.half().float()})[0]:
        assert drawn.tally([wrong])[0].objection


def test_a_kernel_passes_that_sums_its_scores_so(harness):
    last_partial_sum = "tl.sum(tl.cumsum(q[:, None] * k[None, :], 2) * (tl.arange(0, BLOCK_D) == BLOCK_D - 1), 2)"
    source = edited(
        (FOLDER / "v1.py").read_text(),
        'CAUSAL), tl.dot(q, k.T, input_precision="ieee")',
        f"CAUSAL), {last_partial_sum}",
    )
    axes, ranges = {"B": 1, "H": 64, "G": 64, "T": 7, "S": 7, "D": 128}, {"q": "shifted", "k": "shifted"}
    (passed,) = judge(
        harness, source, [Case(axes=axes, dtype="float32", scalars={"causal": False}, ranges=ranges, seed=1)]
    )
    assert not passed.zeros_would_pass


def test_a_weight_that_is_made_again_from_a_huge_score_may_be_off_by_a_factor(harness):
    axes, ranges = {"B": 1, "H": 2, "T": 1, "D": 80, "G": 1, "S": 97}, {"q": "shifted", "k": "shifted"}
    case = Case(axes=axes, dtype="float32", scalars={"causal": False}, ranges=ranges, seed=982567192620827941)
    source = (FOLDER / "v3.py").read_text()
    assert judge(harness.with_backward(), source, [case.model_copy(update={"backward": Backward()})])


@pytest.mark.parametrize("version", ["v1", "v2", "v3"])
def test_a_version_is_right_over_several_tiles(harness, version):
    assert not any(passed.zeros_would_pass for passed in judge(harness, (FOLDER / f"{version}.py").read_text(), CASES))


@pytest.mark.parametrize(
    ("case", "right", "wrong"),
    [
        (0, "total * fade[:, None]", "total"),
        (1, "(ROWS, 1), S - 1,", "(ROWS, 1), S,"),
        (2, "heads - first", "heads"),
    ],
)
def test_those_cases_show_a_fault_between_tiles(harness, case, right, wrong):
    with pytest.raises(KernelFault, match=r"values off|too small throughout"):
        judge(harness, edited((FOLDER / "v3.py").read_text(), right, wrong), [CASES[case]])


def test_the_gluon_version_is_right_in_float32_and_otherwise_needs_a_gpu(harness):
    source = (FOLDER / "v4.py").read_text()
    assert not judge(harness, source, CASES[2:])[0].zeros_would_pass
    with pytest.raises(KernelFault, match="`attend` is a Gluon kernel") as raised:
        judge(harness, source, CASES[:1])
    assert raised.value.verdict == "unsupported"


def test_the_gluon_version_compiles_without_spills(harness):
    with harness.kernel(Kernel("v4.py", (FOLDER / "v4.py").read_bytes()), "compile") as compiler:
        (kernel,) = harness.compile(compiler, CASES[0])
    assert (kernel.name, kernel.spilled_bytes) == ("attend", 0)
