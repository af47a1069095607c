"""Programmatic dependent launch: under `launch_pdl`, a kernel may start while the one before it is still running.

Until a program has called `gdc_wait`, it races with that kernel. What the call's own last launch touched is known. Of
the caller's last kernel it is not, but torch reuses memory at once, so that one may still be using any output.
"""

import contextlib
import re
import sys
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from types import SimpleNamespace
from typing import Any

import numpy as np
from triton.language.extra import cuda
from triton.runtime import interpreter

from kernelmill.execution.devices.interpreter.memory import span_observers
from kernelmill.execution.devices.patching import Hook, around

_PREFETCH = re.compile(r"\s*(prefetch|cp\.async\.bulk\.prefetch)\.[^;]*;\s*(//.*)?")


class TooEarly(Exception):
    pass


@dataclass
class _Launch:
    is_early: bool = False
    has_waited: set[tuple[int, ...]] = field(default_factory=set)
    releases_early: bool = False  # it lets the next one start before it has waited itself
    # The lowest and highest address, by tensor and by whether they were written.
    spans: dict[tuple[str, bool], list[int]] = field(default_factory=lambda: defaultdict(lambda: [2**63, 0]))


_launches: list[_Launch] = []  # those that may be running in the watched call; an empty one stands for the caller's


def install() -> None:
    """A wait and a prefetch change no value, so the interpreter can do without them."""

    def gdc_wait() -> None:
        if _launches:
            _launches[-1].has_waited.add(interpreter.interpreter_builder.grid_idx)

    def gdc_launch_dependents() -> None:
        if _launches and _is_ahead(_launches[-1]):
            _launches[-1].releases_early = True

    for module in cuda, sys.modules[cuda.__name__], cuda.gdc:  # Triton loads that package twice
        vars(module).update(gdc_wait=gdc_wait, gdc_launch_dependents=gdc_launch_dependents)

    @around(interpreter.InterpreterBuilder, "create_inline_asm")
    def _assembly(original: Hook, builder: Any, text: str, constraints: str, operands: Any, *rest: Any) -> Any:
        if not _PREFETCH.fullmatch(text):
            return original(builder, text, constraints, operands, *rest)
        unused = interpreter.TensorHandle(np.zeros(operands[0].data.shape, np.int32), rest[0][0].scalar)
        return SimpleNamespace(get_result=lambda _: unused)

    @around(interpreter.GridExecutor, "__call__")
    def _launch(original: Hook, /, *args: Any, **kwargs: Any) -> Any:
        if _launches:
            running = _launches if _launches[-1].releases_early else _launches[-1:]
            _launches[:] = *running, _Launch(is_early=bool(kwargs.get("launch_pdl")))
        return original(*args, **kwargs)

    span_observers.append(_note)


@contextlib.contextmanager
def watching() -> Iterator[None]:
    _launches[:] = [_Launch()]
    try:
        yield
    finally:
        _launches.clear()


def _is_ahead(launch: _Launch) -> bool:
    """Whether the running program may overlap the launch before."""
    return launch.is_early and interpreter.interpreter_builder.grid_idx not in launch.has_waited


def _note(name: str, low: int, high: int, writes: bool) -> None:
    if len(_launches) < 2:
        return
    span = _launches[-1].spans[name, writes]
    span[:] = min(span[0], low), max(span[1], high)
    for before in _launches[:-1] if _is_ahead(_launches[-1]) else ():
        met = [wrote for (_, wrote), (start, end) in before.spans.items() if start < high and low < end]
        if any(met) or (writes and (met or not before.spans)):
            raise TooEarly(f"{'writes' if writes else 'reads'} {name}")
