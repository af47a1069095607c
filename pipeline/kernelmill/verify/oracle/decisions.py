"""The steps at which a reference's result jumps: a rounding, a comparison, an order, the winner of writes that collide.

A run records what it has decided there. Another can repeat that, so that its rounding errors show without the jumps,
or it can decide otherwise where that is as right.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch

from kernelmill.verify.oracle.operators import Call, tensors_in

_PROMISE_THE_FIRST = {"argmax", "argmin", "max", "min"}


@dataclass
class Selection:
    """A call of topk, sort, argmax or the like. Its tensors have the dimension that it selects along last."""

    call: Call
    values: torch.Tensor
    indices: torch.Tensor
    is_open: bool  # whether more than one order can be right
    slack: torch.Tensor | float = 0.0  # how far a right kernel's rounding may move each of the values

    @property
    def dim(self) -> int | None:
        return self.call.get("dim") if self.call.args[0].ndim else None

    def along_last(self, tensor: torch.Tensor) -> torch.Tensor:
        """Of a tensor that is laid out as the call's operand or its results are."""
        if self.dim is None:
            return tensor.flatten()
        shape = list(self.call.args[0].shape)
        others = self.call.args[0].numel() // max(shape[self.dim], 1)
        shape[self.dim] = tensor.numel() // max(others, 1)
        return tensor.reshape(shape).movedim(self.dim, -1)

    def as_given(self, tensor: torch.Tensor, like: torch.Tensor) -> torch.Tensor:
        return (tensor if self.dim is None else tensor.movedim(-1, self.dim)).reshape(like.shape)

    def order_of(self, values: torch.Tensor) -> torch.Tensor:
        """The indices that the call would give for other values."""
        other = Call(self.call.func, [self.as_given(values, self.call.args[0]), *self.call.args[1:]], self.call.kwargs)
        return self.along_last(list(tensors_in(other()))[-1])


@dataclass
class Collision:
    """A call of scatter, index_put or index_copy that names a place more than once. Its tensors are flat."""

    target: torch.Tensor
    places: torch.Tensor  # in the target
    values: torch.Tensor
    winners: torch.Tensor = field(init=False)  # for each of the values, which one its place gets

    def prefer(self, scores: torch.Tensor) -> torch.Tensor:
        """The winners, if the highest score wins, and the last among equals."""
        groups, own = self.places.unique(return_inverse=True)[1], torch.arange(len(scores), device=scores.device)
        scores = scores.double().nan_to_num(-torch.inf)
        best = torch.empty_like(scores).scatter_reduce_(0, groups, scores, "amax", include_self=False)[groups]
        last = torch.empty_like(own).scatter_reduce_(0, groups, own * (scores == best), "amax", include_self=False)
        return last[groups]


Choice = Selection | Collision
Chooser = Callable[[int, Choice], torch.Tensor | None]  # gets each with its number; gives indices or winners


class Decisions:
    """Of one run, in order. It repeats the `jumps` of an earlier run, and asks `choose` about the choices."""

    def __init__(self, choose: Chooser | None = None, jumps: list[torch.Tensor] | None = None) -> None:
        self._choose, self._earlier = choose, jumps or []
        self.jumps: list[torch.Tensor] = []
        self.choices: list[Choice] = []
        self.scatters = False  # collisions are looked for only if there is a chooser

    @property
    def are_open(self) -> bool:
        """Whether a right kernel might decide otherwise."""
        is_open = any(isinstance(choice, Collision) or choice.is_open for choice in self.choices)
        return is_open or bool(self.jumps) or self.scatters

    def repeated(self, *, jumps: bool = True) -> "Decisions":
        def as_before(number: int, choice: Choice) -> torch.Tensor | None:
            before = self.choices[number] if number < len(self.choices) else None
            if before is None or type(before) is not type(choice) or before.values.shape != choice.values.shape:
                return None
            return before.indices if isinstance(before, Selection) else before.winners

        return Decisions(as_before, self.jumps if jumps else None)

    def jump(self, result: torch.Tensor) -> torch.Tensor:
        earlier = self._earlier[len(self.jumps)] if len(self.jumps) < len(self._earlier) else None
        if earlier is not None and (earlier.shape, earlier.dtype) == (result.shape, result.dtype):
            result.copy_(earlier)
        self.jumps.append(result.clone())
        return result

    def select(self, call: Call, *, is_computed: bool) -> Any:
        result = call()
        *values, indices = tensors_in(result)
        if not indices.numel():
            return result
        is_promised = call.name in _PROMISE_THE_FIRST or call.get("stable")
        selection = Selection(call, call.args[0], indices, is_computed or not is_promised)
        selection.values = selection.along_last(call.args[0]).clone()
        selection.indices = selection.along_last(indices).clone()
        if self._choose and (chosen := self._choose(len(self.choices), selection)) is not None:
            selection.indices = chosen
            indices.copy_(selection.as_given(chosen, indices))
            for each in values:
                each.copy_(selection.as_given(selection.values.gather(-1, chosen), each))
        self.choices.append(selection)
        return result

    def scatter(self, call: Call) -> Any:
        if not self._choose:
            self.scatters = True
            return call()
        places, at = _places_of(call), 2 if call.name == "index_put" else 3
        if len(places.unique()) == places.numel():
            return call()
        source = call.args[at]
        source = source[tuple(map(slice, places.shape))] if call.name == "scatter" else source
        source = source.reshape(source.shape[-places.ndim :]).broadcast_to(places.shape).to(places.device)
        collision = Collision(call.args[0], places.flatten(), source.flatten())
        chosen = self._choose(len(self.choices), collision)
        collision.winners = collision.prefer(torch.zeros_like(collision.places)) if chosen is None else chosen
        self.choices.append(collision)
        call.args[at] = collision.values[collision.winners].view(places.shape)
        collision.target = call()
        return collision.target


def _places_of(call: Call) -> torch.Tensor:
    """For each value that it writes, the place in the flattened target."""
    target = call.args[0]
    every = torch.arange(target.numel(), device=target.device).view(target.shape)
    if call.name == "index_put":
        return torch.ops.aten.index(every, call.args[1])  # type: ignore[no-any-return]
    return (torch.gather if call.name == "scatter" else torch.index_select)(every, call.args[1], call.args[2])
