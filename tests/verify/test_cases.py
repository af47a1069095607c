import itertools
import math

import pytest
import torch
import yaml

from kernelmill.execution.devices.base import Budget
from kernelmill.spec.case import Case
from kernelmill.spec.inputs import TensorInput
from kernelmill.spec.loader import load_spec
from kernelmill.spec.model import Spec
from kernelmill.verify.cases.layouts import layouts_of, place
from kernelmill.verify.cases.ranges import drawing_of, ranges_of, special_ranges_of
from kernelmill.verify.cases.scans import with_slow_decays
from kernelmill.verify.cases.schedule import other_paths, schedule
from kernelmill.verify.cases.sizes import cost, fits, resized
from kernelmill.verify.drawn import DrawnCase
from support import CHECKOUT
from verify.in_torch import harness_for

ROOMY = Budget(math.inf, math.inf, math.inf)
CONSTRAINED = Spec.model_validate(
    yaml.safe_load("""
op: window
reference: torch.add
inputs:
  x: {shape: ["...", B, H, D]}
  w: {shape: [R, D]}
  P: {int: [0, 2]}
dtypes: [float32, bfloat16]
axes: {B: {min: 0}, H: {multiple_of: 3}, D: {choice: [64, 128]}}
where: ["H + 2*P >= R"]
workloads: [{B: 8, H: 300, D: 128, R: 7}]
""")
)


def library(op):
    return load_spec(CHECKOUT / "specs" / op)


@pytest.mark.parametrize("seed", range(5))
def test_every_case_keeps_its_spec_and_none_outgrows_the_workloads(seed):
    cases = schedule(CONSTRAINED, ROOMY, seed).generated
    assert len(cases) > 40
    assert [CONSTRAINED.objection(case) for case in cases] == [None] * len(cases)
    assert max(cost(CONSTRAINED, case).elements for case in cases) <= 8 * 300 * 128
    assert {0, 1, 8} <= {case.axes["B"] for case in cases}
    assert {case.scalars["P"] for case in cases} == {0, 1, 2}
    assert {len(case.batch) for case in cases} == {0, 1, 2}


def test_axes_that_a_relation_ties_still_vary_and_scale_down():
    tied = {"inputs": {"x": {"shape": ["H", "G"]}}, "where": ["H == 4*G"], "workloads": [{"H": 4096, "G": 1024}]}
    spec = Spec.model_validate({"op": "tied", "dtypes": ["float32"], **tied})
    plan = schedule(spec, Budget(2**18, 2**23, 130), 0)
    assert plan.workloads[0].axes == {"H": 128, "G": 32}
    assert len(plan.generated) >= 48 and len({case.axes["G"] for case in plan.generated}) > 5


def test_a_product_gets_each_operand_transposed_at_sizes_that_its_fast_path_takes():
    cases = schedule(library("matmul"), Budget(2**18, 2**23, 130), 0).generated
    fast = [c.layouts for c in cases if c.dtype == "bfloat16" and all(size % 128 == 0 for size in c.axes.values())]
    assert all(views in fast for views in ({"a": "transposed"}, {"b": "transposed"}, {"a": "sliced", "b": "sliced"}))


def test_a_product_gets_ragged_numbers_of_aligned_rows():
    cases = [case for seed in range(3) for case in schedule(library("matmul"), ROOMY, seed).generated]
    assert sum(c.axes["M"] % 2 and c.axes["K"] % 16 == c.axes["N"] % 16 == 0 and not c.layouts for c in cases) >= 4


def test_a_seed_gives_the_same_cases_and_another_gives_others():
    assert schedule(CONSTRAINED, ROOMY, 1) == schedule(CONSTRAINED, ROOMY, 1) != schedule(CONSTRAINED, ROOMY, 2)


