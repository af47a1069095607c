import random

import pytest
from scipy import stats

from kernelmill.benchmark.statistics import RESOLUTION_US, median_interval, spread_of


# The ranks follow from the binomial distribution: for 40 samples P(X <= 11) = 0.0032 and P(X <= 12) = 0.0083.
@pytest.mark.parametrize(("count", "ranks"), [(1, (1, 1)), (7, (1, 7)), (8, (1, 8)), (20, (4, 17)), (40, (12, 29))])
def test_the_interval_lies_between_the_right_ranks(count, ranks):
    assert median_interval(random.Random(0).sample(range(1, count + 1), count)) == ranks


@pytest.mark.parametrize("count", [8, 20, 21, 67, 200])
def test_the_spread_agrees_with_scipy(count):
    rng = random.Random(count)
    samples = [rng.lognormvariate(4, 0.1) for _ in range(count)]
    found, described = spread_of(samples), stats.describe(samples)
    low, high = stats.quantile_test(samples).confidence_interval(0.99)
    assert (found.low_us, found.high_us) == pytest.approx((low - RESOLUTION_US / 2, high + RESOLUTION_US / 2))
    assert (found.samples, (found.min_us, found.max_us)) == (described.nobs, described.minmax)
    assert (found.mean_us, found.deviation_us**2) == pytest.approx((described.mean, described.variance))


def test_it_holds_the_true_median_of_a_skewed_distribution():
    rng = random.Random(0)
    intervals = [median_interval([rng.lognormvariate(0, 2) for _ in range(40)]) for _ in range(3000)]
    assert 0.985 < sum(low <= 1 <= high for low, high in intervals) / len(intervals) < 1
