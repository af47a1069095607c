"""Runs later programs while one waits for them, as the owner of a stream-K tile does.

The interpreter runs programs one after another, so that wait would never end. Here the next program runs inside it.
A program that has started thus cannot go on before those inside it have ended, which rules out a second grid barrier.
"""

import itertools
import sys
from collections.abc import Iterator
from typing import Any

from triton.runtime import interpreter

from kernelmill.execution.devices.interpreter.accesses import Access
from kernelmill.execution.devices.interpreter.memory import observers
from kernelmill.execution.devices.patching import Hook, around

# In a row, of accesses to addresses that the program has met before.
_IDLE_ACCESSES, _STUCK_ACCESSES = 8, 1024
_MOST_WAITING, _FRAMES_EACH = 600, 40  # programs, and the depth of calls that one may take


class _Grid:
    """Hands out the programs of one launch. `run_next` takes the place of its kernel."""

    def begin(self, kernel: Any, sizes: tuple[int, ...]) -> None:
        self._kernel = kernel
        self._unstarted: Iterator[tuple[int, ...]] = itertools.product(*map(range, sizes))
        self._waiting: list[tuple[Access, bytes]] = []  # with what each has last found

    def run_next(self, /, **arguments: Any) -> bool:
        if (program := next(self._unstarted, None)) is None:
            return False
        self._arguments, self._met, self._idle = arguments, set[tuple[int, int]](), 0
        if self._waiting:
            interpreter.interpreter_builder.set_grid_idx(*program)  # its hooks count the programs
        else:
            interpreter.interpreter_builder.grid_idx = program
        self._kernel(**arguments)
        return True

    def note(self, access: Access) -> None:
        if (span := (access.low, access.high)) not in self._met:
            self._met.add(span)
            self._idle = 0
            return
        self._idle += 1
        if self._idle < _IDLE_ACCESSES or not access.waits:
            return
        is_too_deep = len(self._waiting) == _MOST_WAITING
        if not is_too_deep and self._run_inside(access):
            return
        if self._idle > _STUCK_ACCESSES and (is_too_deep or self._could_another_go_on()):
            raise NotImplementedError("programs that all have to run at once are not supported in interpreter mode")

    def _run_inside(self, access: Access) -> bool:
        met, limit = self._met, sys.getrecursionlimit()
        self._waiting.append((access, access.bits().tobytes()))
        sys.setrecursionlimit(limit + _FRAMES_EACH)
        try:
            has_run = self.run_next(**self._arguments)
        finally:
            sys.setrecursionlimit(limit)
        self._waiting.pop()
        if has_run:
            self._met, self._idle, interpreter.interpreter_builder.grid_idx = met, 0, access.program
        return has_run

    def _could_another_go_on(self) -> bool:
        """If not, the kernel would hang on a GPU too."""
        return any(access.bits().tobytes() != found for access, found in self._waiting)


def install() -> None:
    grid, launches = _Grid(), list[Any]()
    observers.append(grid.note)

    @around(interpreter.GridExecutor, "__call__")
    def _launch(original: Hook, launch: Any, /, *args: Any, **kwargs: Any) -> Any:
        launches[:] = [launch]
        return original(launch, *args, **kwargs)

    @around(interpreter.InterpreterBuilder, "set_grid_dim")
    def _begin(original: Hook, builder: Any, *sizes: int) -> None:
        """By now the interpreter has read the kernel's signature, and only calls it."""
        launch = launches.pop()
        grid.begin(launch.fn, sizes)
        launch.fn = grid.run_next
        original(builder, *sizes)
