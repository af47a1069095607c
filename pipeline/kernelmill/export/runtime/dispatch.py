"""An op as two torch operators.

The public one hands a call that needs gradients or autocast to the reference, whose steps autograd and torch.compile
then see. All other calls go to the private one, which they do not look into, and which picks by the actual sizes.
"""

import contextlib
import functools
import importlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Literal, get_args

import torch
from torch.autograd import forward_ad

from kernelmill.export.runtime.limits import Limits, Outside, ScalarRule, TensorRule, check_size
from kernelmill.export.runtime.routes import Route, is_as_wide, nearest

Mode = Literal["fastest", "kernels", "torch"]

OTHER_TYPES = "torch: an argument has another type than the spec's"

_MOST_REMEMBERED = 4096
_mode: Mode = "fastest"


def use(mode: Mode) -> None:
    """For the whole process. With "kernels", speed, size and device are ignored, and a call outside the spec raises."""
    global _mode
    if mode not in get_args(Mode):
        raise ValueError(f"{mode!r} is not one of {', '.join(get_args(Mode))}")
    _mode = mode


@dataclass(frozen=True)
class _Choice:
    words: str
    kernel: Callable[..., Any] | None = None  # None: torch
    scalars: dict[str, Any] | None = None


@dataclass
class Operator:
    module: str  # PACKAGE._ops.NAME, which holds the kernel files
    schema: str
    reference: Callable[..., Any]
    limits: Limits
    routes: Sequence[Route]
    capability: tuple[int, int]
    most_elements: int
    keywords: Sequence[str] = ()  # the inputs that are passed by name
    seeds_torch: bool = False  # whether the reference does

    def __post_init__(self) -> None:
        package, _, name = self.module.split(".")
        self._choices: dict[Any, _Choice] = {}
        self._library = torch.library.Library(package, "FRAGMENT")
        for each in name, f"_{name}":
            self._library.define(each + self.schema)
        self._library.impl(name, self._outer, "CompositeImplicitAutograd")
        self._library.impl(f"_{name}", self._inner, "CompositeExplicitAutograd")
        torch.library.register_fake(f"{package}::_{name}", self._outline, lib=self._library)
        self._private = getattr(getattr(torch.ops, package), f"_{name}").default

    def explain(self, *values: Any) -> str:
        return f"torch: {why}" if (why := _needs_torch(values)) else self._choose(values).words

    def by_torch(self, *values: Any) -> Any:
        with _keeping_generators() if self.seeds_torch else contextlib.nullcontext():
            return self._apply(self.reference, values)

    def with_other_types(self, *values: Any) -> Any:
        """For arguments that the operator's schema would refuse or convert."""
        self._allow_torch(OTHER_TYPES)
        return self.by_torch(*values)

    def _allow_torch(self, words: str) -> None:
        if _mode == "kernels":
            why = words.removeprefix("torch: ")
            raise ValueError(f"{self.module.rpartition('.')[2]} has no kernel for this call: {why}")

    def _outer(self, *values: Any) -> Any:
        return self.by_torch(*values) if _needs_torch(values) else self._private(*values)

    def _inner(self, *values: Any) -> Any:
        choice = self._choose(values)
        if not choice.kernel:
            self._allow_torch(choice.words)
            return _map(self.by_torch(*values), functools.partial(self._as_promised, values))
        rules, first = self.limits.inputs, _tensors(values)[0]
        exact = [(choice.scalars or {}).get(rule.name, value) for rule, value in zip(rules, values, strict=True)]
        with torch.cuda.device(first.device) if first.is_cuda else contextlib.nullcontext():
            result = _map(self._apply(choice.kernel, exact), functools.partial(self._as_promised, values))
        for tensor in self._changed(values):  # so that autograd refuses to use what it has saved of it
            if not tensor.is_inference():
                torch.autograd.graph.increment_version(tensor)
        return result

    def _outline(self, *values: Any) -> Any:
        if self.seeds_torch:  # or torch.compile would compile again for each seed
            ranges = [rule.allowed if isinstance(rule, ScalarRule) else None for rule in self.limits.inputs]
            values = tuple(r[0] if isinstance(r, range) else value for r, value in zip(ranges, values, strict=True))
        return _map(self.by_torch(*values), self._blank_like)

    def _choose(self, values: Sequence[Any]) -> _Choice:
        key = (_mode, *map(_traits, values))
        if not (choice := self._choices.get(key)):
            if len(self._choices) >= _MOST_REMEMBERED:
                self._choices = {}
            try:
                choice = self._decide(values)
            except Outside as why:
                choice = _Choice(f"torch: {why}")
            self._choices[key] = choice
        return _Choice("torch: an input that it changes overlaps another") if self._overlaps(values) else choice

    def _decide(self, values: Sequence[Any]) -> _Choice:
        if _mode == "torch":
            raise Outside('use("torch") was called')
        if _mode == "fastest":
            self._check_device(_tensors(values)[0].device)
            check_size(_tensors(values), self.most_elements)
        call = self.limits.place(values)
        route = nearest(self.routes, call)
        if _mode == "fastest" and not self.seeds_torch:  # else a seed would give one mask here and another there
            if not is_as_wide(route, call):
                raise Outside(f"no workload has a dtype as wide as {call.dtype}")
            if not route.beats_torch:
                raise Outside("it was as fast or faster on the nearest workload")
        file = importlib.import_module(f"{self.module}.{route.module}")
        if route.config is None or route.dtype != call.dtype:
            return _Choice(route.version, file.solve, call.scalars)
        config = file.CONFIGS[route.config]
        return _Choice(f"{route.version} with {config}", functools.partial(file.solve, config=config), call.scalars)

    def _check_device(self, device: torch.device) -> None:
        if device.type != "cuda" or torch.version.hip:
            raise Outside(f"{device} is not an NVIDIA GPU")
        if torch.cuda.get_device_capability(device) != self.capability:
            raise Outside("the kernels were judged for sm_{}{}, and this GPU is another".format(*self.capability))

    def _changed(self, values: Sequence[Any]) -> list[torch.Tensor]:
        given = zip(self.limits.inputs, values, strict=True)
        return [value for rule, value in given if isinstance(rule, TensorRule) and rule.mutated]

    def _overlaps(self, values: Sequence[Any]) -> bool:
        changed = self._changed(values)
        return any(sum(_share_memory(tensor, other) for other in _tensors(values)) > 1 for tensor in changed)

    def _apply(self, function: Callable[..., Any], values: Sequence[Any]) -> Any:
        given = {rule.name: value for rule, value in zip(self.limits.inputs, values, strict=True)}
        named = {name: given.pop(name) for name in self.keywords}
        return function(*given.values(), **named)

    def _order_for(self, rank: int) -> list[int]:
        """torch.compile has to know a result's strides beforehand, whereas a kernel may return any."""
        rules = [rule for rule in self.limits.inputs if not isinstance(rule, ScalarRule) and len(rule.shape) == rank]
        return list((rules and rules[0].order) or range(rank))

    def _blank_like(self, tensor: torch.Tensor) -> torch.Tensor:
        order = self._order_for(tensor.ndim)
        return torch.empty_permuted(tensor.shape, order, dtype=tensor.dtype, device=tensor.device)

    def _as_promised(self, values: Sequence[Any], result: torch.Tensor) -> torch.Tensor:
        is_dense = not result.storage_offset() and result.permute(self._order_for(result.ndim)).is_contiguous()
        if is_dense and not any(_share_memory(result, tensor) for tensor in _tensors(values)):
            return result
        return self._blank_like(result).copy_(result)


