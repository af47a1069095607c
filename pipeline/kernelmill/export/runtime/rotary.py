"""An attention module that turns its queries and keys with a global function, as those of transformers do."""

import dis
import inspect
import types
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from kernelmill.export.runtime.leaves import Ops
from kernelmill.export.runtime.probe import agree, normal
from kernelmill.export.runtime.swap import Forward, Swap, has_plain_strides
from kernelmill.export.runtime.tracing import Unlike, trace

_OP = "rotary"


@dataclass(frozen=True)
class Rotary(Swap):
    """A copy of the module's own code runs, which calls another global. Other models keep their code."""

    function: Callable[..., Any]
    name: str
    casts_back: bool  # with float32 angles, as under autocast, the results still have the dtype of q

    def forward_for(self, original: Forward) -> Forward:
        function, name, names = self.function, self.name, inspect.unwrap(original).__globals__
        own, casts_back = names[name], self.casts_back

        def turn(*args: Any, **kwargs: Any) -> Any:
            if kwargs or names[name] is not own or not suits(args):
                return names[name](*args, **kwargs)
            q, k = _heads_first(function, *args)
            return (q.to(args[0].dtype), k.to(args[0].dtype)) if casts_back and q.dtype != args[0].dtype else (q, k)

        names[alias := f"_{name}_{id(turn)}"] = turn
        return _renamed(original, name, alias)


def suits(given: Sequence[Any]) -> bool:
    """Whether the op does what the model's function does with these."""
    if [getattr(each, "ndim", 0) for each in given] != [4, 4, 3, 3]:
        return False
    q, k, cos, sin = given
    is_alike = q.dtype == k.dtype and cos.dtype == sin.dtype and cos.shape[-1] == q.shape[-1]
    is_wide = cos.dtype in (q.dtype, torch.float32) and q.dtype != torch.float64
    return is_alike and is_wide and has_plain_strides(q.transpose(1, 2)) and has_plain_strides(k.transpose(1, 2))


def recognise_rotary(module: nn.Module, ops: Ops) -> Rotary:
    """Raises Unlike."""
    forward = inspect.unwrap(type(module).forward)
    if _OP not in ops or "forward" in vars(module) or not isinstance(forward, types.FunctionType):
        raise Unlike
    reason = ""
    for name in (name for name in forward.__code__.co_names if "rotary" in name or "rope" in name):
        if not callable(own := forward.__globals__.get(name)):
            continue
        inputs = [normal(2, 4, 3, 8), normal(2, 2, 3, 8), normal(2, 3, 8), normal(2, 3, 8)]
        if agree(own, lambda *given: _heads_first(ops[_OP].by_torch, *given), inputs):
            plain = own.forward if isinstance(own, nn.Module) else own  # the package `kernels` makes it a module
            trace(lambda q, k, cos, sin: plain(q, k, cos, sin))  # noqa: B023
            _renamed(type(module).forward, name, name)
            casts_back = own(inputs[0].bfloat16(), inputs[1].bfloat16(), *inputs[2:])[0].dtype == torch.bfloat16
            return Rotary(_OP, ops[_OP].function, name, casts_back)
        reason = f"its {name} computes something else than the op {_OP}"
    raise Unlike(reason)


def operands(q: torch.Tensor, k: torch.Tensor, cos: torch.Tensor, sin: torch.Tensor) -> tuple[torch.Tensor, ...]:
    """The op's. q and k are views of projections, in which the tokens come first."""
    if q.dtype != cos.dtype:
        q, k = q.to(cos.dtype), k.to(cos.dtype)
    return q.transpose(1, 2), k.transpose(1, 2), cos, sin


def _heads_first(op: Callable[..., Any], *given: torch.Tensor) -> Any:
    q, k = op(*operands(*given))
    return q.transpose(1, 2), k.transpose(1, 2)


def _renamed(function: Any, name: str, alias: str) -> Forward:
    """A copy of the function, and of the decorators around it, that uses the global `alias` in place of `name`."""
    code, cells = function.__code__, function.__closure__
    if inner := getattr(function, "__wrapped__", None):
        holds = [cell.cell_contents is inner for cell in cells or ()]
        if not any(holds):
            raise Unlike
        own = types.CellType(_renamed(inner, name, alias))
        cells = tuple(own if is_inner else cell for cell, is_inner in zip(cells, holds, strict=True))
    elif any(step.opname.endswith(("_ATTR", "_METHOD")) and step.argval == name for step in dis.get_instructions(code)):
        raise Unlike  # attributes have their names in the same table
    else:
        code = code.replace(co_names=tuple(alias if each == name else each for each in code.co_names))
    found = types.FunctionType(code, function.__globals__, function.__name__, function.__defaults__, cells)
    found.__kwdefaults__ = function.__kwdefaults__
    return found
