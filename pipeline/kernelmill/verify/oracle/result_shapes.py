"""Finds, from recorded calls, the shapes and dtypes of an op's results as Python expressions of its arguments `v`."""

import itertools
import operator
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace

import torch

from kernelmill.spec.binding import BATCH
from kernelmill.spec.case import Case
from kernelmill.spec.inputs import Choice
from kernelmill.spec.model import Spec
from kernelmill.verify.oracle.reference import Inputs

Term = tuple[str, list[int]]  # an expression, and its value in each call

_FEWEST_CALLS = 4  # fewer could fit by chance
_PAIRS: dict[str, Callable[[int, int], int]] = {
    "{} * {}": operator.mul,
    "{} + {}": operator.add,
    "{} - {}": operator.sub,
    "_torch.sym_min({}, {})": min,
}
_DIVISORS = (2, 4, 8, 16, 32, 64, 128, 256)


@dataclass(frozen=True)
class Call:
    case: Case
    inputs: Inputs
    outputs: list[torch.Tensor]


def rules_for(spec: Spec, calls: Sequence[Call]) -> dict[str, str]:
    """By the condition under which each holds. There is none for results whose shapes depend on values."""
    optional = [name for name, tensor in spec.tensors.items() if tensor.optional]
    choices = [name for name, given in spec.inputs.items() if isinstance(given, Choice) or name in optional]
    for chosen in [[], *([choice] for choice in choices), choices]:  # such as a `dim`, a `reduction` or a bias
        groups: dict[str, list[Call]] = {}
        for call in calls:
            unsure = dict.fromkeys(name for name in optional if name not in chosen)  # a rule must not look at them
            groups.setdefault(_condition(spec, call, chosen), []).append(replace(call, inputs=call.inputs | unsure))
        rules = {condition: rule for condition, group in groups.items() if (rule := _rule(spec, group))}
        if len(rules) == len(groups):
            return rules
    return {}


def _condition(spec: Spec, call: Call, chosen: Sequence[str]) -> str:
    def test(name: str) -> str:
        value = call.inputs[name]
        return f"== {value!r}" if name in spec.scalars else "is None" if value is None else "is not None"

    return " and ".join(f"v[{at}] {test(name)}" for at, name in enumerate(spec.inputs) if name in chosen) or "True"


def _tensors(spec: Spec, calls: Sequence[Call]) -> dict[str, int]:
    """The places of those that the calls have."""
    return {n: at for at, n in enumerate(spec.inputs) if n in spec.tensors and calls[0].inputs[n] is not None}


def _rule(spec: Spec, calls: Sequence[Call]) -> str | None:
    if len(calls) < _FEWEST_CALLS or len({len(call.outputs) for call in calls}) > 1:
        return None
    results = []
    for outputs in zip(*(call.outputs for call in calls), strict=True):
        shape, dtype = _shape(spec, calls, [list(output.shape) for output in outputs]), _dtype(spec, calls, outputs)
        if shape is None or dtype is None:
            return None
        results.append(f"([{', '.join(shape)}], {dtype})")
    return f"[{', '.join(results)}]"


def _dtype(spec: Spec, calls: Sequence[Call], outputs: Sequence[torch.Tensor]) -> str | None:
    dtypes = [output.dtype for output in outputs]
    for name, at in _tensors(spec, calls).items():
        if [call.inputs[name].dtype for call in calls] == dtypes:
            return f"v[{at}].dtype"
    return f"_{dtypes[0]}" if len(set(dtypes)) == 1 else None


def _shape(spec: Spec, calls: Sequence[Call], shapes: list[list[int]]) -> list[str] | None:
    found = []
    batched = [(name, at) for name, at in _tensors(spec, calls).items() if BATCH in spec.tensors[name].shape]
    if batched and all(shape[: len(c.case.batch)] == c.case.batch for c, shape in zip(calls, shapes, strict=True)):
        name, at = batched[0]
        found.append(f"*v[{at}].shape[: v[{at}].ndim - {len(spec.tensors[name].shape) - 1}]")
        shapes = [shape[len(call.case.batch) :] for call, shape in zip(calls, shapes, strict=True)]
    if len(set(map(len, shapes))) > 1:
        return None
    given = list(_given(spec, calls))
    for sizes in map(list, zip(*shapes, strict=True)):
        if not (text := next((text for text, values in _candidates(given, sizes) if values == sizes), None)):
            return None
        found.append(text)
    return found


def _given(spec: Spec, calls: Sequence[Call]) -> Iterator[Term]:
    tensors = _tensors(spec, calls)
    for at, name in enumerate(spec.inputs):
        values = [call.inputs[name] for call in calls]
        if name in tensors:
            for dim in range(-min(value.ndim for value in values), 0):
                yield f"v[{at}].shape[{dim}]", [value.shape[dim] for value in values]
        elif all(type(value) is int for value in values):
            yield f"v[{at}]", values
    for name, at in tensors.items():
        yield f"v[{at}].numel()", [call.inputs[name].numel() for call in calls]


def _candidates(given: list[Term], sizes: list[int]) -> Iterator[Term]:
    """The simplest first."""
    yield from given
    yield str(sizes[0]), sizes[:1] * len(sizes)
    for text, values in given:
        top, size = max(zip(values, sizes, strict=True))
        yield f"{text} + {size - top}", [value + size - top for value in values]
        yield f"{text} * {size // max(top, 1)}", [value * (size // max(top, 1)) for value in values]
        for by in _DIVISORS:
            yield f"{text} // {by}", [value // by for value in values]
            yield f"({text} + {by - 1}) // {by}", [-(-value // by) for value in values]
    for (one, left), (other, right) in itertools.product(given, repeat=2):
        for form, combine in _PAIRS.items():
            yield form.format(one, other), list(map(combine, left, right))
        if all(right):
            yield f"{one} // {other}", list(map(operator.floordiv, left, right))
            yield f"({one} + {other} - 1) // {other}", [-(-a // b) for a, b in zip(left, right, strict=True)]
