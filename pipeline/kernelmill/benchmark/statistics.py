"""What samples come to, and how sure their median is. Pure arithmetic: imports no torch."""

import functools
import math
import statistics
from collections.abc import Sequence

from kernelmill.records.measurement import Spread

RESOLUTION_US = 0.032  # one tick of the GPU's timer
_CONFIDENCE = 0.99


def spread_of(samples_us: Sequence[float]) -> Spread:
    """The interval reaches half a tick further each way: samples that are all equal are not exact."""
    low, high = median_interval(samples_us)
    mean = statistics.fmean(samples_us)
    return Spread(
        samples=len(samples_us),
        median_us=statistics.median(samples_us),
        low_us=max(low - RESOLUTION_US / 2, low / 2),
        high_us=high + RESOLUTION_US / 2,
        mean_us=mean,
        min_us=min(samples_us),
        max_us=max(samples_us),
        deviation_us=math.sqrt(math.fsum((us - mean) ** 2 for us in samples_us) / max(len(samples_us) - 1, 1)),
    )


def median_interval(samples: Sequence[float]) -> tuple[float, float]:
    """Two samples that enclose the true median with 99% confidence, whatever the distribution.

    Fewer than eight samples cannot reach that, and give their whole range.
    """
    ordered, dropped = sorted(samples), _outside_the_interval(len(samples))
    return ordered[dropped], ordered[-1 - dropped]


@functools.cache
def _outside_the_interval(count: int) -> int:
    """How many samples, at each end."""
    dropped, tail = 0, 1  # how many of the 2^count outcomes leave at most `dropped` samples below the median
    while 2 * (tail := tail + math.comb(count, dropped + 1)) / 2**count <= 1 - _CONFIDENCE:
        dropped += 1
    return dropped
