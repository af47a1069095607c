"""Repeats the recordings of a forward and a backward pass, as one node of autograd's graph.

The forward pass is recorded under autograd. That leaves a graph which holds no tensor, only the number of each one that
was saved. Given a later call's saved tensors and upstream gradients, the graph runs the version's own backward pass, so
that can be recorded in turn, once for each layout of those tensors.
"""

import threading
from collections.abc import Callable, Sequence
from typing import Any

import torch

from kernelmill.export.runtime.arguments import listed, tensors_in
from kernelmill.export.runtime.guards import are_plain, guard, same_alignment
from kernelmill.export.runtime.recording import Recording, record
from kernelmill.export.runtime.replay import Replay
from kernelmill.export.runtime.source import MISS, Source
from kernelmill.export.runtime.training import refuse_second_derivative

_MOST_LAYOUTS = 8
_MOST_BYTES = 2**28  # of an input. Beyond that the GPU's time hides the host's, and a trial would need much memory

Gradients = tuple[torch.Tensor | None, ...]


def write_passes(source: Source, launcher: Callable[..., Any], values: Sequence[Any], *, is_judged: bool) -> bool:
    """False, with nothing written, if either pass cannot be repeated."""
    if any(tensor.nbytes > _MOST_BYTES for tensor in tensors_in(values)):
        return False
    graph, forward, device = _Graph(launcher, values), Source(len(values)), tensors_in(values)[0].device
    recording = record(graph.forward, values)
    if not recording or recording.keeps_tensors or not _has_repeatable_backward(graph, recording, device):
        return False
    if not Replay(recording, device, is_watched=is_judged).write(forward):
        return False
    if any(step.grid for step in recording.steps):  # on a GPU, its nodes run on the stream that they were made on
        stream = torch._C._cuda_getCurrentRawStream
        source.require(f"{source.name(stream)}({device.index}) == {stream(device.index)}")
    passes = _Passes(forward.function(), graph, device, is_judged=is_judged)
    apply = super(torch.autograd.Function, _Node).apply  # without the Python code for torch.func, which guards rule out
    source.lines.append(f"return {source.name(apply)}({source.name(passes)}, {', '.join(source.arguments)})")
    return True


def _has_repeatable_backward(graph: "_Graph", forward: Recording, device: torch.device) -> bool:
    """All calls will share the graph, so a backward pass must not leave anything in its `ctx` for the next."""
    saved, result = forward.result
    views: Sequence[Any] = (*saved, *listed(result))
    blanks = [torch.empty_strided(view.shape, view.strides, dtype=view.dtype, device=device) for view in views]
    return record(graph.backward, blanks) is not None


class _Node(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, passes: "_Passes", *values: Any) -> Any:
        saved, result = passes.forward(*values)  # as the version saves them, since a checkpoint compares two runs
        ctx.passes = passes
        ctx.save_for_backward(*saved)
        ctx.set_materialize_grads(False)
        if passes.constants:
            ctx.mark_non_differentiable(*(listed(result)[at] for at in passes.constants))
        return result

    @staticmethod
    def backward(ctx: Any, *upstream: torch.Tensor | None) -> Any:
        if torch.is_grad_enabled():
            refuse_second_derivative()
        given = (*ctx.saved_tensors, *upstream)
        for run in ctx.passes.backwards:
            if (gradients := run(*given)) is not MISS:
                return None, *gradients
        return None, *ctx.passes.learn(given)


class _Passes:
    def __init__(self, forward: Callable[..., Any], graph: "_Graph", device: torch.device, *, is_judged: bool) -> None:
        self.forward, self.constants = forward, graph.constants
        self.backwards: tuple[Callable[..., Any], ...] = ()
        self._graph, self._device, self._is_judged = graph, device, is_judged

    def learn(self, given: Sequence[torch.Tensor | None]) -> Any:
        """Serves a backward pass that none of `backwards` was made for."""
        if not are_plain(given, allows_modes=self._is_judged):
            return self._graph.backward(*given)
        source = Source(len(given))
        for name, tensor in zip(source.arguments, given, strict=True):
            is_aligned = "" if tensor is None else f" and {same_alignment(name, tensor)}"
            source.require(f"{source.name(guard(tensor))}({name}){is_aligned}")
        recording = record(self._graph.backward, given)
        if not (recording and Replay(recording, self._device, is_watched=self._is_judged).write(source)):
            source.call(self._graph.backward)
        self.backwards = (run := source.function(), *self.backwards)[:_MOST_LAYOUTS]
        return run(*given)


class _Graph:
    """The nodes of a launcher, from a `_Start` that collects their gradients to an `_End` that feeds them."""

    def __init__(self, launcher: Callable[..., Any], values: Sequence[Any]) -> None:
        self._launcher, self._count = launcher, len(values)
        self._trained = [at for at, value in enumerate(values) if torch.is_tensor(value) and value.requires_grad]
        self._leaf = tensors_in(values)[0].new_empty(0, dtype=torch.float32).requires_grad_()
        self._call = threading.local()  # the tensors of the backward pass that is running

    def forward(self, *values: Any) -> tuple[tuple[torch.Tensor, ...], Any]:
        """What it saves, and its result."""
        saved, given, call = list[torch.Tensor](), list(values), self._call

        def number(tensor: torch.Tensor) -> int:
            saved.append(tensor)
            return len(saved) - 1

        with torch.enable_grad(), torch.autograd.graph.saved_tensors_hooks(number, lambda at: call.saved[at]):
            starts = _Start.apply(call, self._leaf, *(values[at] for at in self._trained))
            for at, start in zip(self._trained, starts, strict=True):
                given[at] = start
            result = self._launcher(*given)
            self._end = _End.apply(call, self._leaf, *listed(result))
        self.constants = [at for at, each in enumerate(listed(result)) if not each.requires_grad]
        self._saves, kept = len(saved), tuple(saved)
        saved.clear()  # the graph holds on to `number`
        return kept, result

    def backward(self, *given: torch.Tensor | None) -> Gradients:
        """Takes the saved tensors, and then the upstream gradients."""
        call = self._call
        call.saved, call.upstream, call.found = given[: self._saves], given[self._saves :], [None] * len(self._trained)
        try:
            with torch.autograd.set_multithreading_enabled(False):
                # torch.autograd.grad would turn off the function mode by which a recording hides addresses.
                torch.autograd.graph._engine_run_backward(
                    (self._end,), (self._leaf,), True, False, (self._leaf,), True, accumulate_grad=False
                )
            return tuple(map(dict(zip(self._trained, call.found, strict=True)).get, range(self._count)))
        finally:
            vars(call).clear()


class _Start(torch.autograd.Function):
    """Makes inputs that need gradients and are no leaves, since the graph would hold a leaf's memory."""

    @staticmethod
    def forward(ctx: Any, call: Any, _leaf: torch.Tensor, *inputs: torch.Tensor) -> Any:
        ctx.call = call
        ctx.set_materialize_grads(False)
        return tuple(each.detach() for each in inputs)

    @staticmethod
    def backward(ctx: Any, *gradients: torch.Tensor | None) -> Gradients:
        ctx.call.found = gradients
        return (None,) * (2 + len(gradients))


class _End(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, call: Any, leaf: torch.Tensor, *_results: torch.Tensor) -> torch.Tensor:
        ctx.call = call
        return leaf.detach()

    @staticmethod
    def backward(ctx: Any, *_: torch.Tensor) -> Gradients:
        return None, None, *ctx.call.upstream
