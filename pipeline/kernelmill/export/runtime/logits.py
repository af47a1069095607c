"""Logits that are computed only if someone looks at them."""

from typing import Any

import torch
import torch.nn.functional as F
from torch.utils._pytree import tree_map_only


class LazyLogits(torch.Tensor):
    """`hidden @ weight.T`. It keeps a copy of the weight, since an optimiser's step may come before the first look."""

    operands: tuple[torch.Tensor, torch.Tensor]  # as autograd knows them
    _factors: tuple[torch.Tensor, torch.Tensor]
    computed: torch.Tensor | None
    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    def __new__(cls, hidden: torch.Tensor, weight: torch.Tensor) -> "LazyLogits":
        shape = *hidden.shape[:-1], len(weight)
        lazy = torch.Tensor._make_wrapper_subclass(cls, shape, dtype=hidden.dtype, device=hidden.device)
        lazy._factors, lazy.computed = (hidden.detach(), weight.detach()), None
        return lazy

    @classmethod
    def of(cls, hidden: torch.Tensor, weight: torch.Tensor) -> "LazyLogits":
        lazy: LazyLogits = _Project.apply(hidden, weight.clone())
        lazy.operands = hidden, weight
        return lazy

    def value(self) -> torch.Tensor:
        if self.computed is None:
            with torch.autocast(self.device.type, enabled=False):
                self.computed = F.linear(*self._factors)
        return self.computed

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        given, named = tree_map_only(cls, cls.value, (args, kwargs or {}))
        result = func(*given, **named)
        return args[0] if func._schema.is_mutable and result is given[0] else result

    # These read a tensor's memory with no operator in between.

    def __repr__(self, *, tensor_contents: Any = None) -> Any:  # type: ignore[override]
        return repr(self.value())

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.value().__reduce_ex__(protocol)

    def tolist(self) -> Any:
        return self.value().tolist()

    def numpy(self, *, force: bool = False) -> Any:
        return self.value().numpy(force=force)

    def data_ptr(self) -> int:
        return self.value().data_ptr()


class _Project(torch.autograd.Function):
    """For a loss of the user's own on the logits."""

    @staticmethod
    def forward(ctx: Any, hidden: torch.Tensor, weight: torch.Tensor) -> LazyLogits:
        ctx.save_for_backward(hidden, weight)
        return LazyLogits(hidden, weight)

    @staticmethod
    def backward(ctx: Any, *grads: torch.Tensor) -> Any:
        (grad,), (hidden, weight), needs = grads, ctx.saved_tensors, ctx.needs_input_grad
        rows = grad.reshape(-1, len(weight))
        return grad @ weight if needs[0] else None, rows.t() @ hidden.reshape(len(rows), -1) if needs[1] else None
