"""Names for a function's inputs."""

import inspect
import itertools
import keyword
import re
from collections.abc import Callable, Collection, Sequence
from typing import Any

import torch

_TAKEN = ("torch", "triton", "tl", "functools", "solve", "reference")


def positional_names(function: Callable[..., Any], args: Sequence[Any], taken: Collection[str] = ()) -> list[str]:
    """The function's own, where it tells them."""
    try:
        parameters = list(inspect.signature(function).parameters.values())
    except (TypeError, ValueError):
        parameters = []
    own = [p.name for p in itertools.takewhile(lambda p: p.kind < p.VAR_POSITIONAL, parameters)]
    letters, names = iter("xyzuvw"), list[str]()
    for at, value in enumerate(args):
        wish = own[at] if at < len(own) and own[at] != "input" else None
        wish = wish or (next(letters, None) if isinstance(value, torch.Tensor) else None) or f"arg{at + 1}"
        names.append(free_name(wish, [*taken, *names]))
    return names


def free_name(wish: str, taken: Collection[str]) -> str:
    name = re.sub(r"^(?=\d)", "p", re.sub(r"\W", "_", wish).lstrip("_") or "p")
    while name in taken or name in _TAKEN or keyword.iskeyword(name):
        name += "_"
    return name
