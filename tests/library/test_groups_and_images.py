"""grouped_matmul and conv2d: what their cases hold, their references, and the tiles that only large inputs select."""

import itertools
import math
import runpy

import pytest
import torch
from torch.backends import cudnn

from kernelmill.errors import KernelFault
from kernelmill.execution.devices.base import Budget
from kernelmill.spec.case import Case
from kernelmill.spec.kernel import Kernel
from kernelmill.verify.cases.schedule import schedule
from kernelmill.verify.cases.sizes import cost, pixel_axes, resized
from kernelmill.verify.drawn import DrawnCase
from kernelmill.verify.validator import Validator
from library.harnesses import SPECS, harness_of

GPU = Budget(elements=2**29, volume=math.inf, rows=math.inf)


@pytest.fixture(scope="module")
def groups():
    return harness_of("grouped_matmul")


@pytest.fixture(scope="module")
def images():
    return harness_of("conv2d")


def group_sizes(harness, case):
    ends = harness.reference.inputs(resized(case, {"N": 1, "K": 1}))["ends"]
    assert ends.dtype == torch.int32
    return ends.diff(prepend=ends.new_zeros(1)).tolist()


def layer(sizes, stride=1, padding=1):
    axes = dict(zip("BCHWKRS", sizes, strict=True))
    return Case(axes=axes, dtype="bfloat16", scalars={"stride": stride, "padding": padding})


def judge(harness, source, cases):
    with harness.kernel(Kernel("kernel.py", source.encode())) as worker:
        return [Validator(harness, worker).judge(DrawnCase(harness, case)) for case in cases]


def test_generated_groups_are_ragged_and_empty_in_every_place(groups):
    cases = [case for case in schedule(groups.spec, GPU, seed=0).generated if case.axes["M"] >= 16]
    splits = [group_sizes(groups, case) for case in cases]
    for case, sizes in zip(cases, splits, strict=True):
        assert min(sizes) >= 0 and sum(sizes) == case.axes["G"] * case.axes["M"]
    many = [sizes for sizes in splits if len(sizes) > 3]
    assert all(len(set(sizes)) > 1 for sizes in many)
    assert any(sizes[0] == 0 for sizes in many) and any(sizes[-1] == 0 for sizes in many)
    assert any((0, 0) in itertools.pairwise(sizes) for sizes in many)
    assert any(max(sizes) == sum(sizes) for sizes in many) and any(all(sizes) for sizes in many)


def test_timed_groups_are_ragged_and_all_need_their_weights(groups):
    for case, seed in itertools.product(groups.spec.workload_cases, range(10)):
        sizes = group_sizes(groups, case.model_copy(update={"seed": seed}))
        assert min(sizes) > 0 and len(set(sizes)) > 1


@pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16"])
def test_the_grouped_reference_takes_rows_of_any_length(groups, dtype):
    """On a CPU too, torch refuses strides that are not multiples of 16 bytes."""
    for seed, (G, M, N, K) in enumerate(itertools.product((1, 5), (1, 3), (1, 8, 12), (1, 8, 12))):
        tied = {"x": "tied", "weights": "tied"}  # small integers, whose sums are exact in any dtype
        case = Case(axes={"G": G, "M": M, "N": N, "K": K}, dtype=dtype, ranges=tied, seed=seed)
        inputs = groups.reference.inputs(case)
        x, weights, ends = inputs.values()
        owners = [sum(end <= row for end in ends.tolist()) for row in range(G * M)]
        wanted = torch.einsum("mk,mkn->mn", x.double(), weights[owners].double())
        assert torch.equal(groups.reference.oracle(inputs)[0], wanted)
        assert torch.equal(groups.reference.returned(inputs)[0].double(), wanted)


def test_every_group_counts_towards_the_rows_of_a_case(groups):
    assert cost(groups.spec, Case(axes={"G": 32, "M": 3, "N": 5, "K": 7}, dtype="float32")).rows == 32 * 3 / 16


