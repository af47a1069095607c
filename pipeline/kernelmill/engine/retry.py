"""For callers of the engine that have no Snakemake to repeat a request when the machine was at fault."""

import contextlib
from collections.abc import Callable
from typing import TypeVar

from kernelmill.errors import MachineFault

Value = TypeVar("Value")

_TRIES = 3  # as in the default profile


def retrying(request: Callable[[], Value]) -> Value:
    for _ in range(_TRIES - 1):
        with contextlib.suppress(MachineFault):
            return request()
    return request()
