"""Orders versions by their costs, and says which cannot be told apart. Pure arithmetic: imports no torch."""

import math
from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

from kernelmill.benchmark.statistics import spread_of
from kernelmill.records.measurement import Timing
from kernelmill.records.version import BenchmarkRecord

_LEAST_DIFFERENCE = 1.01
_CLOSE = 1.05
_MOST_CLOSE, _MOST_LEADERS = 4, 6


class Cost(NamedTuple):
    """A figure with its confidence interval."""

    value: float
    low: float
    high: float

    def beats(self, other: "Cost") -> bool:
        """The difference has to be both significant and large."""
        return self.high < other.low and self.value * _LEAST_DIFFERENCE <= other.value


_UNMEASURED = Cost(math.inf, math.inf, math.inf)

Costs = Mapping[str, Mapping[int, Cost]]  # by version, then by workload


def cost_of(timing: Timing) -> Cost:
    spread = spread_of(timing.samples_us)
    return Cost(spread.median_us, spread.low_us, spread.high_us)


def costs_of(benchmark: BenchmarkRecord, retimed: Mapping[int, Timing]) -> dict[int, Cost]:
    """By workload: microseconds, or without a GPU the traffic over the least possible, which is exact."""
    times = {index: cost_of(timing) for index, timing in {**benchmark.timings, **retimed}.items()}
    return times or {index: Cost(*[traffic.ratio] * 3) for index, traffic in benchmark.traffic.items()}


def weighted_mean(values: Mapping[int, float], weights: Sequence[float]) -> float:
    """The geometric mean over workloads, so that each counts by its weight and not by how long it takes."""
    total = sum(weights[index] for index in values)
    return math.exp(sum(weights[index] * math.log(value) for index, value in values.items()) / total) if values else 1.0


def scores(costs: Costs, weights: Sequence[float]) -> dict[str, Cost]:
    """Over the workloads of the version that has the most, by weight. One that lacks any of those cannot win.

    The workloads' errors are taken to add up, not to cancel.
    """
    fullest = max(costs.values(), key=lambda cost: sum(weights[index] for index in cost), default={})
    return {
        name: Cost(*(weighted_mean({index: cost[index][part] for index in fullest}, weights) for part in range(3)))
        if fullest.keys() <= cost.keys()
        else _UNMEASURED
        for name, cost in costs.items()
    }


def front(costs: Mapping[str, Cost]) -> list[str]:
    """Those that no other beats, in the order given. They tie, and the first of them is the best."""
    unbeaten = dict(costs)
    for _, rival in sorted(costs.items(), key=lambda item: item[1]):  # the cheapest leave few for the others to try
        unbeaten = {name: cost for name, cost in unbeaten.items() if not rival.beats(cost)}
    return list(unbeaten)


def front_among(costs: Mapping[str, Cost], met: Collection[str]) -> list[str]:
    """`met` were timed in turns. A time taken at another moment may come before theirs only by a wide margin."""
    bar = min((cost.value for name, cost in costs.items() if name in met), default=math.inf) / _CLOSE
    return front({name: cost for name, cost in costs.items() if name in met or cost.value < bar})


def rank(costs: Costs, weights: Sequence[float], met: Collection[str] = ()) -> list[str]:
    """Those that tie for the first place in the order given, then the others by their scores."""
    score = scores(costs, weights)
    others = sorted(costs, key=lambda name: (score[name].value, -len(costs[name])))
    return list(dict.fromkeys([*front_among(score, met), *others]))


def leaders(costs: Costs, weights: Sequence[float]) -> list[str]:
    """The first, the two cheapest, each workload's cheapest, and those so close that noise could have placed them."""
    score = {name: cost.value for name, cost in scores(costs, weights).items()}
    cheapest = sorted((name for name in score if score[name] < math.inf), key=score.__getitem__)
    close = [name for name in cheapest[:_MOST_CLOSE] if score[name] <= _CLOSE * score[cheapest[0]]]
    by_workload = [{name: cost[at] for name, cost in costs.items() if at in cost} for at in range(len(weights))]
    specialists = [min(field, key=field.__getitem__) for field in by_workload if field]
    return list(dict.fromkeys([*rank(costs, weights)[:1], *cheapest[:2], *specialists, *close]))[:_MOST_LEADERS]
