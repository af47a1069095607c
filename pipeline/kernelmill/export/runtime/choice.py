"""Chooses what serves a call: a version with its config, or torch."""

import contextlib
import functools
import importlib
import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal, get_args

import torch
from torch.utils._pytree import tree_leaves

from kernelmill.export.runtime.arguments import tensors_in
from kernelmill.export.runtime.limits import Call, IndexRange, Interval, Limits, Outside, check_size
from kernelmill.export.runtime.overlap import may_overlap
from kernelmill.export.runtime.regions import Regions
from kernelmill.export.runtime.routes import Route, nearest
from kernelmill.export.runtime.streams import in_turn, is_capturing, obstacle

Mode = Literal["fastest", "kernels", "torch"]

_NO_WINNER = "the op had no winner when it was last exported"
_MOST_REMEMBERED = 4096
_mode: Mode = "fastest"
on_new_mode: list[Callable[[], None]] = []


def use(mode: Mode) -> None:
    """For the whole process. With "kernels", speed, size and device are ignored, and a call outside the spec raises."""
    global _mode
    if mode not in get_args(Mode):
        raise ValueError(f"{mode!r} is not one of {', '.join(get_args(Mode))}")
    _mode = mode
    if mode == "kernels" and os.environ.get("TRITON_INTERPRET") == "1" and not torch.cuda.is_available():
        from kernelmill.export.runtime.on_cpu import prepare_interpreter

        prepare_interpreter()
    for forget in on_new_mode:
        forget()


def demands_kernels() -> bool:
    return _mode == "kernels"


@dataclass(frozen=True)
class Choice:
    words: str
    kernel: Callable[..., Any] | None = None  # None: torch
    scalars: dict[str, Any] | None = None
    index_ranges: Sequence[IndexRange] = ()
    keeps_scratch: bool = False


@dataclass
class Chooser:
    """Its fields are those of its `Operator`."""

    module: str
    limits: Limits
    routes: Sequence[Route]
    training_routes: Sequence[Route]
    regions: Mapping[tuple[bool, bool], Regions]
    capability: tuple[int, int]
    most_elements: int
    seeds_torch: bool
    needs_torchs_numbers: bool

    def __post_init__(self) -> None:
        self._choices: dict[Any, Choice] = {}
        on_new_mode.append(self._choices.clear)
        self._floats, self._unrelated_floats = self.limits.floats(), self.limits.unrelated_floats()

    def choose(self, values: Sequence[Any], training: bool = False, in_graph: bool | None = None) -> Choice:
        """In a CUDA graph the host's time does not count. By default that is whether one is being captured."""
        in_graph = is_capturing(tensors_in(values)[0].device) if in_graph is None else in_graph
        traits = list(map(_traits, values))
        for at, allowed in self._unrelated_floats.items():
            traits[at] = Interval if values[at] in allowed else values[at]
        key = (training, in_graph, *traits)
        if not (choice := self._choices.get(key)):
            if len(self._choices) >= _MOST_REMEMBERED:
                self._choices.clear()
            try:
                choice = self._decide(values, training, in_graph)
            except Outside as why:
                choice = Choice(f"torch: {why}")
            if choice.kernel or not choice.keeps_scratch:
                self._choices[key] = choice
        if choice.keeps_scratch and (hindrance := obstacle(tensors_in(values)[0].device)):
            return Choice(f"torch: {hindrance}", keeps_scratch=True)
        return Choice("torch: an input that it changes overlaps another") if self.overlaps(values) else choice

    def may_run_kernel(self, values: Sequence[Any], training: bool) -> bool:
        """While compiling. If it is already known that the call goes to torch, the compiler should see its steps."""
        try:
            if _mode == "fastest":
                self._check_device(tensors_in(values)[0].device)
            numbers = tree_leaves(
                [(value.shape, value.stride()) if torch.is_tensor(value) else value for value in values]
            )
            if not any(isinstance(number, torch.SymInt | torch.SymFloat) for number in numbers):
                self._route(values, training, in_graph=False)
        except Outside:
            return _mode == "kernels"  # which then raises
        return _mode != "torch"

    def allow_torch(self, words: str) -> None:
        if _mode == "kernels" and self.routes:
            why = words.removeprefix("torch: ")
            raise ValueError(f"{self.module.rpartition('.')[2]} has no kernel for this call: {why}")

    def overlaps(self, values: Sequence[Any]) -> bool:
        changed = self.limits.changed(values)
        return any(sum(may_overlap(tensor, other) for other in tensors_in(values)) > 1 for tensor in changed)

    def _route(self, values: Sequence[Any], training: bool, in_graph: bool) -> tuple[Route, Call]:
        """Raises Outside."""
        routes = self.training_routes if training else self.routes
        if not self.routes:
            raise Outside(_NO_WINNER)
        if _mode == "torch":
            raise Outside('use("torch") was called')
        if _mode == "fastest":
            if self.needs_torchs_numbers:
                raise Outside("it is random, and only torch's draws can be repeated with gradients")
            self._check_device(tensors_in(values)[0].device)
            check_size(tensors_in(values), self.most_elements)
        call = self.limits.place(values)
        if _mode == "kernels" or self.seeds_torch:  # else a seed would give one mask here and another there
            return nearest(routes, call), call
        if not (regions := self.regions.get((training, in_graph))):
            raise Outside('it was exported without a GPU, so no kernel has been timed; use("kernels") runs them anyway')
        if isinstance(found := regions.route_for(self.limits.features(call, values)), str):
            raise Outside(found)
        return routes[found], call

    def _decide(self, values: Sequence[Any], training: bool, in_graph: bool) -> Choice:
        route, call = self._route(values, training, in_graph)
        if route.keeps_scratch and obstacle(tensors_in(values)[0].device):  # a capture would record the import's work
            return Choice("", keeps_scratch=True)
        with in_turn(tensors_in(values)[0].device) if route.keeps_scratch else contextlib.nullcontext():
            file = importlib.import_module(f"{self.module}.{route.module}")  # which may make the buffers
        words, kernel = route.version, file.solve
        if route.config is not None and route.dtype == call.dtype:
            config = file.CONFIGS[route.config]
            words, kernel = f"{words} with {config}", functools.partial(kernel, config=config)
        floats = [self.limits.inputs[at].name for at in self._floats]  # one choice serves all their values
        scalars = {name: value for name, value in call.scalars.items() if name not in floats}
        return Choice(words, kernel, scalars, self.limits.index_ranges(call), route.keeps_scratch)

    def _check_device(self, device: torch.device) -> None:
        if device.type != "cuda" or torch.version.hip:
            raise Outside(f"{device} is not an NVIDIA GPU")
        if torch.cuda.get_device_capability(device) != self.capability:
            raise Outside("the kernels were judged for sm_{}{}, and this GPU is another".format(*self.capability))


def _traits(value: Any) -> Any:
    """All that a choice depends on."""
    if isinstance(value, torch.Tensor):
        return value.shape, value.stride(), value.dtype, value.device, value.data_ptr() % 16
    return tuple(value) if isinstance(value, list) else value
