"""Learns how touchy an op is at some inputs, by running it at others close by."""

from collections.abc import Iterator
from dataclasses import dataclass

import torch

from kernelmill.verify.oracle.reference import Inputs, Reference, is_float

_PROBES = 6  # a row of one element then shows under a sixteenth of its sensitivity once in 10^8
_NUDGE = 2.0**-30
# 256 float32 roundings. A sum of 128 like terms, taken one by one, typically strays as far as a push of 28 moves it,
# and further than all of twelve such pushes once in 10^8.
_PUSH = 2.0**-16
_STEP = 2.0**-12


@dataclass(frozen=True)
class Response:
    """Of each element of one output, when all inputs are moved at random."""

    sensitivity: torch.Tensor  # how far a nudge moves it, per unit of the nudge
    nonlinearity: torch.Tensor  # how far a push the size of float32's errors moves it from where the nudge pointed

    def add_nudge(self, up: torch.Tensor, down: torch.Tensor) -> None:
        """Of a nudge and its opposite the smaller effect counts: at a jump, such as floor's, only one has any."""
        torch.maximum(
            self.sensitivity, torch.minimum(finite_sizes(up), finite_sizes(down)) / _NUDGE, out=self.sensitivity
        )

    def add_push(self, nudged: torch.Tensor, pushed: torch.Tensor) -> None:
        """Nothing where the op is linear at that scale; but one rounding of a score of 10^7 multiplies its weight in a
        softmax by e. A jump that the nudge has crossed too lies at the inputs, and such a tie has one right answer."""
        unforetold = torch.minimum(finite_sizes(pushed), finite_sizes(pushed - nudged * (_PUSH / _NUDGE)))
        torch.maximum(self.nonlinearity, unforetold.where(2 * nudged.abs() < pushed.abs(), 0.0), out=self.nonlinearity)


def responses(
    reference: Reference, wide: Inputs, truths: list[torch.Tensor], seed: int, *, thorough: bool
) -> list[Response]:
    """Only `thorough` probing pushes, and it tries twice as many directions."""

    def moves(direction: Inputs, size: float) -> list[torch.Tensor]:
        moved = reference.oracle(wide | {name: wide[name] * (1 + size * way) for name, way in direction.items()})
        return [there.double() - truth.double() for there, truth in zip(moved, truths, strict=True)]

    generator = torch.Generator(truths[0].device).manual_seed(seed)
    blanks = [torch.zeros_like(truth, dtype=torch.float64) for truth in truths]
    found = [Response(blank, blank.clone() if thorough else blank.new_zeros(())) for blank in blanks]
    for _ in range(2 * _PROBES if thorough else _PROBES):
        direction = {
            name: torch.randn(value.shape, generator=generator, device=value.device).double()
            for name, value in wide.items()
            if is_float(value)
        }
        sides = {sign: moves(direction, sign * _NUDGE) for sign in (1, -1)}
        for response, up, down in zip(found, *sides.values(), strict=True):
            response.add_nudge(up, down)
        for sign, side in sides.items() if thorough else ():
            for response, nudged, pushed in zip(found, side, moves(direction, sign * _PUSH), strict=True):
                response.add_push(nudged, pushed)
    return found


def errors_nearby(reference: Reference, inputs: Inputs, seed: int) -> Iterator[list[torch.Tensor]]:
    """The baseline's errors at inputs close by: in a short row, torch's own error may be small by luck."""
    floats = {name: value.float() for name, value in inputs.items() if is_float(value)}
    for probe in range(_PROBES):
        moved = dict(inputs)
        for at, (name, value) in enumerate(floats.items()):
            generator = torch.Generator(value.device).manual_seed(seed + _PROBES * (at + 1) + probe)
            moved[name] = value * (1 + _STEP * torch.randn(value.shape, generator=generator, device=value.device))
        if baseline := reference.baseline(moved):
            pairs = zip(baseline, reference.oracle(moved), strict=False)
            yield [finite_sizes(rough.double() - exact.double()) for rough, exact in pairs]


def finite_sizes(values: torch.Tensor) -> torch.Tensor:
    """With 0 for inf and NaN."""
    return values.abs().nan_to_num_(nan=0.0, posinf=0.0)
