"""An attention module that turns its queries and keys with a global function, as those of transformers do."""

import inspect
import types
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from kernelmill.export.runtime.leaves import Ops
from kernelmill.export.runtime.probe import Unlike, agree, normal, trace
from kernelmill.export.runtime.swap import Forward, Swap

_OP = "rotary"


@dataclass(frozen=True)
class Rotary(Swap):
    """The module's own code runs, with another function under that name. Other models keep theirs."""

    function: Callable[..., Any]
    name: str

    def forward_for(self, original: Forward) -> Forward:
        function, own = self.function, inspect.unwrap(original).__globals__[self.name]

        def turn(*args: Any, **kwargs: Any) -> Any:
            if kwargs or [getattr(each, "ndim", 0) for each in args] != [4, 4, 3, 3]:
                return own(*args, **kwargs)
            q, _, cos, _ = args
            return _heads_first(function, *args) if cos.shape[-1] == q.shape[-1] else own(*args)

        return _rebound(original, self.name, turn)


def recognise_rotary(module: nn.Module, ops: Ops) -> Rotary:
    """Raises Unlike."""
    forward = inspect.unwrap(type(module).forward)
    if _OP not in ops or "forward" in vars(module) or not isinstance(forward, types.FunctionType):
        raise Unlike
    for name in (name for name in forward.__code__.co_names if "rotary" in name or "rope" in name):
        own = forward.__globals__.get(name)
        inputs = [normal(2, 4, 3, 8), normal(2, 2, 3, 8), normal(2, 3, 8), normal(2, 3, 8)]
        if callable(own) and agree(own, lambda *given: _heads_first(ops[_OP].by_torch, *given), inputs):
            plain = own.forward if isinstance(own, nn.Module) else own  # the package `kernels` makes it a module
            trace(lambda q, k, cos, sin: plain(q, k, cos, sin))  # noqa: B023
            _rebound(type(module).forward, name, own)
            return Rotary(_OP, ops[_OP].function, name)
    raise Unlike


def _heads_first(op: Callable[..., Any], q: torch.Tensor, k: torch.Tensor, *angles: torch.Tensor) -> Any:
    """They are views of projections, in which the tokens come first. The results lie that way too."""
    q, k = op(q.transpose(1, 2), k.transpose(1, 2), *angles)
    return q.transpose(1, 2), k.transpose(1, 2)


def _rebound(function: Any, name: str, value: Any) -> Forward:
    """A copy of the function, and of the decorators around it, in which a global has another value."""
    names, cells = function.__globals__, function.__closure__
    if inner := getattr(function, "__wrapped__", None):
        holds = [cell.cell_contents is inner for cell in cells or ()]
        if not any(holds):
            raise Unlike
        own = types.CellType(_rebound(inner, name, value))
        cells = tuple(own if is_inner else cell for cell, is_inner in zip(cells, holds, strict=True))
    else:
        names = {each: known for each, known in names.items() if each != "__name__"} | {name: value}
    found = types.FunctionType(function.__code__, names, function.__name__, function.__defaults__, cells)
    found.__kwdefaults__ = function.__kwdefaults__
    return found
