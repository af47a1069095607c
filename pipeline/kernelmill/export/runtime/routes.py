"""What was fastest on each workload. A call that has to run a kernel, fast or not, takes that of the nearest."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch

from kernelmill.export.runtime.limits import Call


@dataclass(frozen=True)
class Route:
    """One workload."""

    sizes: dict[str, int]
    dtype: str
    scalars: dict[str, Any]
    version: str
    module: str
    config: int | None = None  # a place in the version's CONFIGS, judged in this dtype alone
    keeps_scratch: bool = False


def nearest(routes: Sequence[Route], call: Call) -> Route:
    """By the dtype's width, then by scalars, then by the sum of the sizes' logarithmic distances, then by dtype."""

    def distance(route: Route) -> tuple[bool, int, float, bool]:
        scalars = sum(call.scalars[name] != value for name, value in route.scalars.items())
        ratios = [max(size, 1) / max(route.sizes.get(axis, 1), 1) for axis, size in call.sizes.items()]
        sizes = sum(abs(math.log(ratio)) for ratio in ratios)
        return not _is_as_wide(route, call), scalars, sizes, route.dtype != call.dtype

    return min(routes, key=distance)


def _is_as_wide(route: Route, call: Call) -> bool:
    return bool(getattr(torch, route.dtype).itemsize == getattr(torch, call.dtype).itemsize)
