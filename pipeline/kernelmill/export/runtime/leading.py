"""Lets an op that works row by row take any number of leading dimensions, by folding them into one."""

import itertools
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch.utils._python_dispatch import _disable_current_modes

from kernelmill.export.runtime.arguments import example_of, listed, tensors_in


@dataclass(frozen=True)
class Rule:
    """Its fields are those of `records.op.Folding`."""

    scalars: Mapping[int, Any]
    adds_dimensions: bool
    results: Sequence[bool]
    is_references: bool


@dataclass(frozen=True)
class Folding:
    places: Sequence[int]
    leading: Sequence[int]
    rule: Rule

    def flat(self, values: Sequence[Any]) -> list[Any]:
        rows, count = math.prod(self.leading), len(self.leading)
        return [
            value.reshape(rows, *value.shape[count:]) if at in self.places and value is not None else value
            for at, value in enumerate(values)
        ]

    def restored(self, result: Any) -> Any:
        found = [
            each.reshape([*self.leading, *each.shape[1:]]) if has_rows else each
            for each, has_rows in zip(listed(result), self.rule.results, strict=True)
        ]
        return tuple(found) if isinstance(result, tuple | list) else next(iter(found), None)


@dataclass(frozen=True)
class Leading:
    """`ranks` are the spec's, by each tensor's place. Those at `places` begin with the axis of rows."""

    ranks: Mapping[int, int]
    places: Sequence[int]
    rules: Sequence[Rule]
    changed: Sequence[int] = ()

    def folding(self, values: Sequence[Any], reference: Callable[[Sequence[Any]], Any]) -> Folding | None:
        """None if the call has the spec's ranks, or if its dimensions mean something else than rows."""
        tensors = {at: values[at] for at in self.ranks if values[at] is not None}
        if not all(isinstance(each, torch.Tensor) for each in tensors.values()):
            return None
        extra = next((tensors[at].ndim - self.ranks[at] for at in self.places if at in tensors), 0)
        if not extra or extra < -1 or any(each.layout != torch.strided or each.is_nested for each in tensors.values()):
            return None
        if any(each.ndim != self.ranks[at] + extra * (at in self.places) for at, each in tensors.items()):
            return None
        leading, *others = (tensors[at].shape[: extra + 1] for at in self.places if at in tensors)
        if any(other != leading for other in others):
            return None
        if not all(_folds_in_place(tensors[at], extra + 1) for at in self.changed if at in self.places):
            return None
        rule = _rule_for(values, [rule for rule in self.rules if rule.adds_dimensions == (extra > 0)])
        if rule and not rule.is_references:
            # Whether the reference takes the call may turn on sizes that are equal, so compiled code has to ask too.
            for at in (at for at in self.places if at in tensors):
                for size, other in itertools.product(leading, tensors[at].shape[extra + 1 :]):
                    bool(size == other)
            if _takes(reference, values):
                return None
        return Folding(self.places, leading, rule) if rule else None


def _rule_for(values: Sequence[Any], rules: Sequence[Rule]) -> Rule | None:
    """A number that no rule has, such as another `ignore_index`, counts for nothing if the rules' numbers do not."""
    for rule in rules:
        if all(values[at] == own for at, own in rule.scalars.items()):
            return rule
    near = [
        rule for rule in rules if all(values[at] == own for at, own in rule.scalars.items() if type(own) is not int)
    ]
    is_clear = len(near) > 1 and all(rule.results == near[0].results and not rule.is_references for rule in near)
    return near[0] if is_clear else None


def _folds_in_place(tensor: torch.Tensor, count: int) -> bool:
    return all(tensor.stride(at) == tensor.stride(at + 1) * tensor.size(at + 1) for at in range(count - 1))


def _takes(reference: Callable[[Sequence[Any]], Any], values: Sequence[Any]) -> bool:
    """To torch, logits of [B, T, T] with targets of [B, T] have their classes in the middle. That meaning stays."""
    with _disable_current_modes(), torch.no_grad():
        blanks = {
            id(each): torch.empty(list(map(example_of, each.shape)), dtype=each.dtype, device="meta")
            for each in tensors_in(values)
        }
        try:
            reference([blanks.get(id(value), example_of(value)) for value in values])
        except Exception:
            return False
    return True
