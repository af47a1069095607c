"""Gives a module another `forward` by moving it to a subclass of its own class.

Its parameters, attributes and hooks stay as they are, and so does the class's name.
"""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from torch import nn
from torch.nn.modules import module as registry

Forward = Callable[..., Any]


@dataclass(frozen=True)
class Swap:
    op: str

    def forward_for(self, original: Forward) -> Forward:
        raise NotImplementedError

    def attach(self, module: nn.Module) -> None:
        module.__class__ = _subclass(type(module), self)  # type: ignore[arg-type]

    def detach(self, module: nn.Module) -> None:
        module.__class__ = own_class(module)


def swap_of(module: nn.Module) -> Swap | None:
    return vars(type(module)).get("_swap")


def own_class(module: nn.Module) -> type[nn.Module]:
    return type(module).__mro__[1] if swap_of(module) else type(module)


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
def _subclass(base: type[nn.Module], swap: Swap) -> type[nn.Module]:
    def reduce(module: nn.Module, _protocol: int) -> Any:
        """Pickle would look the class up by its name, and find the other."""
        return _blank, (base, swap), module.__getstate__()

    forward = functools.wraps(base.forward)(swap.forward_for(base.forward))
    names = {"__module__": base.__module__, "__qualname__": base.__qualname__, "__doc__": base.__doc__}
    return type(base.__name__, (base,), {**names, "forward": forward, "__reduce_ex__": reduce, "_swap": swap})


def _blank(base: type[nn.Module], swap: Swap) -> nn.Module:
    return object.__new__(_subclass(base, swap))  # type: ignore[arg-type]
