"""Finds the user's code behind a callable, so that a hint can name its lines."""

import contextlib
import functools
import inspect
import textwrap
from collections.abc import Iterator
from pathlib import Path
from types import FunctionType, MethodType, ModuleType
from typing import Any

from triton.runtime.jit import KernelInterface

from kernelmill.execution.process.imports import is_built_in
from kernelmill.spec.kernel import Excerpt


def excerpts_of(launcher: Any) -> tuple[Excerpt, ...]:
    """Of it, and of the functions and kernels that it names."""
    waiting, seen, found = [launcher], {}, []
    while waiting:
        if id(each := waiting.pop()) not in seen:
            seen[id(each)] = each
            waiting += _named_by(each)
            if _is_users(each) and each.__name__ != "<lambda>":
                with contextlib.suppress(OSError):  # its source is in no file
                    lines, first = inspect.getsourcelines(each.__code__)
                    found.append(Excerpt(Path(each.__code__.co_filename).name, first, textwrap.dedent("".join(lines))))
    return tuple(found)


def _is_users(value: Any) -> bool:
    return type(value) is FunctionType and not is_built_in(value.__code__.co_filename)


def _named_by(value: Any) -> Iterator[Any]:
    kind = type(value)  # isinstance would ask the value for its class, which runs the code of a lazy object
    if issubclass(kind, KernelInterface):
        yield value.fn
    elif kind is functools.partial:
        yield value.func
    elif kind is MethodType:
        yield from (value.__func__, value.__self__)
    elif kind is staticmethod:
        yield value.__func__
    elif issubclass(kind, type):  # such as an autograd function
        yield from vars(value).values()
    elif _is_users(value):
        names = value.__code__.co_names
        near = [value.__globals__.get(name) for name in names]
        with contextlib.suppress(ValueError):  # a cell that is still empty
            near += [cell.cell_contents for cell in value.__closure__ or ()]
        yield from near
        yield from (vars(each).get(name) for each in near if type(each) is ModuleType for name in names)
    elif kind is FunctionType:
        yield vars(value).get("__wrapped__")
