"""When the clocks have settled, and when there are enough samples. Pure arithmetic: imports no torch."""

from collections.abc import Sequence

from kernelmill.benchmark.statistics import RESOLUTION_US, spread_of

FEWEST_SAMPLES, MOST_SAMPLES = 20, 200
SAMPLING_S = 0.4  # for one kernel on one workload, once it has the fewest
_TIGHT = 0.01  # the interval's whole width, as a share of the median
_STEADY = 0.01


def first_steady(clocks: Sequence[Sequence[float]]) -> int | None:
    """The round since which every contender has kept its clock; None if that is the last. By round, then contender."""
    first = None
    for at in reversed(range(len(clocks) - 1)):
        if any(abs(then / now - 1) > _STEADY for then, now in zip(clocks[at], clocks[-1], strict=True)):
            break
        first = at
    return first


def is_tight(samples_us: Sequence[float]) -> bool:
    """A kernel of a microsecond or two is as well known as it can be when its interval spans one tick."""
    spread = spread_of(samples_us)
    return spread.high_us - spread.low_us <= max(_TIGHT * spread.median_us, 2.5 * RESOLUTION_US)
