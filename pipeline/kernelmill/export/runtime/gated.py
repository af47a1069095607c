"""A gated MLP, `down(activation(gate(x)) * up(x))`, whose activation and product are one op.

If an op also makes the two projections, that serves the calls for which it has a kernel.
"""

import math
import operator
import types
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import fx, nn

from kernelmill.export.runtime.autocast import autocast_dtype
from kernelmill.export.runtime.choice import on_new_mode
from kernelmill.export.runtime.guards import are_modes_harmless
from kernelmill.export.runtime.leaves import Ops
from kernelmill.export.runtime.limits import TensorRule
from kernelmill.export.runtime.probe import Probe, Settings, agree, agree_at_edges, normal, rows, still_hold
from kernelmill.export.runtime.swap import Forward, Swap, has_plain_strides, is_unobserved, name_of, own_class
from kernelmill.export.runtime.tracing import Unlike

_NODES = 7  # the input, four calls, the product and the output
_FEWEST_ROWS = 256  # with fewer, the weights are nearly all of the traffic
_MOST_SIGNATURES = 4096

_has_kernel: dict[Any, bool] = {}
on_new_mode.append(_has_kernel.clear)


@dataclass(frozen=True)
class WithProjections:
    """An op of the input and the weights of `gate` and `up`."""

    op: str
    function: Callable[..., Any]
    explain: Callable[..., str]

    def has_kernel(self, *given: torch.Tensor) -> bool:
        """Remembered, since asking takes longer than a small call."""
        modes = self.op, torch.is_grad_enabled(), autocast_dtype(device := given[0].device), device
        if (key := (modes, *((each.shape, each.dtype, each.requires_grad) for each in given))) not in _has_kernel:
            if len(_has_kernel) >= _MOST_SIGNATURES:
                _has_kernel.clear()
            _has_kernel[key] = not self.explain(*given).startswith("torch")
        return _has_kernel[key]


def fusable(x: Any, gate: nn.Module, up: nn.Module) -> tuple[torch.Tensor, ...]:
    """The input and both weights; nothing if the projections have to be called, or the rows are few."""
    if torch.compiler.is_compiling() or type(x) is not torch.Tensor or math.prod(x.shape[:-1]) < _FEWEST_ROWS:
        return ()
    for each in gate, up:
        is_plain = type(each) is nn.Linear and each.bias is None and type(each.weight) is nn.Parameter
        if not (is_plain and is_unobserved(each)):
            return ()
    return x, gate.weight, up.weight  # type: ignore[return-value]


def _is_linear_torchs() -> bool:
    """Whether no patch or function mode could change what an nn.Linear computes."""
    forward = nn.Linear.forward
    return (
        type(forward) is types.FunctionType
        and forward.__globals__ is vars(nn.modules.linear)
        and "__call__" not in vars(nn.Linear)
        and nn.functional.linear is torch._C._nn.linear
        and are_modes_harmless()
    )


@dataclass(frozen=True)
class Gated(Swap):
    function: Callable[..., Any]
    projections: tuple[str, ...]  # gate, up and down
    tail: str | None  # a child that takes the result, such as a dropout
    settings: Settings
    activation: tuple[str, type[nn.Module], Settings, str] | None  # if it is a child: with the name of its forward
    activate: tuple[Callable[..., Any], tuple[tuple[str, Any], ...]] | None  # if it is a function: with its keywords
    whole: WithProjections | None

    def forward_for(self, original: Forward) -> Forward:
        function, (gate, up, down), settings = self.function, self.projections, self.settings
        activation, activate, whole, tail = self.activation, self.activate, self.whole, self.tail
        proven = activation[1].forward if activation and name_of(activation[1].forward) == activation[3] else None

        def may_skip(child: nn.Module) -> bool:
            assert activation
            is_same = type(child) is activation[1] and activation[1].forward is proven
            return is_same and is_unobserved(child) and still_hold(activation[2], child)

        def product(self: nn.Module, x: torch.Tensor) -> Any:
            given = fusable(x, getattr(self, gate), getattr(self, up)) if whole else ()
            if whole and given and _is_linear_torchs() and whole.has_kernel(*given):
                return whole.function(*given)
            gates, ups = getattr(self, gate)(x), getattr(self, up)(x)
            if gates.dtype == ups.dtype and gates.shape == ups.shape and has_plain_strides(gates):
                return function(gates, ups)
            if activation:
                return getattr(self, activation[0])(gates) * ups
            assert activate
            return activate[0](gates, **dict(activate[1])) * ups

        def forward(self: nn.Module, *args: Any, **kwargs: Any) -> Any:
            if len(args) != 1 or kwargs or not (isinstance(args[0], torch.Tensor) and still_hold(settings, self)):
                return original(self, *args, **kwargs)
            if activation and not may_skip(getattr(self, activation[0])):
                return original(self, *args)
            result = getattr(self, down)(product(self, args[0]))
            return getattr(self, tail)(result) if tail else result

        return forward


