"""Keeps the constants that a reference derives from a dtype while it runs in a wider one.

`torch.finfo(x.dtype).eps` and the default eps of `rms_norm` are part of what the op computes. In float64 they would
all but vanish, and the oracle would be of another op. So the reference is watched while it runs in the case's own
dtypes, and in any other it gets the same answers.
"""

import contextlib
import functools
import sys
from collections import Counter
from collections.abc import Callable, Hashable, Iterator
from types import ModuleType
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

_FINFO = torch.finfo
_PLACES = {"rms_norm": {"eps": 3}, "nan_to_num": {"posinf": 2, "neginf": 3}}  # among the positional arguments

Asked = dict[Hashable, list[torch.dtype]]  # by the place in the code that asks, in order

_answer: Callable[[Hashable, torch.dtype], torch.dtype] | None = None


class _AsFinfo(type):
    """What stands in for torch.finfo has to be a type, since a module that is imported meanwhile may keep it as one."""

    def __call__(cls, dtype: torch.dtype | None = None) -> torch.finfo:
        caller, dtype = sys._getframe(1), dtype or torch.get_default_dtype()
        return _FINFO(_answer((caller.f_code, caller.f_lasti), dtype) if _answer else dtype)

    def __instancecheck__(cls, value: object) -> bool:
        return isinstance(value, _FINFO)


_finfo = _AsFinfo("finfo", (), {})


def rebind_finfo(*modules: ModuleType | None) -> None:
    """For those that say `from torch import finfo`."""
    for module in modules:
        if module and module is not torch and vars(module).get("finfo") is _FINFO:
            vars(module)["finfo"] = _finfo


@contextlib.contextmanager
def noting_dtypes() -> Iterator[Asked]:
    asked: Asked = {}

    def note(place: Hashable, dtype: torch.dtype) -> torch.dtype:
        asked.setdefault(place, []).append(dtype)
        return dtype

    with _answering(note):
        yield asked


def recalling(asked: Asked) -> contextlib.AbstractContextManager[None]:
    turns: Counter[Hashable] = Counter()

    def recall(place: Hashable, dtype: torch.dtype) -> torch.dtype:
        dtypes = asked.get(place, [dtype])
        turns[place] += 1
        return dtypes[min(turns[place], len(dtypes)) - 1]

    return _answering(recall) if asked else contextlib.nullcontext()


@contextlib.contextmanager
def _answering(answer: Callable[[Hashable, torch.dtype], torch.dtype]) -> Iterator[None]:
    global _answer
    _answer, vars(torch)["finfo"] = answer, _finfo
    try:
        with _Defaults():
            yield
    finally:
        _answer, vars(torch)["finfo"] = None, _FINFO


class _Defaults(TorchFunctionMode):
    """Spells out the defaults that torch's own ops take from their input's dtype."""

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, named = getattr(func, "__name__", "").rstrip("_"), dict(kwargs or {})
        x = args[0] if args else named.get("input")
        if _answer and name in _PLACES and isinstance(x, torch.Tensor) and x.is_floating_point():
            args, dtype = list(args), _answer(name, x.dtype)
            defaults = {"posinf": _FINFO(dtype).max, "neginf": _FINFO(dtype).min}
            for key, at in _PLACES[name].items():
                value = _default_eps(dtype, "cuda" if x.is_cuda else "cpu") if key == "eps" else defaults[key]
                if at < len(args):
                    args[at] = value if args[at] is None else args[at]
                elif named.get(key) is None:
                    named[key] = value
        return func(*args, **named)


@functools.cache
def _default_eps(dtype: torch.dtype, device: str) -> float:
    """That of the dtype, or of float32, in which it is summed: torch's builds differ."""
    x, own = torch.full((1, 8), 2.0**-10, dtype=dtype, device=device), _FINFO(dtype).eps
    return own if torch.rms_norm(x, [8]).equal(torch.rms_norm(x, [8], None, own)) else _FINFO(torch.float32).eps
