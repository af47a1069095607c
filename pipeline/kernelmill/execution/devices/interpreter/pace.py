"""Gives up a launch early when its grid is more than the interpreter can get through: that is no hang."""

import math
import time
from typing import Any

from triton.runtime.interpreter import InterpreterBuilder

from kernelmill.errors import OutOfTime
from kernelmill.execution.devices.patching import Hook, around

_SURE_AFTER_S = 0.5


def install(limit_s: float) -> None:
    started, programs, done = 0.0, 0, 0

    @around(InterpreterBuilder, "set_grid_dim")
    def _launch(original: Hook, builder: Any, *grid: int) -> None:
        nonlocal started, programs, done
        started, programs, done = time.process_time(), math.prod(map(int, grid)), 0
        original(builder, *grid)

    @around(InterpreterBuilder, "set_grid_idx")
    def _program(original: Hook, *args: Any) -> None:
        nonlocal done
        spent = time.process_time() - started
        if spent > _SURE_AFTER_S and spent / done * programs > limit_s:
            raise OutOfTime(f"its {programs} programs would take the interpreter {spent / done * programs:.0f} s")
        done += 1
        original(*args)
