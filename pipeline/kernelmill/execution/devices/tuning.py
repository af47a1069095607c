"""Takes the clock out of triton.autotune while a kernel is judged.

Any config may win on some GPU on some day, so all of them have to be right. The launch's sizes decide the winner, and
`advance` hands the win to the next. Tuning runs only a few, since each may have to be compiled for each new size.
"""

import functools
import math
import zlib
from collections.abc import Callable, Iterator
from typing import Any
from weakref import WeakSet

from triton.compiler.errors import CompileTimeAssertionFailure
from triton.runtime.autotuner import Autotuner
from triton.runtime.errors import OutOfResources, PTXASError

from kernelmill.execution.devices.patching import Hook, around

_TRIED = 4
_WON, _LOST, _UNTRIED = 1.0, 2.0, 3.0
_UNFIT = OutOfResources, CompileTimeAssertionFailure, PTXASError  # a tuner passes over a config that raises one


class _Winners(dict[Any, Any]):
    """A tuner's cache that knows which entry was used last, and which configs could have been that entry."""

    def __init__(self) -> None:
        super().__init__()
        self.rivals: dict[Any, dict[Any, float]] = {}  # with their scores
        self.used: Any = None

    def __getitem__(self, key: Any) -> Any:
        self.used = key
        return super().__getitem__(key)

    def advance(self, key: Any) -> None:
        rivals = list(self.rivals[key])
        self[key] = rivals[(rivals.index(self[key]) + 1) % len(rivals)]


_in_use: dict[tuple[int, Any], _Winners] = {}
_tuners: WeakSet[Autotuner] = WeakSet()


def install() -> None:
    scores: Iterator[float] = iter(())

    @around(Autotuner, "run")
    def _run(original: Hook, tuner: Any, /, *args: Any, **kwargs: Any) -> Any:
        if not isinstance(tuner.cache, _Winners):
            tuner.cache = _Winners()
            _tuners.add(tuner)
        winners, tuner.configs_timings = tuner.cache, {}
        tuner.cache_results = False  # made-up scores must not reach Triton's cache on disk
        winners.used = None

        def rivals() -> dict[Any, float]:
            fitting = {config: times[0] for config, times in tuner.configs_timings.items() if math.isfinite(times[0])}
            return winners.rivals.setdefault(winners.used, fitting or {tuner.best_config: _WON})

        while True:
            try:
                result = original(tuner, *args, **kwargs)
                break
            except _UNFIT:
                if winners.used is None or rivals().get(tuner.best_config) != _UNTRIED or len(rivals()) == 1:
                    raise
                winners.advance(winners.used)
                del rivals()[tuner.best_config]
        if winners.used is not None:
            rivals()
            _in_use[id(tuner), winners.used] = winners
        return result

    @around(Autotuner, "prune_configs")
    def _begin(original: Hook, tuner: Any, kwargs: Any) -> Any:
        nonlocal scores
        configs = original(tuner, kwargs)
        sizes = [value for value in (*tuner.nargs.values(), *kwargs.values()) if isinstance(value, int)]
        winner = zlib.crc32(repr(sizes).encode()) % max(len(configs), 1)
        behind = [(at - winner) % len(configs) for at in range(len(configs))]
        scores = iter([_WON if not by else _LOST if by < _TRIED else _UNTRIED for by in behind])
        return configs

    def measure(call: Hook, quantiles: Any) -> list[float]:
        if (score := next(scores, _LOST)) != _UNTRIED:
            call()
        return [score] * len(quantiles)

    Autotuner.do_bench = staticmethod(measure)


def by_the_clock() -> Callable[[], None]:
    """In place of `install`, for timing. Returns a function that makes the tuners forget their choices so far, once."""
    tuners: dict[int, Any] = {}

    @around(Autotuner, "run")
    def _run(original: Hook, tuner: Any, /, *args: Any, **kwargs: Any) -> Any:
        tuners[id(tuner)], tuner.cache_results = tuner, False
        return original(tuner, *args, **kwargs)

    @functools.cache
    def forget() -> None:
        for tuner in tuners.values():
            tuner.cache.clear()

    return forget


def forget_winners() -> None:
    """For the tuners in modules that a kernel file imports, which are not imported again with it."""
    for tuner in _tuners:
        tuner.cache = _Winners()


def begin_call() -> None:
    _in_use.clear()


def turns() -> int:
    """How many calls it takes for every config of the last call to have won."""
    return max((len(winners.rivals[key]) for (_, key), winners in _in_use.items()), default=1)


def advance() -> str:
    """Moves each tuner of the last call on to its next config, and names them."""
    for (_, key), winners in _in_use.items():
        winners.advance(key)
    return "; ".join(f"{winners[key].kwargs}, {winners[key].num_warps} warps" for (_, key), winners in _in_use.items())
