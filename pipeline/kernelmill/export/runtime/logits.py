"""Logits that are computed only if someone looks at them."""

import weakref
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch.utils._mode_utils import no_dispatch
from torch.utils._pytree import tree_leaves, tree_map_only

_WATCHING = torch.Tensor.retain_grad, torch.Tensor.register_hook, torch.autograd.grad


class LazyLogits(torch.Tensor):
    """`hidden @ weight.T`. It keeps a copy of the weight, since an optimiser's step may come before the first look."""

    operands: tuple[torch.Tensor, torch.Tensor]  # as autograd knows them
    _factors: tuple[torch.Tensor, torch.Tensor]
    computed: torch.Tensor | None
    watched: list[torch.Tensor]  # its operands, once someone wants to see its gradient

    def __new__(cls, hidden: torch.Tensor, weight: torch.Tensor) -> "LazyLogits":
        shape = *hidden.shape[:-1], len(weight)
        lazy = torch.Tensor._make_wrapper_subclass(cls, shape, dtype=hidden.dtype, device=hidden.device)
        lazy._factors, lazy.computed, lazy.watched = (hidden.detach(), weight.detach().clone()), None, []
        return lazy

    @classmethod
    def of(cls, hidden: torch.Tensor, weight: torch.Tensor) -> "LazyLogits":
        lazy: LazyLogits = _Project.apply(hidden, weight)
        lazy.operands = hidden, weight
        return lazy

    def behind(self, loss: torch.Tensor, loss_of: Callable[[torch.Tensor], torch.Tensor]) -> torch.Tensor:
        """`loss` was made from the operands. Its gradient goes through the logits only if someone watches them."""
        return _Either.apply(loss, self, loss_of)  # type: ignore[no-any-return]

    def value(self) -> torch.Tensor:
        if self.computed is None:
            self.computed = _product(*self._factors)
        return self.computed

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in _WATCHING and not any(map(_is_fsdps, args[1:])):
            for lazy in (leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, cls)):
                lazy.watched[:] = lazy.operands
        with torch._C.DisableTorchFunctionSubclass():
            return func(*args, **(kwargs or {}))

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        given, named = tree_map_only(cls, cls.value, (args, kwargs or {}))
        result = func(*given, **named)
        if torch.Tag.inplace_view in func.tags:  # such as `squeeze_`: the wrapper has a shape of its own
            with no_dispatch():
                func(*args, **(kwargs or {}))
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


def _product(hidden: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
    with torch.autocast(hidden.device.type, enabled=False):
        return F.linear(hidden, weight)


def _is_fsdps(hook: Any) -> bool:
    """FSDP hooks every output to learn that the backward pass has begun, and does not look at the gradient."""
    return str(getattr(getattr(hook, "func", hook), "__module__", "")).startswith("torch.distributed.fsdp.")


class _Project(torch.autograd.Function):
    """For a loss of the user's own on the logits."""

    @staticmethod
    def forward(ctx: Any, hidden: torch.Tensor, weight: torch.Tensor) -> LazyLogits:
        ctx.save_for_backward(hidden, weight)
        ctx.set_materialize_grads(False)
        return LazyLogits(hidden, weight)

    @staticmethod
    def backward(ctx: Any, *grads: torch.Tensor | None) -> Any:
        if (grad := grads[0]) is None:
            return None, None
        (hidden, weight), needs = ctx.saved_tensors, ctx.needs_input_grad
        rows = grad.reshape(-1, len(weight))
        return grad @ weight if needs[0] else None, rows.t() @ hidden.reshape(len(rows), -1) if needs[1] else None


class _Either(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, loss: torch.Tensor, logits: LazyLogits, loss_of: Callable[..., Any]) -> torch.Tensor:
        ctx.watched, ctx.logits, ctx.loss_of = logits.watched, weakref.ref(logits), loss_of
        return loss.clone()

    @staticmethod
    def backward(ctx: Any, *grads: torch.Tensor) -> Any:
        if (logits := ctx.logits()) is not None and logits.retains_grad:  # as under `backward(inputs=[logits])`
            ctx.watched[:] = logits.operands
        if not ctx.watched:
            return grads[0], None, None
        keeps_graph = torch.is_grad_enabled()
        with torch.enable_grad():
            values = _product(*ctx.watched)  # the caller may have changed its own logits in place
            return None, *torch.autograd.grad(ctx.loss_of(values), values, grads, create_graph=keeps_graph), None
