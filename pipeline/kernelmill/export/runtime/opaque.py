"""A reference as one differentiable operator, which torch.compile calls and does not look into.

That is for a reference that reads its inputs' values, which cannot be traced, and for one that takes a seed, which
Inductor would replace with its own random numbers. The backward pass runs the reference again.
"""

import contextlib
from collections.abc import Callable, Sequence
from typing import Any

import torch

from kernelmill.export.runtime.arguments import is_float, parameters_of, save, saved, tensors_in
from kernelmill.export.runtime.autocast import autocast_dtype

Tensors = list[torch.Tensor]


class Opaque:
    """`run` returns a list of tensors and changes no argument. `outline` gives blanks like those."""

    def __init__(
        self,
        library: torch.library.Library,
        name: str,
        schema: str,
        run: Callable[..., Tensors],
        outline: Callable[..., Tensors],
    ) -> None:
        self._run = run
        parameters = parameters_of(schema)
        forward, backward = f"_{name}__torch", f"_{name}__torch_backward"
        library.define(f"{forward}(ScalarType? _autocast, {parameters}) -> Tensor[]")
        library.define(f"{backward}(Tensor[] _grads, ScalarType? _autocast, {parameters}) -> Tensor[]")
        library.impl(forward, self._forward, "CompositeExplicitAutograd")
        library.impl(backward, self._backward, "CompositeExplicitAutograd")
        operators = getattr(torch.ops, library.ns)
        self._call, self._call_backward = getattr(operators, forward).default, getattr(operators, backward).default

        def blanks(autocast: torch.dtype | None, *values: Any) -> Tensors:
            with _autocast(autocast, values):
                return outline(*values)

        torch.library.register_fake(self._call, blanks, lib=library)
        torch.library.register_fake(
            self._call_backward,
            lambda _, *values: [value.new_empty(value.shape) for value in _floats(values)],
            lib=library,
        )
        torch.library.register_autograd(self._call, self._differentiate, setup_context=_save, lib=library)
        torch.library.register_autograd(self._call_backward, _refuse, lib=library)

    def __call__(self, *values: Any) -> Tensors:
        return list(self._call(autocast_dtype(torch.device(_device_type(values))), *values))

    def _forward(self, autocast: torch.dtype | None, *values: Any) -> Tensors:
        with _autocast(autocast, values):
            return self._run(*values)

    def _backward(self, grads: Tensors, autocast: torch.dtype | None, *values: Any) -> Tensors:
        def of_floats(*floats: torch.Tensor) -> Tensors:
            rest = iter(floats)
            return _floats(self._forward(autocast, *(next(rest) if is_float(value) else value for value in values)))

        found = torch.func.vjp(of_floats, *_floats(values))[1](list(grads))
        return [grad.clone(memory_format=torch.contiguous_format) for grad in found]

    def _differentiate(self, context: Any, grads: Tensors) -> tuple[torch.Tensor | None, ...]:
        values, _ = saved(context)
        grads = [grad for grad, counts in zip(grads, context.is_float, strict=True) if counts]
        found = iter(self._call_backward(grads, *values))
        return tuple(next(found) if is_float(value) else None for value in values)


def _save(ctx: Any, inputs: Sequence[Any], output: Tensors) -> None:
    save(ctx, inputs)
    ctx.is_float = list(map(is_float, output))


def _refuse(*_: Any) -> None:
    """It runs torch already, so `use("torch")` would not help."""
    raise NotImplementedError("this exported op has no second derivative")


def _autocast(dtype: torch.dtype | None, values: Sequence[Any]) -> contextlib.AbstractContextManager[Any]:
    kind = _device_type(values)
    if not torch.amp.is_autocast_available(kind):
        return contextlib.nullcontext()
    return torch.autocast(kind, dtype, enabled=dtype is not None, cache_enabled=False)


def _device_type(values: Sequence[Any]) -> str:
    return tensors_in(values)[0].device.type


def _floats(values: Sequence[Any]) -> Tensors:
    return list(filter(is_float, values))
