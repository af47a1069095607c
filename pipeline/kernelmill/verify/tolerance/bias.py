"""A result of a few values cannot show a bias, but many such results can."""

import statistics
from collections.abc import Iterable, Mapping

from kernelmill.errors import KernelFault

_FEWEST_CASES = 8


def bias_over(cases: Iterable[tuple[str, Mapping[str | None, float]]]) -> KernelFault | None:
    """For each case its dtype, and by output the bias as a share of what is allowed."""
    pooled: dict[tuple[str, str | None], list[float]] = {}
    for dtype, by_output in cases:
        for output, bias in by_output.items():
            pooled.setdefault((dtype, output), []).append(bias)
    for (dtype, output), biases in pooled.items():
        if len(biases) >= _FEWEST_CASES and abs(bias := statistics.fmean(biases)) > 1:
            return KernelFault("biased-over-cases", dtype, output=output, count=len(biases), factor=bias)
    return None