def _needs_torch(values: Sequence[Any]) -> str | None:
    tensors = _tensors(values)
    if torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors):
        return "gradients are needed"
    if any(forward_ad.unpack_dual(tensor).tangent is not None for tensor in tensors):
        return "tangents are needed"
    if any(tensor.layout != torch.strided or tensor.is_nested for tensor in tensors):
        return "an input is sparse or nested"
    kind = tensors[0].device.type
    return "autocast is on" if torch.amp.is_autocast_available(kind) and torch.is_autocast_enabled(kind) else None


def _tensors(values: Sequence[Any]) -> list[torch.Tensor]:
    return [value for value in values if isinstance(value, torch.Tensor)]


def _traits(value: Any) -> Any:
    """All that a choice depends on."""
    if isinstance(value, torch.Tensor):
        return value.shape, value.stride(), value.dtype, value.device, value.data_ptr() % 16
    return tuple(value) if isinstance(value, list) else value


def _share_memory(one: torch.Tensor, other: torch.Tensor) -> bool:
    return bool(one.numel()) and one.untyped_storage().data_ptr() == other.untyped_storage().data_ptr()


def _map(result: Any, change: Callable[[torch.Tensor], torch.Tensor]) -> Any:
    return (
        tuple(map(change, result)) if isinstance(result, tuple | list) else None if result is None else change(result)
    )


@contextlib.contextmanager
def _keeping_generators() -> Iterator[None]:
    """So that the reference's seed does not become the caller's."""
    if torch.cuda.is_available():
        torch.cuda.init()  # until then it has no generators, and only notes a seed for later
    generators = [torch.default_generator, *torch.cuda.default_generators]
    generators += [torch.mps._get_default_mps_generator()] if torch.backends.mps.is_available() else []
    copies = [generator.clone_state() for generator in generators]
    try:
        yield
    finally:
        for generator, copy in zip(generators, copies, strict=True):
            with torch.utils._python_dispatch._disable_current_modes():  # the state is a real tensor, even when tracing
                generator.set_state(copy.get_state())
