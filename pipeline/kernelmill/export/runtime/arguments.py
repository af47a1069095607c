"""An op's arguments, which are tensors among other values."""

import re
from collections.abc import Sequence
from typing import Any

import torch


def tensors_in(values: Sequence[Any]) -> list[torch.Tensor]:
    return [value for value in values if isinstance(value, torch.Tensor)]


def is_float(value: Any) -> bool:
    return isinstance(value, torch.Tensor) and value.is_floating_point()


def listed(result: Any) -> list[torch.Tensor]:
    return list(result) if isinstance(result, tuple | list) else [] if result is None else [result]


def example_of(value: Any) -> Any:
    """Of a symbolic number, without tying the compiled code to it."""
    return value.node.hint if isinstance(value, torch.SymInt | torch.SymFloat) else value


def parameters_of(schema: str) -> str:
    """For another operator that takes them and changes none."""
    return re.sub(r"\(\w+!\)", "", schema.partition(" -> ")[0])[1:-1]


def save(ctx: Any, values: Sequence[Any], results: Sequence[torch.Tensor] = ()) -> None:
    ctx.save_for_backward(*tensors_in(values), *results)
    ctx.values = [torch.Tensor if isinstance(value, torch.Tensor) else value for value in values]


def saved(ctx: Any) -> tuple[list[Any], list[torch.Tensor]]:
    """The values and the results that `save` was given."""
    tensors = iter(ctx.saved_tensors)
    return [next(tensors) if value is torch.Tensor else value for value in ctx.values], list(tensors)
