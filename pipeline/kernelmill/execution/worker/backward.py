"""Makes one call of a forward pass and its backward pass, for a kernel and for the reference alike.

Such a call has more arguments than the op, under names that no input can have. It returns the op's outputs, followed by
the gradients. Each repro script gets a copy of this module.
"""

import contextlib
import traceback
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any

import torch
from torch.autograd.function import BackwardCFunction
from torch.utils.checkpoint import checkpoint

from kernelmill.errors import KernelFault
from kernelmill.execution.devices.storage import any_set, differences

RECIPE = "backward pass"  # `trained` names inputs, `used` numbers the outputs of the loss, and `scenario` is a case's
UPSTREAM = "upstream gradient"
OTHER = "other "  # before an input's name: its value in a second forward call

Arguments = Mapping[str, Any]
Aside = Callable[[], AbstractContextManager[Any]]


def upstream_name(number: int) -> str:
    return f"{UPSTREAM} {number + 1}" if number else UPSTREAM


def forward_only(given: Arguments) -> dict[str, Any]:
    return {name: value for name, value in given.items() if " " not in name}


def listed(result: Any) -> list[Any]:
    return list(result) if isinstance(result, tuple | list) else [] if result is None else [result]


def taken_apart(given: Arguments, result: Sequence[Any]) -> tuple[Any, Any, dict[str, torch.Tensor]]:
    """A call's output, its upstream gradient in the same form, and the gradients by input."""
    trained, used = given[RECIPE]["trained"], given[RECIPE]["used"]
    outputs, gradients = tuple(result[: -len(trained)]), dict(zip(trained, result[-len(trained) :], strict=True))
    upstream = tuple(given[upstream_name(used.index(at))] if at in used else None for at in range(len(outputs)))
    return (outputs, upstream, gradients) if outputs[1:] else (outputs[0], upstream[0], gradients)


def is_custom(node: Any) -> bool:
    """Whether a node of autograd's graph runs the user's code."""
    return isinstance(node, BackwardCFunction) or "CppNode" in node.name()


class _Writable(torch.autograd.Function):
    """The same memory, but no leaf, which autograd would not let an op change."""

    @staticmethod
    def forward(ctx: Any, leaf: torch.Tensor) -> torch.Tensor:
        return leaf.detach()

    @staticmethod
    def backward(ctx: Any, *grads: torch.Tensor) -> torch.Tensor:
        return grads[0]


@dataclass(frozen=True)
class _Graph:
    leaves: list[torch.Tensor]
    outputs: list[Any]


