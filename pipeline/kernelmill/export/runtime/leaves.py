"""Modules that compute one op by themselves, such as a norm or an activation, whatever their class is called."""

import contextlib
import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import nn

from kernelmill.export.runtime.autocast import Effect, autocast_dtype, effect_on
from kernelmill.export.runtime.dispatch import Operator
from kernelmill.export.runtime.limits import Interval, Limits, ScalarRule, TensorRule
from kernelmill.export.runtime.probe import (
    WIDTH,
    Probe,
    Settings,
    agree,
    agree_at_edges,
    gives_same_dtypes,
    rows,
    still_hold,
)
from kernelmill.export.runtime.swap import Forward, Swap, has_plain_strides, own_class
from kernelmill.export.runtime.tracing import Unlike

_MOST_TRIES = 64


class Op(NamedTuple):
    """What it takes to recognise an op in a module, and to call it there."""

    function: Callable[..., Any]
    explain: Callable[..., str]
    by_torch: Callable[..., Any]  # takes the values in the spec's order
    limits: Limits
    parameters: Sequence[str]  # the function's, in that order too
    defaults: Mapping[str, Any] = {}
    is_random: bool = False

    @classmethod
    def of(cls, function: Callable[..., Any], explain: Callable[..., str], operator: Operator) -> "Op":
        def by_torch(*values: Any) -> Any:
            return operator.serve_by_torch(operator.plan(values), values)[0]

        inputs = [rule.name for rule in operator.limits.inputs]
        as_written = sorted(inputs, key=lambda name: name in operator.keywords)
        names = dict(zip(as_written, function.__code__.co_varnames, strict=False))
        parameters = [names[name] for name in inputs]
        return cls(function, explain, by_torch, operator.limits, parameters, operator.defaults, operator.is_random)


Ops = Mapping[str, Op]


class Member(NamedTuple):
    name: str


@dataclass(frozen=True)
class Leaf(Swap):
    function: Callable[..., Any]
    arguments: tuple[tuple[str, Any], ...]  # in the spec's order: None for the input, a Member, or (a value,)
    settings: Settings
    width: int | None  # of the input, if its parameters tell it
    dtypes: tuple[torch.dtype, ...]
    own_dtypes: tuple[torch.dtype | None, ...]  # that the spec gives the members; None: the input's
    is_torchs: bool  # then autocast treats it as it does the op's reference
    effects: tuple[tuple[str, Effect], ...]  # otherwise: of autocast on a 16-bit input, by the kind of device

    def forward_for(self, original: Forward) -> Forward:
        function, settings, dtypes, is_torchs = self.function, self.settings, self.dtypes, self.is_torchs
        first, own_dtypes, effects = self.arguments[0][0], self.own_dtypes, dict(self.effects)
        last = self.width and (self.width,)
        members = [(name, given.name) for name, given in self.arguments if isinstance(given, Member)]
        constants = {name: given[0] for name, given in self.arguments[1:] if not isinstance(given, Member)}

        def written_out(given: dict[str, Any]) -> Any:
            """None if the module would compute in other dtypes than the op."""
            x = given[first]
            for (name, _), dtype in zip(members, own_dtypes, strict=True):
                if given[name] is None or given[name].dtype != (dtype or x.dtype):
                    return None
            if not autocast_dtype(x.device):
                return function(**given)
            effect = effects.get(x.device.type, "other") if x.dtype.itemsize < 4 else "none"
            if effect == "widens" and torch.float32 in dtypes:
                given = {name: each if name in constants else each.float() for name, each in given.items()}
            elif effect != "none":
                return None
            with torch.autocast(x.device.type, enabled=False):
                return function(**given)

        def forward(self: nn.Module, *args: Any, **kwargs: Any) -> Any:
            x = args[0] if len(args) == 1 and not kwargs else None
            is_taken = isinstance(x, torch.Tensor) and x.dtype in dtypes and has_plain_strides(x)
            if not (is_taken and still_hold(settings, self)) or (last and args[0].shape[-1:] != last):
                return original(self, *args, **kwargs)
            given = {first: x, **constants}
            for name, member in members:
                given[name] = getattr(self, member)
            result = function(**given) if is_torchs else written_out(given)
            return original(self, *args) if result is None else result

        return forward


