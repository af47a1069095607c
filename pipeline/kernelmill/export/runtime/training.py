"""A kernel with a backward pass as two operators, which torch.compile calls and does not look into.

The forward one runs the kernel under autograd and puts its graph by, under a token that the compiled code saves. The
backward one takes that graph only if it is given the very tensors that the graph holds, since the compiler may reuse
the memory of any other. Otherwise, as after offloading or for a second backward pass, it runs the forward pass again.
"""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NoReturn
from weakref import WeakKeyDictionary

import torch

from kernelmill.export.runtime.arguments import parameters_of, save, saved, tensors_in

Tensors = list[torch.Tensor]

_KEYS = torch._C.DispatchKey
_AUTOGRAD = (_KEYS.AutogradFunctionality, _KEYS.AutogradOther, _KEYS.ADInplaceOrView)


@dataclass(frozen=True)
class _Graph:
    leaves: Tensors
    outputs: Tensors
    tensors: Tensors  # its inputs, and the results that were handed out


class Trained:
    """`run` calls the kernel, or torch, under autograd. `blank_like` gives a tensor with the strides promised."""

    def __init__(
        self,
        library: torch.library.Library,
        name: str,
        schema: str,
        run: Callable[..., Tensors],
        outline: Callable[..., Tensors],
        blank_like: Callable[[torch.Tensor], torch.Tensor],
    ) -> None:
        self._run, self._blank_like = run, blank_like
        self._graphs: WeakKeyDictionary[torch.UntypedStorage, _Graph] = WeakKeyDictionary()
        parameters = parameters_of(schema)
        forward, backward = f"_{name}__train", f"_{name}__train_backward"
        tags = [torch.Tag.cudagraph_unsafe]  # the graph holds memory that torch.compile does not know of
        library.define(f"{forward}(int[] _trained, {parameters}) -> Tensor[]", tags=tags)
        library.define(
            f"{backward}(Tensor[] _grads, Tensor[] _results, int[] _trained, {parameters}) -> Tensor[]", tags=tags
        )
        library.impl(forward, self._forward, "CompositeExplicitAutograd")
        library.impl(backward, self._backward, "CompositeExplicitAutograd")
        operators = getattr(torch.ops, library.ns)
        self._call, self._call_backward = getattr(operators, forward).default, getattr(operators, backward).default

        def blanks(trained: list[int], *values: Any) -> Tensors:
            return [*outline(*values), _token(values[trained[0]])]

        def blank_gradients(_grads: Tensors, _results: Tensors, trained: list[int], *values: Any) -> Tensors:
            return [blank_like(values[at]) for at in trained]

        torch.library.register_fake(self._call, blanks, lib=library)
        torch.library.register_fake(self._call_backward, blank_gradients, lib=library)
        torch.library.register_autograd(self._call, self._differentiate, setup_context=_save, lib=library)
        torch.library.register_autograd(self._call_backward, refuse_second_derivative, lib=library)

    def __call__(self, values: Sequence[Any]) -> Tensors:
        trained = [at for at, value in enumerate(values) if isinstance(value, torch.Tensor) and value.requires_grad]
        return list(self._call(trained, *values))[:-1]

    def _forward(self, trained: list[int], *values: Any) -> Tensors:
        graph, token = self._graph_of(trained, values), _token(values[trained[0]])
        self._graphs[token.untyped_storage()] = graph
        return [*(output.data for output in graph.outputs), token]

    def _backward(self, grads: Tensors, results: Tensors, trained: list[int], *values: Any) -> Tensors:
        graph, given = self._graphs.pop(results[-1].untyped_storage(), None), tensors_in([*values, *results[:-1]])
        if not graph or list(map(_place, graph.tensors)) != list(map(_place, given)):
            graph = self._graph_of(trained, values)
        pairs = [(output, grad) for output, grad in zip(graph.outputs, grads, strict=True) if output.requires_grad]
        outputs, upstream = zip(*pairs, strict=True)
        with _under_autograd():
            found = torch.autograd.grad(outputs, graph.leaves, upstream, materialize_grads=True)
        taken = {tensor.untyped_storage().data_ptr() for tensor in (*grads, *given)}
        return [self._as_promised(grad.detach(), taken) for grad in found]

    def _graph_of(self, trained: list[int], values: Sequence[Any]) -> _Graph:
        # The caller's hooks, such as those of a checkpoint, have already seen what the compiled code saves.
        with _under_autograd(), torch.autograd.graph.saved_tensors_hooks(torch.Tensor.detach, lambda kept: kept):
            own = [value.data if isinstance(value, torch.Tensor) else value for value in values]
            leaves = [own[at].requires_grad_() for at in trained]
            outputs = self._run(*own)
        return _Graph(leaves, outputs, tensors_in([*own, *outputs]))

    def _as_promised(self, grad: torch.Tensor, taken: set[int]) -> torch.Tensor:
        """An operator's results may share no memory, with each other or with its arguments."""
        blank = self._blank_like(grad.to("meta"))
        if grad.untyped_storage().data_ptr() in taken or grad.storage_offset() or grad.stride() != blank.stride():
            grad = self._blank_like(grad).copy_(grad)
        taken.add(grad.untyped_storage().data_ptr())
        return grad

    def _differentiate(self, context: Any, grads: Tensors) -> tuple[torch.Tensor | None, ...]:
        values, results = saved(context)
        found = dict(
            zip(context.trained, self._call_backward(grads[:-1], results, context.trained, *values), strict=True)
        )
        return None, *(found.get(at) for at in range(len(values)))


def refuse_second_derivative(*_: Any) -> NoReturn:
    raise NotImplementedError('an exported kernel has no second derivative: call use("torch") to have one')


def guard_backward(results: Tensors) -> None:
    for node in {result.grad_fn for result in results if result.grad_fn}:
        node.register_prehook(_refuse_transforms)


def _refuse_transforms(upstream: Sequence[torch.Tensor | None]) -> None:
    """Autograd would take what a backward kernel returns for a constant, and a second derivative would be wrong."""
    if torch.is_grad_enabled():
        refuse_second_derivative()
    if any(each is not None and not torch._C._has_storage(each) for each in upstream):
        raise NotImplementedError('an exported kernel takes no batch of gradients: call use("torch") first')


@contextlib.contextmanager
def _under_autograd() -> Iterator[None]:
    """An operator's body runs below it."""
    with contextlib.ExitStack() as stack:
        for key in _AUTOGRAD:
            stack.enter_context(torch._C._SetExcludeDispatchKeyGuard(key, False))
        stack.enter_context(torch.enable_grad())
        yield


def _save(ctx: Any, inputs: Sequence[Any], output: Tensors) -> None:
    ctx.trained, *values = inputs
    save(ctx, values, output)


def _token(like: torch.Tensor) -> torch.Tensor:
    return like.new_empty(1, dtype=torch.uint8)


def _place(tensor: torch.Tensor) -> Any:
    return tensor.data_ptr(), tensor.shape, tensor.stride(), tensor.dtype
