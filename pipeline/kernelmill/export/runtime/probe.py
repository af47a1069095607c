"""Finds out what a module computes: traces a copy of it, and compares that with an op on values of every scale."""

import contextlib
import copy
import functools
import itertools
import types
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import fx, nn

from kernelmill.export.runtime.arguments import is_float, listed
from kernelmill.export.runtime.swap import own_class
from kernelmill.export.runtime.tracing import Unlike, any_input, trace

Settings = tuple[tuple[str, Any], ...]  # attributes with their values

_SCALES = (1e-7, 1e-5, 1e-3, 3e-2, 0.3, 1, 1, 3, 30, 1e3, 1e6)  # the small ones tell eps, and the large ones a clamp
_VALUES, _GRADIENTS = 2e-5, 1e-3  # as shares of a row's largest
WIDTH = 24  # of an input, where no parameter tells it
_WIDE, _MOST_ELEMENTS = 2**12, 2**24
_PLAIN = (bool, int, float, str, type(None))
_FUNCTIONS = (types.FunctionType, types.BuiltinFunctionType, type)
_ANY_MODULES = frozenset(dir(nn.Module())) - {"training"}


class _Child(nn.Module):
    """Stands in for one, which must not be run or changed."""

    def __setattr__(self, name: str, value: Any) -> None:
        raise Unlike("its forward changes a child")


class Probe:
    """A copy of a module, with random float32 parameters and buffers on the CPU. Raises Unlike.

    Its forward gets at no object of the module's that it could change.
    """

    def __init__(self, module: nn.Module) -> None:
        kind, read = own_class(module), set[str]()
        if "forward" in vars(module):
            raise Unlike("another library has wrapped its forward")
        if sum("forward" in vars(each) for each in kind.__mro__ if each is not nn.Module) > 1:
            raise Unlike("it is a subclass with a forward of its own")

        def noting(own: nn.Module, name: str) -> Any:
            value = kind.__getattribute__(own, name)  # a member or a child comes from __getattr__
            if not (name in _ANY_MODULES or name.startswith("__")):
                if not _is_setting(value):
                    raise Unlike(f"its forward depends on its attribute {name}")
                read.add(name)
            return value

        self._copy: nn.Module = object.__new__(type(kind.__name__, (kind,), {"__getattribute__": noting}))
        own = {**dict(module.named_parameters(recurse=False)), **dict(module.named_buffers(recurse=False))}
        self.members = {name: normal(*member.shape) for name, member in own.items()}
        state = {
            name: copy.copy(value) if isinstance(value, list | dict) else value for name, value in vars(module).items()
        }
        self._copy.__dict__.update(state, _modules={name: _Child() for name in module._modules})
        self._set(map(nn.Parameter, self.members.values()))  # the tracer would store a plain tensor as a constant
        self._forward, before = kind.forward, dict(vars(self._copy))
        self.graph = trace(self._copy)
        read.clear()  # of all that the tracer has looked at
        self._copy._modules.update(dict.fromkeys(module._modules, lambda x, *_, **__: x))
        with contextlib.suppress(Exception):
            self._forward(self._copy, any_input())
        self.settings: Settings = tuple((name, _comparable(getattr(module, name, None))) for name in sorted(read))
        if vars(self._copy).keys() != before.keys() or any(vars(self._copy)[n] is not v for n, v in before.items()):
            raise Unlike("its forward changes its attributes")

    def __call__(self, x: torch.Tensor, *members: torch.Tensor) -> Any:
        self._set(members)
        return self._forward(self._copy, x)

    def numbers(self) -> list[Any]:
        """Those in its attributes and in its code."""
        written: list[Any] = []
        fx.node.map_aggregate([(node.args, node.kwargs) for node in self.graph.nodes], written.append)
        return [each for each in (*(value for _, value in self.settings), *written) if type(each) in (int, float)]

    def _set(self, members: Any) -> None:
        for name, member in zip(self.members, members, strict=True):
            (self._copy._parameters if name in self._copy._parameters else self._copy._buffers)[name] = member


