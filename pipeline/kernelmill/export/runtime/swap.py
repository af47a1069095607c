"""Gives a module another `forward` by moving it to a subclass of its own class.

Its parameters, attributes and hooks stay as they are, and so does the class's name.
"""

import functools
import inspect
import types
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn
from torch.nn.modules import module as registry

Forward = Callable[..., Any]

_UNDONE = "_is_swap_undone"


@dataclass(frozen=True)
class Swap:
    op: str

    def forward_for(self, original: Forward) -> Forward:
        raise NotImplementedError

    def attributes_for(self, base: type[nn.Module]) -> dict[str, Any]:
        """What the subclass overrides besides `forward`."""
        return {}

    def attach(self, module: nn.Module) -> None:
        if not swap_of(module):
            vars(module).pop(_UNDONE, None)
            module.__class__ = _subclass(type(module), type(module).forward, self)  # type: ignore[arg-type]

    def detach(self, module: nn.Module) -> None:
        if own_class(module) is type(module):  # something has subclassed it since, as FSDP and parametrizations do
            vars(module)[_UNDONE] = True
        else:
            module.__class__ = own_class(module)


def swap_of(module: nn.Module) -> Swap | None:
    return swap if isinstance(swap := any_swap_of(module), Swap) else None


def any_swap_of(module: nn.Module) -> Any:
    """Another exported package's too, which has classes of its own."""
    return None if _UNDONE in vars(module) else getattr(type(module), "_swap", None)


def own_class(module: nn.Module) -> type[nn.Module]:
    return type(module).__mro__[1] if "_swap" in vars(type(module)) else type(module)


def has_plain_strides(x: torch.Tensor) -> bool:
    """Whether torch's elementwise ops give a contiguous result for it, as an exported op always does."""
    if x.is_contiguous():
        return True
    strides = [stride for size, stride in zip(x.shape, x.stride(), strict=True) if size > 1]
    return all(strides[at] >= strides[at + 1] for at in range(len(strides) - 1))


def is_unobserved(module: nn.Module) -> bool:
    """Whether nobody would notice if it were not called."""
    return not (
        module._forward_hooks
        or module._forward_pre_hooks
        or module._backward_hooks
        or module._backward_pre_hooks
        or registry._global_forward_hooks
        or registry._global_forward_pre_hooks
        or registry._global_backward_hooks
        or registry._global_backward_pre_hooks
        or "forward" in module.__dict__
    )


@functools.cache
def _subclass(base: type[nn.Module], original: Forward, swap: Swap) -> type[nn.Module]:
    def reduce(module: nn.Module, _protocol: int) -> Any:
        """Pickle would look the class up by its name, and find the other."""
        return _blank, (base, swap, name_of(original)), module.__getstate__()

    swapped, undone = swap.forward_for(original), _UNDONE

    def choose(self: nn.Module, *args: Any, **kwargs: Any) -> Any:
        is_swapped = base.forward is original and undone not in self.__dict__
        return (swapped if is_swapped else base.forward)(self, *args, **kwargs)

    # torch.jit.script compiles the source of the wrapped function, with the wrapper's globals.
    own_globals = getattr(inspect.unwrap(original), "__globals__", {})
    forward = functools.wraps(original)(types.FunctionType(choose.__code__, own_globals, closure=choose.__closure__))
    names = {"__module__": base.__module__, "__qualname__": base.__qualname__, "__doc__": base.__doc__}
    own = {"forward": forward, "__reduce_ex__": reduce, "_swap": swap}
    return type(base.__name__, (base,), names | own | swap.attributes_for(base))


def _blank(base: type[nn.Module], swap: Swap, proven: str) -> nn.Module:
    """Of the class itself, if that has been given another forward."""
    return object.__new__(_subclass(base, base.forward, swap) if name_of(base.forward) == proven else base)  # type: ignore[arg-type]


def name_of(function: Any) -> str:
    """It tells a wrapper from what it wraps, and is the same in another process."""
    code = getattr(function, "__code__", None)
    return f"{getattr(function, '__globals__', {}).get('__name__')}.{code and code.co_name}"