@pytest.mark.parametrize("seed", range(3))
def test_dtypes_ranges_and_layouts_meet_in_every_pair(seed):
    spec = library("softmax")
    met = [
        (c.dtype, c.ranges.get("x", "unit"), c.layouts.get("x", "dense")) for c in schedule(spec, ROOMY, seed).generated
    ]
    levels = [spec.dtypes, ranges_of(spec.tensors["x"]), layouts_of(spec, "x")]
    for a, b in itertools.combinations(range(3), 2):
        assert {(case[a], case[b]) for case in met} == set(itertools.product(levels[a], levels[b]))


def test_a_stated_max_is_reached_and_so_are_65536_rows_and_2_to_the_31_elements():
    spec = library("layer_norm")
    plan = schedule(spec, ROOMY, 0)
    assert max(case.axes["N"] for case in plan.generated) == max(case.axes["M"] for case in plan.generated) == 262144
    assert [2**31 < cost(spec, case).elements < 1.01 * 2**31 for case in plan.extremes] == [True, True]


def test_a_caches_size_adds_no_work_and_grows_where_a_max_needs_that():
    spec = library("decode_attention")
    first = spec.workload_cases[0]
    assert cost(spec, first).volume == cost(spec, resized(first, {"P": 2 * first.axes["P"]})).volume
    plan = schedule(spec, Budget(2**16, 2**20, 130), 0)
    for axis in "B", "G", "L":
        assert max(case.axes[axis] for case in plan.generated + plan.extremes) == spec.largest(axis)


def test_a_workload_that_does_not_fit_is_scaled_down_by_its_rows_and_listed():
    plan = schedule(library("softmax"), Budget(2**18, math.inf, 130), 0)
    assert plan.workloads[1].axes == {"M": 64, "N": 4096}
    assert "workload 2 at its full size" in plan.not_covered


def test_a_label_for_each_row_leaves_the_rows_rows():
    plan = schedule(library("cross_entropy"), Budget(2**18, math.inf, 130), 0)
    assert plan.workloads[0].axes == {"M": 4, "N": 50257}
    assert max(case.axes["M"] for case in plan.generated) <= 130


def test_an_empty_axis_does_not_let_the_other_outgrow_the_device():
    spec, budget = library("mean"), Budget(2**18, math.inf, 130)
    empty = [Case(axes={"M": 0, "N": size}, dtype="float32", scalars={"dim": 0}) for size in (2**18, 2**31)]
    assert [fits(spec, case, budget) for case in empty] == [True, False]  # its result has N values


def test_a_huge_case_is_varied_by_each_choice_and_by_gaps_between_its_rows():
    spec = library("sum")
    paths = [(case.scalars["dim"], case.layouts) for case in other_paths(spec, spec.workload_cases[0])]
    assert paths == [(-1, {}), (0, {}), (None, {}), (-1, {"x": "sliced"}), (-1, {"x": "transposed"})]


def drawn(keys, within, shape, dtype=torch.float32, seed=0):
    tensor = TensorInput.model_validate({"shape": shape, **keys})
    bounds = tensor.bounds_at({}, str(dtype).removeprefix("torch."))
    return drawing_of(tensor, within, shape, dtype, bounds, seed).on("cpu")


def test_masked_logits_leave_every_row_a_finite_value_and_the_first_only_near_its_end():
    logits = drawn({"values": "logits"}, "masked", [500, 3], torch.bfloat16)
    assert logits.isinf().any() and logits.isfinite().any(-1).all()
    assert drawn({"values": "logits"}, "masked", [1, 32000])[0, :31000].isinf().all()


def test_integers_span_their_dtype():
    assert len(drawn({}, "full", [4, 64], torch.uint8).unique()) == 256
    assert [int(end) for end in drawn({}, "full", [5], torch.int32).aminmax()] == [-(2**31), 2**31 - 1]
    assert drawn({"values": "positive"}, "full", [500], torch.int8).min() == 1