def test_a_convolution_costs_its_pixels_and_its_result(images, groups):
    assert pixel_axes(images.spec) == ["B", "H", "W"] and pixel_axes(groups.spec) == []
    need = cost(images.spec, layer((2, 1, 8, 10, 500, 3, 3)))
    assert (need.elements, need.rows) == (2 * 8 * 10 * 500, 2 * 8 * 10 / 16)


def test_the_interpreter_meets_aligned_channels_and_the_stem(images):
    plan = schedule(images.spec, images.device.budget, seed=0)
    aligned = [case for case in plan.generated if case.axes["C"] % 16 == case.axes["K"] % 16 == 0]
    assert len(aligned) >= 12 and {case.scalars["stride"] for case in aligned} == {1, 2, 3}
    assert any((case.axes["C"], case.axes["R"], case.axes["S"]) == (3, 7, 7) for case in plan.workloads.values())


@pytest.mark.parametrize(("stride", "padding"), list(itertools.product((1, 2, 3), (0, 1, 2, 3))))
def test_an_image_is_never_cut_into_chunks(images, stride, padding):
    assert images.separable_axes(layer([1] * 7, stride, padding)) == ["B", "K"]


def test_the_cudnn_baseline_benchmarks_and_puts_the_flags_back(monkeypatch):
    baseline = runpy.run_path(str(SPECS / "conv2d/reference.py"))["cudnn_benchmark"]
    conv2d, before, seen = torch.nn.functional.conv2d, (cudnn.benchmark, cudnn.benchmark_limit), []

    def watched(*args, **kwargs):
        seen.append((cudnn.benchmark, cudnn.benchmark_limit))
        return conv2d(*args, **kwargs)

    monkeypatch.setattr(torch.nn.functional, "conv2d", watched)
    x, weight = torch.randn(2, 3, 9, 8), torch.randn(4, 3, 3, 3)
    assert torch.equal(baseline(x, weight, stride=2, padding=1), conv2d(x, weight, stride=2, padding=1))
    with pytest.raises(RuntimeError):
        baseline(x, weight[:, :2], stride=1, padding=0)
    assert seen == [(True, 0)] * 2 and (cudnn.benchmark, cudnn.benchmark_limit) == before


def in_turn(op):
    """The op's v3, taking its next config at each call, and those configs."""
    path = SPECS / op / "v3.py"
    wrapper = """
turns, tuned = iter(CONFIGS), solve

def solve(*args, **kwargs):
    return tuned(*args, **kwargs, config=next(turns))
"""
    return path.read_text() + wrapper, runpy.run_path(str(path))["CONFIGS"]


def test_every_config_of_grouped_matmul(groups):
    source, configs = in_turn("grouped_matmul")
    widths = [config["block_n"] for config in configs]
    sizes = [{"G": 2, "M": 35, "N": width + 8, "K": 40} for width in widths]  # just past one tile
    passed_calls = judge(groups, source, [Case(axes=axes, dtype="bfloat16", seed=at) for at, axes in enumerate(sizes)])
    assert not any(passed.zeros_would_pass for passed in passed_calls)


def test_every_config_of_conv2d(images):
    source, configs = in_turn("conv2d")
    cases = [layer((3, 16, 6, 12, 72, 2, 2), stride=1 + at % 3, padding=at % 2 + 1) for at in range(len(configs))]
    assert not any(passed.zeros_would_pass for passed in judge(images, source, cases))


def test_a_kernel_that_stumbles_over_an_empty_group_is_wrong(groups):
    right = (SPECS / "grouped_matmul/v2.py").read_text()
    source = right.replace("tl.where(owns, groups, 0)", "tl.where(owns, tl.cumsum((tiles > 0).to(tl.int32), 0) - 1, 0)")
    cases = schedule(groups.spec, Budget(elements=2**12, volume=2**14, rows=8), seed=0).generated
    with pytest.raises(KernelFault, match="values off"):
        judge(groups, source, [case for case in cases if 2 < case.axes["G"] < 20 and case.axes["M"] > 1])
