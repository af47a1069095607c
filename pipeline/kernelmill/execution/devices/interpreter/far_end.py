"""Runs only the far end of a launch, over memory that is never filled, to find offsets that overflow 32 bits.

The values mean nothing here, so only one thing counts: an access up to 2^31 elements before its tensor.
"""

import itertools
import math
from collections.abc import Callable
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from triton.runtime import interpreter

from kernelmill.errors import OutOfTime
from kernelmill.execution.devices.interpreter.language import root_of
from kernelmill.execution.devices.interpreter.memory import OutOfBounds
from kernelmill.execution.devices.patching import Hook, around

_PERSISTENT_PROGRAMS = 4096  # in a grid this small, any program may be the one that loops to the end
_MOST_TOUCHED = 2**27
_MOST_READS = 10_000  # by one program, whose `while` loop may wait for a program that is left out


class _NothingLarge(TorchDispatchMode):
    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if not func.is_view and "empty" not in func.__name__:
            read = () if func.__name__.startswith("new_") else args  # x.new_zeros takes only the dtype of x
            sizes = [leaf.numel() for leaf in tree_leaves(read) if isinstance(leaf, torch.Tensor)]
            sizes += [math.prod(arg) for arg in args if isinstance(arg, list) and all(type(n) is int for n in arg)]
            if max(sizes, default=0) > _MOST_TOUCHED:
                raise OutOfTime(f"its launcher would go through all of that memory, in {func.overloadpacket}")
        return func(*args, **(kwargs or {}))


def install() -> None:
    """For the rest of the process, a launch runs its last programs and a loop its last step."""
    whole: list[int] = []
    chosen: list[tuple[int, ...]] = []
    reads = 0

    @around(interpreter.GridExecutor, "__call__")
    def _launch(original: Hook, launch: Any, /, *args: Any, **kwargs: Any) -> Any:
        def thinned(arguments: Any, grid: Any = launch.grid) -> tuple[int]:
            whole[:] = [*map(int, grid(arguments) if callable(grid) else grid), 1, 1][:3]
            few = math.prod(whole) <= _PERSISTENT_PROGRAMS
            chosen[:] = itertools.product(*(range(size) if few else range(size)[-1:] for size in whole))
            return (len(chosen),)

        launch.grid = thinned
        return original(launch, *args, **kwargs)

    around(interpreter.InterpreterBuilder, "set_grid_dim")(lambda original, builder, *_: original(builder, *whole))

    @around(interpreter.InterpreterBuilder, "set_grid_idx")
    def _program(original: Hook, builder: Any, at: int, *_: int) -> None:
        nonlocal reads
        reads = 0
        original(builder, *chosen[at])

    @around(interpreter.InterpreterBuilder, "create_masked_load", "create_atomic_rmw", "create_atomic_cas")
    def _read(original: Hook, *args: Any, **options: Any) -> Any:
        nonlocal reads
        if (reads := reads + 1) > _MOST_READS:
            raise OutOfTime("a `while` loop does not end on these values")
        return original(*args, **options)

    @around(interpreter, "_counted")
    def _loop(original: Hook, make: Hook, *bounds: Any, **options: Any) -> Any:
        return original(lambda *args, **kwargs: make(*args, **kwargs)[-1:], *bounds, **options)


def probe(call: Callable[[], object]) -> None:
    """Raises the kernel's error if an offset wrapped around, and OutOfTime if that could not be told."""
    try:
        with _NothingLarge():
            call()
    except Exception as error:
        root = root_of(error)
        if isinstance(root, OutOfBounds) and -(2**31) - 2**28 < root.index < -(2**30):
            raise
        raise OutOfTime(str(root).partition("\n")[0]) from None
