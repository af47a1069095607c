import random

import pytest

from kernelmill.benchmark.ranking import Cost, cost_of, front, leaders, rank, scores
from kernelmill.records.measurement import Timing


def costs(spread=0.001, **versions):
    return {
        name: {at: Cost(us, us * (1 - spread), us * (1 + spread)) for at, us in enumerate(times)}
        for name, times in versions.items()
    }


def test_a_workload_counts_by_its_weight_and_not_by_its_length():
    assert rank(costs(a=[1, 1000], b=[2, 800]), [1, 1]) == ["a", "b"]
    assert rank(costs(a=[1, 1000], b=[2, 800]), [1, 9]) == ["b", "a"]


def test_a_version_cannot_win_or_tie_on_workloads_that_it_lacks():
    assert rank(costs(b=[2], a=[1, 1000]), [1, 1]) == ["a", "b"]
    field = costs(none=[], half=[1], slow=[5, 50], fast=[5, 10])
    assert rank(field, [1, 1]) == ["fast", "slow", "half", "none"]
    assert front(scores(field, [1, 1])) == ["fast"] and "none" not in leaders(field, [1, 1])


@pytest.mark.parametrize(
    ("first", "spread", "ranking"),
    [
        pytest.param(100.9, 0.001, ["first", "second"], id="significant, but small"),
        pytest.param(103, 0.02, ["first", "second"], id="large, but within the noise"),
        pytest.param(101.1, 0.001, ["second", "first"], id="both"),
    ],
)
def test_the_earlier_stays_ahead_unless_the_difference_is_significant_and_large(first, spread, ranking):
    assert rank(costs(spread, first=[first], second=[100]), [1]) == ranking


def test_a_tie_is_not_handed_down_a_chain():
    assert rank(costs(c=[101.6], b=[100.8], a=[100]), [1]) == ["b", "a", "c"]


def test_equal_samples_one_tick_apart_tie():
    slow, fast = (cost_of(Timing(gpu="", samples_us=[us] * 40, host_us=0)) for us in (1.28, 1.25))
    assert front({"slow": slow, "fast": fast}) == ["slow", "fast"]


@pytest.mark.parametrize(("work", "outcome"), [(1, ["rival", "kernel"]), (1.03, ["kernel"])])
def test_in_noise_of_a_percent_a_copy_ties_and_three_percent_more_loses(work, outcome):
    rng = random.Random(0)

    def timed(us):
        return cost_of(Timing(gpu="", samples_us=[us * rng.lognormvariate(0, 0.01) for _ in range(40)], host_us=0))

    assert sum(front({"rival": timed(100 * work), "kernel": timed(100)}) == outcome for _ in range(200)) >= 198


def test_the_leaders_are_the_first_two_those_close_behind_and_the_best_of_each_workload():
    field = costs(far=[150, 150], close=[104, 104], first=[100, 100], second=[101, 101], specialist=[90, 300])
    assert leaders(field, [1, 1]) == ["first", "second", "specialist", "close"]