@dataclass(frozen=True)
class Caller:
    """With `aside`, which keeps the caller's own work from being taken for the kernel's, outputs are watched."""

    function: Callable[..., Any]
    keywords: Collection[str] = ()
    mutated: Collection[str] = ()
    aside: Aside | None = None

    def __call__(self, given: Arguments) -> Any:
        if RECIPE not in given:
            return self._apply(given)
        recipe, scenario = given[RECIPE], given[RECIPE]["scenario"]
        others = {name.removeprefix(OTHER): value for name, value in given.items() if name.startswith(OTHER)}
        with torch.enable_grad(), torch.autograd.set_multithreading_enabled(False):
            graph = self.forward(forward_only(given), recipe["trained"], scenario)
            with self._aside():
                held = [each.detach().clone() for each in graph.outputs if self.aside and torch.is_tensor(each)]
                upstream = _upstream_of(graph, given)
                unlike = {at: each * -2 for at, each in upstream.items()} if scenario == "twice" else {}
            if scenario == "twice":
                self._backward(graph, unlike, retain_graph=True)
            second = self.forward(others, recipe["trained"]) if others else None
            if second and scenario != "interleaved":
                self._backward_from_ones(second, upstream)
            gradients = self._backward(graph, upstream, reentrant=scenario == "reentrant")
            if second and scenario == "interleaved":
                self._backward_from_ones(second, upstream)
        with self._aside():
            outputs = [each.detach() for each in graph.outputs if held and torch.is_tensor(each)]
            if any_set(differences(held, outputs))[0]:
                raise KernelFault("changes-output")
        return *graph.outputs, *gradients

    def forward(self, inputs: Arguments, trained: Sequence[str], scenario: str = "plain") -> _Graph:
        leaves = {name: inputs[name].detach().requires_grad_() for name in trained}

        def run(*tensors: torch.Tensor) -> Any:
            own = {n: _Writable.apply(t) if n in self.mutated else t for n, t in zip(leaves, tensors, strict=True)}
            given = {**inputs, **own}
            before = {name: given[name].grad_fn for name in self.mutated if self.aside and given[name] is not None}
            result = self._apply(given)
            with self._aside():
                for name in (name for name, node in before.items() if given[name].grad_fn is node):
                    if any(_stands_for(each, given[name]) for each in listed(result)):
                        raise KernelFault("not-marked-dirty", input=name)
            return result

        if scenario in ("checkpoint", "reentrant"):
            result = checkpoint(run, *leaves.values(), use_reentrant=scenario == "reentrant")
        else:
            result = run(*leaves.values())
        return _Graph(list(leaves.values()), listed(result))

    def has_backward(self, given: Arguments) -> bool:
        """False if it has none at all. One that fails has one."""
        try:
            with torch.enable_grad(), torch.autograd.set_multithreading_enabled(False):
                graph = self.forward(forward_only(given), given[RECIPE]["trained"])
                if not _reaches_custom_node(graph):
                    return False
                self._backward(graph, _upstream_of(graph, given))
        except Exception as error:
            frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
            is_stub = isinstance(error, NotImplementedError) and frames[-1].f_code.co_name == "backward"
            if is_stub or "no autograd formula" in str(error):
                return False
            return any(str(frame.f_globals.get("__name__")).startswith("torch.autograd") for frame in frames)
        return True

    def _apply(self, inputs: Arguments) -> Any:
        named = {name: value for name, value in inputs.items() if name in self.keywords}
        return self.function(*(value for name, value in inputs.items() if name not in named), **named)

    def _backward(
        self, graph: _Graph, upstream: Mapping[int, torch.Tensor], *, reentrant: bool = False, **options: bool
    ) -> list[torch.Tensor]:
        """A gradient of None is given as zeros."""
        if not (used := [at for at in upstream if graph.outputs[at].requires_grad]):
            raise KernelFault("detached")
        outputs, given = [graph.outputs[at] for at in used], [upstream[at] for at in used]
        found: Sequence[torch.Tensor | None]
        if reentrant:
            torch.autograd.backward(outputs, given)
            found = [leaf.grad for leaf in graph.leaves]
        else:
            found = torch.autograd.grad(outputs, graph.leaves, given, allow_unused=True, **options)
        with self._aside():
            pairs = zip(graph.leaves, found, strict=True)
            return [torch.zeros_like(leaf) if grad is None else grad.to_dense() for leaf, grad in pairs]

    def _backward_from_ones(self, graph: _Graph, used: Collection[int]) -> None:
        with self._aside():
            ones = {at: torch.ones_like(graph.outputs[at]) for at in used}
        self._backward(graph, ones)

    def _aside(self) -> AbstractContextManager[Any]:
        return self.aside() if self.aside else contextlib.nullcontext()


def _stands_for(output: Any, changed: torch.Tensor) -> bool:
    """Whether it is a new node of the graph in that input's memory."""
    is_new = torch.is_tensor(output) and output.grad_fn is not None and output is not changed
    return is_new and bool(output.numel()) and output.data_ptr() == changed.data_ptr()


def _upstream_of(graph: _Graph, given: Arguments) -> dict[int, torch.Tensor]:
    """By output. A call that is only compiled is given none, and gets blanks."""
    tensors = {at: each for at, each in enumerate(graph.outputs) if torch.is_tensor(each)}
    if (used := given[RECIPE]["used"]) is None:
        return {at: torch.empty_like(each) for at, each in tensors.items()}
    upstream = {at: given[upstream_name(number)] for number, at in enumerate(used)}
    for at, gradient in upstream.items():
        if at not in tensors or tensors[at].shape != gradient.shape:
            got = f"a shape of {list(tensors[at].shape)}" if at in tensors else f"no tensor as output {at + 1}"
            raise KernelFault("wrong-shape", got=got, expected=f"a shape of {list(gradient.shape)}")
    return upstream


def _reaches_custom_node(graph: _Graph) -> bool:
    """A launcher that writes into `x.clone()` gives a graph too, but the kernel is not in it."""
    waiting, seen = [each.grad_fn for each in graph.outputs if torch.is_tensor(each)], set()
    while waiting:
        if (node := waiting.pop()) is not None and node not in seen:
            if is_custom(node) and getattr(node, "_forward_cls", None) is not _Writable:
                return True
            seen.add(node)
            waiting += [earlier for earlier, _ in node.next_functions]
    return False
