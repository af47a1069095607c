"""The survey of an op's domain, and the choice that is fitted to it."""

import math
import random

import pytest

from kernelmill.benchmark.survey import draw_points, survey
from kernelmill.execution.devices.base import Budget
from kernelmill.export.fitting import Sample, fit
from kernelmill.export.runtime.regions import features_of, layout_of
from kernelmill.records.survey import Glance
from kernelmill.spec.kernel import Kernel
from kernelmill.verify.cases.sizes import fits
from library.harnesses import SPECS, harness_of
from stand_in import stand_in_gpu
from support import ADD, StandIns, edited

ROOMY = Budget(elements=math.inf, volume=math.inf, rows=math.inf)


def features(M, N, dtype="bfloat16", layout="contiguous"):
    return features_of({"M": M, "N": N}, [["M", "N"]], dtype, {}, {"x": layout})


def sample(M, N, rng, host_us=40):
    """Route 0 is twice as fast as torch on aligned rows and half as fast on others. Route 1 always gains a little."""

    def timed(factor, host_us):
        gpu_us = (3 + factor * M * N / 1e5) * rng.uniform(1, 1.01)
        return Glance(wall_us=max(gpu_us, host_us), gpu_us=gpu_us)

    return Sample(features(M, N), timed(1, 10), {0: timed(2 if N % 16 else 0.5, host_us), 1: timed(0.9, host_us)})


def drawn(seed, count, **options):
    rng = random.Random(seed)
    sizes = [(round(2 ** rng.uniform(3, 15)), round(2 ** rng.uniform(3, 10)) * 16) for _ in range(count)]
    return [sample(M, N + (rng.random() < 0.3), rng, **options) for M, N in sizes]


@pytest.mark.parametrize("seed", range(3))
def test_the_choice_holds_on_new_points_and_counts_the_host_outside_a_graph(seed):
    eager, in_graph = (fit(drawn(seed, 210), [0, 1], in_graph=each) for each in (False, True))
    assert [eager.route_for(features(16384, N)) for N in (4096, 4097)] == [0, 1]
    assert in_graph.route_for(features(256, 2048)) == 0 and "no kernel" in eager.route_for(features(256, 2048))
    chosen = [(each, route) for each in drawn(9, 500) if isinstance(route := eager.route_for(each.features), int)]
    assert len(chosen) > 100 and sum(each.gain(route, False) < -1 for each, route in chosen) <= 0.02 * len(chosen)
    assert "dtype = float32" in eager.route_for(features(16384, 4096, "float32"))
    assert "layout of x = transposed" in eager.route_for(features(16384, 4096, layout="transposed"))


def test_wins_that_are_luck_get_no_region_but_a_workload_keeps_its_own():
    rng, torch = random.Random(0), Glance(wall_us=100, gpu_us=100)
    times = [rng.choice([80, 130, 130]) for _ in range(210)]
    samples = [
        Sample(each.features, torch, {0: Glance(wall_us=us, gpu_us=us)})
        for each, us in zip(drawn(0, 210), times, strict=True)
    ]
    won = Sample(features(5, 7), torch, {0: Glance(wall_us=50, gpu_us=50)}, is_workload=True)
    regions = fit([*samples, won], [0], in_graph=False)
    assert sum(regions.route_for(each.features) == 0 for each in drawn(1, 500)) < 25
    assert regions.route_for(features(5, 7)) == 0


@pytest.mark.parametrize(
    ("strides", "layout"),
    [((8, 1), "contiguous"), ((9, 1), "rows"), ((1, 4), "transposed"), ((16, 2), "strided"), ((0, 1), "broadcast")],
)
def test_layouts(strides, layout):
    assert layout_of((4, 8), strides) == layout and layout_of((1, 8), (strides[0], 1)) == "contiguous"


@pytest.mark.parametrize("op", sorted(path.name for path in SPECS.iterdir()))
def test_the_points_keep_the_spec_and_are_no_workloads(op):
    spec = harness_of(op).spec
    points = list(draw_points(spec, ROOMY, 400))
    assert len(points) > 5 and all(fits(spec, case, ROOMY) and case not in spec.workload_cases for case in points)


def test_a_config_that_fails_at_a_point_has_no_time_there(tmp_path, monkeypatch):
    stand_in_gpu.install(monkeypatch.setattr)
    StandIns(tmp_path, monkeypatch)
    harness = harness_of("vector_add", stand_in_gpu.StandInGpu(), workloads=[{"N": 1024, "dtype": "float32"}])
    launcher = (
        'CONFIGS = [{"most": 9999}, {"most": 1023}]\ndef solve(x, y, config=None):\n    assert len(x) <= config["most"]'
    )
    points = survey(harness, Kernel("v1.py", edited(ADD, "def solve(x, y):", launcher).encode()), [0, 1], 5)
    assert [point.is_workload for point in points] == [True] + [False] * 5
    assert all((1 in point.times) == (point.case.axes["N"] < 1024) and point.times[0].gpu_us for point in points)