def recognise_leaf(module: nn.Module, ops: Ops) -> Leaf:
    """Raises Unlike."""
    own = [*module.parameters(), *module.buffers()]
    if any(member.ndim > 1 for member in own):
        raise Unlike("it has a parameter of several dimensions, as matmuls, convolutions and embeddings do")
    probe = Probe(module)
    width = next((member.shape[0] for member in own if member.ndim and len(member) > 1), None)

    def with_members(x: torch.Tensor) -> list[torch.Tensor]:
        return [x, *probe.members.values()]

    inputs = [with_members(rows(*leading, width or WIDTH)) for leading in ([2], [1, 3])]  # no `dim` passes by luck
    for name, op in ops.items():
        for arguments in itertools.islice(_bindings(op, probe), _MOST_TRIES):

            def by_op(x: torch.Tensor, *members: torch.Tensor, op: Op = op, arguments: Any = arguments) -> Any:
                given = dict(zip(probe.members, members, strict=True))
                return op.by_torch(x, *(given[a.name] if isinstance(a, Member) else a[0] for a in arguments))

            if not all(agree(probe, by_op, each) for each in inputs):
                continue
            if not agree_at_edges(probe, by_op, with_members, probe.numbers(), width):
                continue
            rules = zip(op.limits.inputs[1:], arguments, strict=True)
            own_dtypes = {
                given.name: getattr(torch, rule.dtype) if rule.dtype else None
                for rule, given in rules
                if isinstance(rule, TensorRule)
            }
            narrow = [
                inputs[0][0].bfloat16(),
                *(m.to(own_dtypes[n] or torch.bfloat16) for n, m in probe.members.items()),
            ]
            if any(own_dtypes.values()) and not gives_same_dtypes(probe, by_op, narrow):
                continue
            return Leaf(
                name,
                op.function,
                arguments=tuple(zip(op.parameters, (None, *arguments), strict=True)),
                settings=probe.settings,
                width=width,
                dtypes=tuple(getattr(torch, dtype) for dtype in op.limits.dtypes),
                own_dtypes=tuple(own_dtypes.values()),
                is_torchs=own_class(module).forward.__module__.startswith("torch.nn."),
                effects=tuple((kind, effect_on(probe, narrow, kind)) for kind in ("cpu", "cuda")),
            )
    raise Unlike("no exported op computes the same")


def _bindings(op: Op, probe: Probe) -> Iterator[tuple[Any, ...]]:
    """For the op's inputs after the first: each of the module's members once, and values for the scalars."""
    first, *rest = op.limits.inputs
    tensors = [rule for rule in rest if isinstance(rule, TensorRule)]
    if not isinstance(first, TensorRule) or len(tensors) != len(probe.members) or op.is_random:
        return
    if any(rule.mutated for rule in (first, *tensors)):
        return
    choices = [_values_for(rule, op, probe) for rule in rest if isinstance(rule, ScalarRule)]
    for members, values in itertools.product(itertools.permutations(probe.members), itertools.product(*choices)):
        names, scalars = iter(members), iter(values)
        yield tuple(Member(next(names)) if isinstance(rule, TensorRule) else (next(scalars),) for rule in rest)


def _values_for(rule: ScalarRule, op: Op, probe: Probe) -> Sequence[Any]:
    if not isinstance(rule.allowed, Interval | range):
        return [tuple(each) if isinstance(each, list) else each for each in rule.allowed]
    found = []
    for value in (*probe.numbers(), op.defaults.get(rule.name)):
        with contextlib.suppress(TypeError):
            found += [value] * (value is not None and value in rule.allowed)
    return list(dict.fromkeys(found))
