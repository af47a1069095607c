"""Holds one output against its expectation, a chunk at a time. Each repro script gets a copy of this module."""

from dataclasses import dataclass, field
from typing import Any

import torch

from kernelmill.execution.devices.storage import bits
from kernelmill.failures import Failure

NOISE_LIMIT = 16
ROUNDING_LIMIT = 6
MEAN_ROUNDING_LIMIT = 2
SIGNED_ROUNDING_LIMIT = 1
ROW_SLACK = 1.75  # on those two, for one row: its elements may share a rounded factor

_FEWEST_FOR_A_MEAN = 64


@dataclass(frozen=True)
class Expectation:
    """One output's truth in float64, with the two units of its allowance."""

    truth: torch.Tensor
    rounding: torch.Tensor  # by element
    noise: torch.Tensor  # by row, or by element
    in_float32: torch.Tensor | None = None  # an integer result as torch computes it, which is right as well
    cut: torch.Tensor | float = 0.0  # by row: float8 tensor cores' noise, which shows only where terms cancel

    def allowance(self, roundings: float = ROUNDING_LIMIT) -> torch.Tensor:
        """Fewer roundings than the limit stand for a mean error, which gets nothing for the cut."""
        noise = self.noise if roundings < ROUNDING_LIMIT else self.noise + self.cut
        return roundings * self.rounding + NOISE_LIMIT * noise

    def at(self, places: torch.Tensor) -> "Expectation":
        """Of some elements, by their indices into the flattened truth."""

        def pick(part: torch.Tensor) -> torch.Tensor:
            return part.expand_as(self.truth).take(places) if part.ndim else part

        cut = pick(self.cut) if isinstance(self.cut, torch.Tensor) else self.cut
        return Expectation(self.truth.take(places), pick(self.rounding), pick(self.noise), cut=cut)


@dataclass
class Tally:
    values: int = 0
    off: int = 0
    worst: float = 0.0  # error over allowance
    zeros_would_pass: bool = True
    _unwritten: int = 0
    _row: tuple[list[int], float] | None = None  # one that is off throughout, and by how much
    _worst: dict[str, Any] = field(default_factory=dict)
    _mean: float = 0.0
    _signed: float = 0.0

    def add(self, found: torch.Tensor, expected: Expectation, origin: list[int]) -> None:
        """`origin` is where the chunk begins in the whole output."""
        truth = expected.truth
        if not truth.numel():
            return
        self.values += truth.numel()
        if found.is_floating_point():
            if self.zeros_would_pass:
                self.zeros_would_pass = bool((truth.abs() <= expected.allowance()).all())
            # A correctly rounded element has no error to count, and in half precision nearly all are.
            differs = found != truth.to(found.dtype)
        else:
            self.zeros_would_pass &= not truth.any()
            differs = (found != truth) & (found != (truth if expected.in_float32 is None else expected.in_float32))
        places = differs.flatten().nonzero()[:, 0]
        if not len(places):
            return
        found, wanted = bits(found).take(places).view(found.dtype), expected.at(places)
        if found.is_floating_point():
            excess, mean, signed = self._weigh(found, wanted)
            if truth.ndim > 1 and truth.shape[-1] >= _FEWEST_FOR_A_MEAN:
                mean, signed = (truth.new_zeros(truth.shape).put_(places, part).mean(-1) for part in (mean, signed))
                self._check_rows(torch.maximum(mean, signed.abs()) / ROW_SLACK, origin)
        else:
            excess = torch.full(places.shape, torch.inf, device=places.device)
        self.off += int((excess > 1).sum())
        if (worst := excess.max().item()) > self.worst:
            at = excess.argmax()
            place = _place(places[at], truth.shape, origin)
            self.worst, self._worst = (
                worst,
                {"place": place, "got": found[at].item(), "expected": wanted.truth[at].item()},
            )

    def _weigh(self, found: torch.Tensor, expected: Expectation) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
        """Each element's error as a share of what is allowed: for one element, for the mean, for the signed mean."""
        truth = expected.truth
        unwritten = (bits(found) == -1) & ~truth.isnan()
        rounded, found = truth.to(found.dtype).double(), found.double()
        counts = ~(found.isnan() & truth.isnan())
        error = (found - truth).where(counts, 0.0).abs_()
        # Counted from the correctly rounded result, whose own error need not average out.
        drift = (found - rounded).where(counts, 0.0)
        # Beside a tie either neighbour is the rounding of a right value, and a row may hold just that value.
        is_tie = error <= drift.abs() / 2 + expected.allowance(0)
        drift = drift.where(~is_tie, error.minimum(drift.abs()).copysign(drift))
        mean = error / expected.allowance(MEAN_ROUNDING_LIMIT)
        signed = drift * truth.sign() / expected.allowance(SIGNED_ROUNDING_LIMIT)
        sums = torch.stack([unwritten.sum(), mean.sum(), signed.nansum()]).tolist()
        self._unwritten += int(sums[0])
        self._mean += sums[1]
        self._signed += sums[2]
        return (error / expected.allowance()).nan_to_num_(nan=torch.inf, posinf=torch.inf), mean, signed

    def _check_rows(self, excess: torch.Tensor, origin: list[int]) -> None:
        if (worst := excess.max().item()) > 1:
            self._row = _place(excess.argmax(), excess.shape, origin), worst

    @property
    def bias(self) -> float:
        """The mean signed error, as a share of what is allowed."""
        return self._signed / max(self.values, 1)

    @property
    def objection(self) -> Failure | None:
        if self.off:
            code = "unwritten" if self._unwritten else "wrong-values"
            return Failure(code, count=self.off, total=self.values, unwritten=self._unwritten or None, **self._worst)
        if self.values >= _FEWEST_FOR_A_MEAN:
            if abs(self.bias) > 1:
                return Failure("biased", factor=self.bias, **self._worst)
            if (mean := self._mean / self.values) > 1:
                return Failure("mean-error", factor=mean, **self._worst)
        return self._row and Failure("row-error", row=self._row[0], factor=self._row[1], **self._worst)


def _place(flat: torch.Tensor, shape: torch.Size, origin: list[int]) -> list[int]:
    """In the whole output, from an index into the flattened chunk."""
    return [int(index) + start for index, start in zip(torch.unravel_index(flat.cpu(), shape), origin, strict=False)]
