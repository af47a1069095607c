"""A language model of transformers, whose last projection and loss are one op that never holds all the logits.

In a training call with labels the head gives lazy logits, and the model's `loss_function` takes their factors. Whatever
else the model does to its logits computes them, and then the loss is the model's own.
"""

import contextvars
import functools
import inspect
import types
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils._pytree import tree_map_only

from kernelmill.export.runtime.autocast import autocast_dtype
from kernelmill.export.runtime.leaves import Ops
from kernelmill.export.runtime.logits import LazyLogits
from kernelmill.export.runtime.probe import agree, normal
from kernelmill.export.runtime.swap import Forward, Swap, is_unobserved, name_of, own_class, swap_of
from kernelmill.export.runtime.tracing import Unlike

_OP = "linear_cross_entropy"
_IGNORED = -100

_lazy_head: contextvars.ContextVar[nn.Module | None] = contextvars.ContextVar("lazy_head", default=None)


@dataclass(frozen=True)
class Head(Swap):
    explain: Callable[..., str]

    def forward_for(self, original: Forward) -> Forward:
        explain = self.explain

        def forward(self: nn.Linear, *args: Any, **kwargs: Any) -> Any:
            is_asked = not torch.compiler.is_compiling() and _lazy_head.get() is self
            if is_asked and is_unobserved(self) and self.bias is None and args:
                hidden, weight = args[0], self.weight
                if dtype := autocast_dtype(hidden.device):
                    hidden, weight = hidden.to(dtype), weight.to(dtype)
                rows = hidden.flatten(0, -2)
                if not explain(rows, weight, rows.new_empty(len(rows), dtype=torch.int64)).startswith("torch"):
                    return LazyLogits.of(hidden, weight)
            return original(self, *args, **kwargs)

        return forward


@dataclass(frozen=True)
class CausalLoss(Swap):
    function: Callable[..., Any]
    head: Head
    proven: tuple[str, ...]  # the code of the model's loss function, as `_code_of` names it

    def forward_for(self, original: Forward) -> Forward:
        proven = self.proven

        def forward(self: Any, *args: Any, **kwargs: Any) -> Any:
            if torch.compiler.is_compiling() or kwargs.get("labels") is None or not torch.is_grad_enabled():
                return original(self, *args, **kwargs)
            is_proven = isinstance(own := self.loss_function, _Loss) or _code_of(own) == proven  # inside another model
            token = _lazy_head.set(self.get_output_embeddings() if is_proven else None)
            try:
                return original(self, *args, **kwargs)
            finally:
                _lazy_head.reset(token)

        return forward

    def attributes_for(self, base: Any) -> dict[str, Any]:
        own_of = base.loss_function.fget

        def loss_function(module: nn.Module) -> Any:
            own = own_of(module)
            is_fusing = not torch.compiler.is_compiling() and _lazy_head.get() is not None
            return _Loss(self.function, own) if is_fusing and _code_of(own) == self.proven else own

        return {"loss_function": base.loss_function.getter(loss_function)}

    def attach(self, module: Any) -> None:
        """`resize_token_embeddings` may have given it a new head since an earlier call."""
        super().attach(module)
        if type(head := module.get_output_embeddings()) is nn.Linear:
            self.head.attach(head)


@dataclass(frozen=True)
class _Loss:
    function: Callable[..., Any]
    original: Callable[..., Any]

    def __call__(self, logits: torch.Tensor, labels: torch.Tensor, *args: Any, **named: Any) -> Any:
        is_lazy = isinstance(logits, LazyLogits) and logits.computed is None
        if not is_lazy or args[1:] or named.get("ignore_index", _IGNORED) != _IGNORED:
            return self.original(logits, labels, *args, **named)
        assert isinstance(logits, LazyLogits)
        loss = _fused(self.function, *logits.operands, labels, **named)
        # The caller may refill its tensors before the backward pass.
        labels, named = tree_map_only(torch.Tensor, torch.clone, (labels, named))
        return logits.behind(loss, lambda values: self.original(values, labels, *args, **named))


def _code_of(function: Any) -> tuple[str, ...]:
    """It changes when the function is patched, or a helper that it calls, or torch's loss."""
    names = function.__code__.co_names if isinstance(function, types.FunctionType) else ()
    helpers = filter(callable, (function.__globals__.get(name) for name in names))
    return tuple(map(name_of, (function, *helpers, F.cross_entropy)))


def _fused(
    op: Callable[..., Any], hidden: torch.Tensor, weight: torch.Tensor, labels: torch.Tensor, **named: Any
) -> Any:
    """Each token's target is the next label."""
    target, count = named.get("shift_labels"), named.get("num_items_in_batch")
    target = F.pad(labels[..., 1:], (0, 1), value=_IGNORED) if target is None else target
    rows, reduction = hidden.flatten(0, -2), "mean" if count is None else "sum"
    loss = op(rows, weight, target.flatten().to(rows.device), reduction=reduction)
    return loss if count is None else loss / (count.to(loss.device) if torch.is_tensor(count) else count)


def recognise_loss(module: Any, ops: Ops) -> CausalLoss:
    """Raises Unlike."""
    if _OP not in ops or not isinstance(getattr(type(module), "loss_function", None), property):
        raise Unlike
    head, op = module.get_output_embeddings(), ops[_OP]
    calls_it = "loss_function" in inspect.unwrap(type(module).forward).__code__.co_names
    if head is None or not calls_it or "forward" in vars(module):
        raise Unlike
    if own_class(head) is not nn.Linear or swap_of(head) or head.bias is not None:
        raise Unlike("its head has a bias or a wrapper")
    code = _code_of(own := module.loss_function)
    if not all(name.startswith(("transformers.", "torch.")) for name in code):
        raise Unlike("it has a loss function of its own")
    labels = torch.tensor([[1, 4, _IGNORED, 6], [0, 2, 2, 5]], device="cpu")

    def by_op(*values: Any, reduction: str) -> Any:
        return op.by_torch(*values, reduction)

    def by_model(hidden: torch.Tensor, weight: torch.Tensor, **named: Any) -> Any:
        return own(logits=F.linear(hidden, weight), vocab_size=len(weight), **named)

    options: list[dict[str, Any]] = [{}, {"num_items_in_batch": 3, "shift_labels": labels}]
    for more in options:
        both = (functools.partial(each, labels=labels, **more) for each in (by_model, functools.partial(_fused, by_op)))
        if not agree(next(both), next(both), [normal(2, 4, 5), normal(7, 5)]):
            raise Unlike("its loss is not the cross entropy of the next token")
    return CausalLoss(_OP, op.function, Head(_OP, op.explain), code)