def recognise_gated(module: nn.Module, ops: Ops) -> Gated:
    """Raises Unlike."""
    if len(module._modules) not in (3, 4, 5) or module._parameters:
        raise Unlike
    try:
        probe = Probe(module)
    except Unlike:  # most modules of so few children are no MLP, so the reason would mislead
        raise Unlike from None
    x, *_, output = nodes = list(probe.graph.nodes)
    tail = output.args[0] if len(nodes) > _NODES else None
    product = _operand(down := _operand(tail, "call_module") if tail else output.args[0], "call_module")
    if len(nodes) != _NODES + bool(tail) or product.target not in (operator.mul, torch.mul):
        raise Unlike
    up, activated = sorted(product.args, key=lambda node: getattr(node, "args", None) != (x,))
    gate = _operand(activated, "call_module", "call_function")
    if any(_operand(node, "call_module") is not x for node in (gate, up)):
        raise Unlike
    child = module._modules[activated.target] if activated.op == "call_module" else None
    if child is not None and child._modules:
        raise Unlike
    inner = Probe(child) if child else None

    def written_out(gate: torch.Tensor, up: torch.Tensor) -> Any:
        return (inner(gate) if inner else activated.target(gate, **activated.kwargs)) * up

    def projected(x: torch.Tensor, gate: torch.Tensor, up: torch.Tensor) -> Any:
        return written_out(x @ gate.T, x @ up.T)

    if not (name := _op_for(written_out, ops, [values := rows(2, 24), normal(*values.shape)])):
        raise Unlike
    if not agree_at_edges(written_out, ops[name].by_torch, lambda x: [x, normal(*x.shape)], (inner or probe).numbers()):
        raise Unlike
    kind = own_class(child) if child else nn.Module
    larger = _op_for(projected, ops, [values, normal(16, 24), normal(16, 24)])
    return Gated(
        name,
        ops[name].function,
        projections=(gate.target, up.target, down.target),
        tail=tail.target if tail else None,
        settings=probe.settings,
        activation=(activated.target, kind, inner.settings, name_of(kind.forward)) if inner else None,
        activate=None if child else (activated.target, tuple(activated.kwargs.items())),
        whole=WithProjections(larger, ops[larger].function, ops[larger].explain) if larger else None,
    )


def _op_for(function: Callable[..., Any], ops: Ops, inputs: Sequence[torch.Tensor]) -> str | None:
    for name, op in ops.items():
        takes_them = [isinstance(rule, TensorRule) and not rule.mutated for rule in op.limits.inputs]
        if takes_them == [True] * len(inputs) and agree(function, op.by_torch, inputs):
            return name
    return None


def _operand(node: Any, *kinds: str) -> Any:
    """The only one of such a call."""
    if not (isinstance(node, fx.Node) and node.op in kinds and len(node.args) == 1 == len(node.all_input_nodes)):
        raise Unlike
    if node.op == "call_module" and node.kwargs:
        raise Unlike
    return node.args[0]