def still_hold(settings: Settings, module: nn.Module) -> bool:
    """A finding holds only while the attributes that the forward has read keep their values."""
    for name, value in settings:
        if (found := getattr(module, name)) is not value and _comparable(found) != value:
            return False
    return True


def _is_setting(value: Any) -> bool:
    if isinstance(value := _comparable(value), tuple):
        return all(map(_is_setting, value))
    return isinstance(value, _PLAIN + _FUNCTIONS)


def _comparable(value: Any) -> Any:
    """The same in a copy of the module."""
    if isinstance(value, functools.partial):
        return value.func, value.args, tuple(value.keywords.items())
    return value.__func__ if isinstance(value, types.MethodType) else value


def normal(*shape: int) -> torch.Tensor:
    return torch.randn(shape, dtype=torch.float32, device="cpu")


def rows(*shape: int) -> torch.Tensor:
    """With one more leading dimension, along which the scale grows. None is centred on zero."""
    scales = torch.tensor(_SCALES, dtype=torch.float32, device="cpu").view(-1, *[1] * len(shape))
    return (normal(len(_SCALES), *shape) + 0.5) * scales


def agree(one: Callable[..., Any], other: Callable[..., Any], inputs: Sequence[torch.Tensor]) -> bool:
    """In values, gradients and dtypes, and with the inputs left as they were."""
    try:
        ours, theirs = (_results(function, inputs) for function in (one, other))
        for half in torch.bfloat16, torch.float16:
            if not gives_same_dtypes(one, other, [each.to(half) if is_float(each) else each for each in inputs]):
                return False
        return all(
            all(_close(a, b, share) for a, b in zip(own, those, strict=True))
            for own, those, share in zip(ours, theirs, (_VALUES, _GRADIENTS), strict=True)
        )
    except Exception:  # it does not take them, or changes one, which autograd refuses
        return False


def agree_at_edges(
    own: Callable[..., Any],
    other: Callable[..., Any],
    inputs_for: Callable[[torch.Tensor], Sequence[torch.Tensor]],
    numbers: Sequence[Any],
    width: int | None = None,
) -> bool:
    """At exact zeros, and with each axis longer than any size among `numbers`, since a slice keeps all of a short one.

    An input that `own` refuses, or on which it is not finite, shows nothing.
    """
    longest = 2 + max((abs(each) for each in numbers if type(each) is int and each != width), default=0)
    last, wide = width or WIDTH, WIDTH * (max(longest, _WIDE) // WIDTH + 1)
    if longest * last > _MOST_ELEMENTS:
        return False
    shapes: list[tuple[int, ...]] = [(longest, 1, 1, last), (1, longest, 1, last), (1, 1, longest, last)]
    shapes += [] if width else [(1, wide), (1, wide + 1)]
    with_zeros = rows(2, last).index_fill(-1, torch.arange(1, last, 3, device="cpu"), 0)
    given = map(inputs_for, itertools.chain([with_zeros], (normal(*shape) + 0.5 for shape in shapes)))
    return all(agree(own, other, inputs) or not agree(own, own, inputs) for inputs in given)


def gives_same_dtypes(one: Callable[..., Any], other: Callable[..., Any], inputs: Sequence[torch.Tensor]) -> bool:
    with contextlib.suppress(Exception):
        return [each.dtype for each in listed(one(*inputs))] == [each.dtype for each in listed(other(*inputs))]
    return False


def _results(function: Callable[..., Any], inputs: Sequence[torch.Tensor]) -> tuple[Sequence[torch.Tensor], ...]:
    given = [each.detach().clone().requires_grad_(each.is_floating_point()) for each in inputs]
    results = listed(function(*given))
    upstream = [torch.arange(each.numel(), device="cpu").cos().view(each.shape).to(each.dtype) for each in results]
    return results, torch.autograd.grad(results, [each for each in given if each.requires_grad], upstream)


def _close(one: torch.Tensor, other: torch.Tensor, share: float) -> bool:
    if (one.shape, one.dtype) != (other.shape, other.dtype):
        return False
    return bool(((one - other).abs() <= share * other.abs().amax(-1, keepdim=True) + 1e-30).all())