@pytest.mark.parametrize("seed", range(5))
def test_indices_have_both_ends_and_keep_their_promises(seed):
    index = {"index": 50, "also": [-1, -100], "unique": True, "sorted": True}
    plain, marked, only = (
        drawn({"values": index}, within, [4, 10], torch.int32, seed) for within in ("unit", "marked", "all-marked")
    )
    assert len(plain.unique()) == 40 and (plain.min(), plain.max()) == (0, 49) and (plain.diff() > 0).all()
    assert {-1, -100} < set(marked.unique().tolist()) and only.unique().tolist() == [-100, -1]
    assert {0, 999} <= set(drawn({"values": {"index": 1000}}, "unit", [3], torch.int64, seed).tolist())


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float8_e4m3fn, torch.int16, torch.uint8])
@pytest.mark.parametrize("bounds", [(0.1, 100.3), (-7, -1.1), (-3, 1e9)])
def test_a_range_is_kept_and_both_its_ends_turn_up(dtype, bounds):
    tensor = TensorInput.model_validate({"shape": [], "values": {"range": bounds}})
    name = str(dtype).removeprefix("torch.")
    if tensor.objection({}, [], name):
        assert (dtype, bounds[1]) == (torch.uint8, -1.1)
        return
    every = torch.arange(256**dtype.itemsize).to({1: torch.uint8, 2: torch.int16}[dtype.itemsize]).view(dtype).double()
    held = every[(every >= bounds[0]) & (every <= bounds[1])]
    for within in ranges_of(tensor) + special_ranges_of(tensor, name):
        low, high = drawn({"values": {"range": bounds}}, within, [8, 9], dtype).double().aminmax()
        assert (low, high) == (
            held.max() if within == "highest" else held.min(),
            held.min() if within == "lowest" else held.max(),
        )


def test_rows_keep_a_last_stride_of_one_while_each_other_stride_varies_alone():
    spec = {"op": "op", "inputs": {"q": {"shape": ["T", "H", "D"], "layout": "rows"}}, "dtypes": ["float32"]}
    spec = Spec.model_validate(spec | {"workloads": [{"T": 64, "H": 8, "D": 64}]})
    used = {case.layouts["q"] for case in schedule(spec, ROOMY, 0).special if case.layouts}
    strides = [place(spec.tensors["q"], [5, 4, 8], layout).strides for layout in used]
    assert {last for *_, last in strides} == {1}
    assert [48, 8, 1] in strides and [8, 40, 1] in strides and any(head % 8 for _, head, _ in strides)


def test_each_axis_changes_alone_between_two_calls():
    steps = schedule(library("matmul"), ROOMY, 0).steps
    changed = [
        [axis for axis in a.axes if a.axes[axis] != b.axes[axis]] for a, b in zip(steps[::2], steps[1::2], strict=True)
    ]
    assert changed == [["M"], ["K"], ["N"]]


def test_an_index_takes_an_offset_past_2_to_the_31():
    inputs = {"ids": {"shape": ["T"], "values": {"index": "V"}}, "table": {"shape": ["V", "D"]}}
    keys = {"axes": {"V": {"max": 2**20}, "D": {"max": 4096}}, "workloads": [{"T": 8, "V": 64, "D": 64}]}
    spec = Spec.model_validate({"op": "op", "inputs": inputs, "dtypes": ["float16"], **keys})
    huge = [case for case in schedule(spec, ROOMY, 0).extremes if case.ranges == {"ids": "highest"}]
    assert huge and all((case.axes["V"] - 1) * case.axes["D"] >= 2**31 for case in huge)


@pytest.mark.parametrize("decay", ["x", "(-x.abs()).exp()", "x.sigmoid()", "(-F.softplus(x)).exp()"])
def test_a_recurrence_gets_a_long_row_on_which_it_forgets_slowly(decay):
    harness = harness_for({"x": {"shape": ["N"]}}, f"{decay}.cumprod(0)", {"N": 600}, dtypes=["float32"])
    long_ones = schedule(harness.spec, Budget(1000, 1000, 1), 0).steps[1::2]
    assert not list(with_slow_decays(harness.spec, long_ones, {"mul"}, 0))
    cases = with_slow_decays(harness.spec, long_ones, DrawnCase(harness, long_ones[0]).outline.operators, 0)
    assert any(1e-3 < harness.reference.returned(harness.reference.inputs(case))[0][512] < 2 for case in cases)
