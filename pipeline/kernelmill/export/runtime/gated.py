"""A gated MLP, `down(activation(gate(x)) * up(x))`, whose activation and product are one op."""

import operator
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import fx, nn

from kernelmill.export.runtime.leaves import Ops
from kernelmill.export.runtime.limits import TensorRule
from kernelmill.export.runtime.probe import Probe, Settings, Unlike, agree, normal, rows, still_hold
from kernelmill.export.runtime.swap import Forward, Swap, has_plain_strides, is_unobserved, own_class

_NODES = 7  # the input, four calls, the product and the output


@dataclass(frozen=True)
class Gated(Swap):
    """The projections are still called, so their hooks and wrappers work."""

    function: Callable[..., Any]
    projections: tuple[str, ...]  # gate, up and down
    settings: Settings
    activation: tuple[str, type, Settings] | None  # if it is a child
    activate: tuple[Callable[..., Any], tuple[tuple[str, Any], ...]] | None  # if it is a function: with its keywords

    def forward_for(self, original: Forward) -> Forward:
        function, (gate, up, down), settings = self.function, self.projections, self.settings
        activation, activate = self.activation, self.activate

        def may_skip(child: nn.Module) -> bool:
            assert activation
            return type(child) is activation[1] and is_unobserved(child) and still_hold(activation[2], child)

        def forward(self: nn.Module, *args: Any, **kwargs: Any) -> Any:
            if len(args) != 1 or kwargs or not still_hold(settings, self):
                return original(self, *args, **kwargs)
            if activation and not may_skip(getattr(self, activation[0])):
                return original(self, *args)
            gates, ups = getattr(self, gate)(*args), getattr(self, up)(*args)
            if gates.dtype == ups.dtype and gates.shape == ups.shape and has_plain_strides(gates):
                return getattr(self, down)(function(gates, ups))
            if activation:
                return getattr(self, down)(getattr(self, activation[0])(gates) * ups)
            assert activate
            return getattr(self, down)(activate[0](gates, **dict(activate[1])) * ups)

        return forward


def recognise_gated(module: nn.Module, ops: Ops) -> Gated:
    """Raises Unlike."""
    if len(module._modules) not in (3, 4) or module._parameters:
        raise Unlike
    try:
        probe = Probe(module)
    except Unlike:  # most modules of three or four children are no MLP, so the reason would mislead
        raise Unlike from None
    x, *_, output = nodes = list(probe.graph.nodes)
    product = _operand(down := output.args[0], "call_module")
    if len(nodes) != _NODES or product.target not in (operator.mul, torch.mul):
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

    for name, op in ops.items():
        rules = op.limits.inputs
        is_pair = len(rules) == 2 and all(isinstance(rule, TensorRule) and not rule.mutated for rule in rules)
        if is_pair and agree(written_out, op.by_torch, [values := rows(2, 24), normal(*values.shape)]):
            activation = (activated.target, own_class(child), inner.settings) if child and inner else None
            activate = None if child else (activated.target, tuple(activated.kwargs.items()))
            return Gated(name, op.function, (gate.target, up.target, down.target), probe.settings, activation, activate)
    raise Unlike


def _operand(node: Any, *kinds: str) -> Any:
    """The only one of such a call."""
    if not (isinstance(node, fx.Node) and node.op in kinds and len(node.args) == 1 == len(node.all_input_nodes)):
        raise Unlike
    if node.op == "call_module" and node.kwargs:
        raise Unlike
    return node.args[0]
