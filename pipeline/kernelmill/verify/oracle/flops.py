"""Counts a reference's FLOPs. Torch 2.11's own formulas for attention raise on grouped heads."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch.utils.flop_counter import FlopCounterMode

Shape = Sequence[int]


def flop_counter() -> FlopCounterMode:
    names = [f"_scaled_dot_product_{kind}_attention" for kind in ("cudnn", "efficient", "flash")]
    names.append("_scaled_dot_product_flash_attention_for_cpu")
    formulas: dict[Any, Any] = {getattr(torch.ops.aten, name): _attention for name in names}
    formulas |= {getattr(torch.ops.aten, f"{name}_backward"): _attention_backward for name in names}
    counter = FlopCounterMode(display=False, custom_mapping=formulas)
    counter.mod_tracker = _NoModules()  # type: ignore[assignment]
    return counter


class _NoModules:
    """Torch's own tracker puts hooks on a module's inputs, which raise under `autograd.grad`."""

    parents = ("Global",)

    def __enter__(self) -> None:
        pass

    def __exit__(self, *_: object) -> None:
        pass


def _attention(q: Shape, k: Shape, v: Shape, *_: Any, **__: Any) -> int:
    return 2 * math.prod(q[:-1]) * k[-2] * (q[-1] + v[-1])


def _attention_backward(_upstream: Shape, q: Shape, k: Shape, v: Shape, *_: Any, **__: Any) -> int:
    """The scores again, and the four gradients of the two matmuls."""
    return 2 * math.prod(q[:-1]) * k[-2] * (3 * q[-1] + 2 * v[-1])
