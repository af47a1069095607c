"""Holds one output against its expectation, a chunk at a time. Each repro script gets a copy of this module."""

import operator
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch

from kernelmill.execution.devices.storage import bits
from kernelmill.failures import Failure

NOISE_LIMIT = 16
ROUNDING_LIMIT = 6
MEAN_ROUNDING_LIMIT = 2
SIGNED_ROUNDING_LIMIT = 1
SHARED_LIMIT = 2
ROW_SLACK = 1.75  # on the limits of a mean, for one row: its elements may share a rounded factor

_FEWEST_FOR_A_MEAN = 64
_AT_ONCE = 2**24  # elements: comparing one takes some twenty float64 temporaries


@dataclass(frozen=True)
class Expectation:
    """One output's truth in float64, with the units of its allowance."""

    truth: torch.Tensor
    noise: torch.Tensor  # of float32 arithmetic, by row or by element
    rounding: torch.Tensor  # of the result to its dtype, by element
    spread: torch.Tensor  # that 16-bit roundings on the way cause, by element
    shared_in_row: torch.Tensor  # the share of that which a mean over a row does not even out
    shared_in_all: torch.Tensor  # likewise for a mean over the output
    span: tuple[torch.Tensor, torch.Tensor] | None = None  # where the result jumps, any truth between these is right
    free: torch.Tensor | None = None  # where any value is
    nans: torch.Tensor | None = None  # in one of these places, of any output, a planted NaN has to show

    def allowance(self) -> torch.Tensor:
        return NOISE_LIMIT * self.noise + ROUNDING_LIMIT * self.rounding.maximum(self.spread)

    def mean_allowance(self) -> torch.Tensor:
        spread = self.spread * (1 + self.shared_in_row / 2)
        return NOISE_LIMIT * self.noise + MEAN_ROUNDING_LIMIT * self.rounding.maximum(spread)

    def bias_allowance(self, shared: torch.Tensor) -> torch.Tensor:
        narrow = torch.maximum(SIGNED_ROUNDING_LIMIT * self.rounding, SHARED_LIMIT * shared * self.spread)
        return NOISE_LIMIT * self.noise + narrow

    def nearest_to(self, found: torch.Tensor) -> "Expectation":
        """With the one truth that suits the answer best."""
        truth, theirs = self.truth, found.double() if self.truth.is_floating_point() else found.long()
        if self.span:
            truth = theirs.clamp(*self.span).where(~(theirs.isnan() | truth.isnan()), truth)
        if self.free is not None:
            truth = theirs.where(self.free, truth)
        return replace(self, truth=truth, span=None, free=None)

    def part(self, pick: Callable[[torch.Tensor], torch.Tensor]) -> "Expectation":
        """Of the elements that `pick` takes from a tensor of the truth's shape."""

        def picked(whole: Any) -> Any:
            if isinstance(whole, tuple):
                return tuple(map(picked, whole))
            return whole if whole is None or whole.ndim < self.truth.ndim else pick(whole.expand_as(self.truth))

        return Expectation(**{name: picked(whole) for name, whole in vars(self).items()})


@dataclass
class Tally:
    values: int = 0
    off: int = 0
    worst: float = 0.0  # error over allowance
    zeros_would_pass: bool = True
    _unwritten: int = 0
    _row: tuple[list[int], float] | None = None  # one that is off throughout, and by how much
    _worst: tuple[torch.Tensor, torch.Size, list[int], torch.Tensor, torch.Tensor] | None = None
    _mean: float = 0.0
    _signed: float = 0.0
    shows_nan: bool = False
    hidden_nan: Failure | None = None  # unless any output shows it

    def add(self, found: torch.Tensor, expected: Expectation, origin: list[int]) -> None:
        """`origin` is where the chunk begins in the whole output."""
        if not (count := expected.truth.numel()):
            return
        dim = max(range(max(found.ndim - 1, 1)), key=(*found.shape, 1).__getitem__)  # rows stay whole
        if count <= _AT_ONCE or found.shape[dim] == 1:
            self._add(found, expected, origin)
            return
        step = max(found.shape[dim] * _AT_ONCE // count, 1)
        for start in range(0, found.shape[dim], step):
            pick = operator.itemgetter((*[slice(None)] * dim, slice(start, start + step)))
            self._add(pick(found), expected.part(pick), [at + start * (own == dim) for own, at in enumerate(origin)])

    def _add(self, found: torch.Tensor, expected: Expectation, origin: list[int]) -> None:
        self.values += expected.truth.numel()
        if expected.nans is not None and expected.nans.any():
            self._look_for_nan(found, expected.nans, origin)
        elif self.zeros_would_pass:
            zeros = (
                expected.nearest_to(torch.zeros_like(found)) if expected.span or expected.free is not None else expected
            )
            self.zeros_would_pass = bool((zeros.truth.double().abs() <= zeros.allowance()).all())
        own = expected.truth
        if expected.span or expected.free is not None:
            expected = expected.nearest_to(found)
        truth = expected.truth
        # A correctly rounded element has no error to count, and in half precision nearly all are.
        differs = found != (truth.to(found.dtype) if found.is_floating_point() else truth)
        places = differs.flatten().nonzero()[:, 0]
        if not len(places):
            return
        found, wanted = bits(found).take(places).view(found.dtype), expected.part(lambda whole: whole.take(places))
        rows = None
        if found.is_floating_point():
            excess, mean, signed, sums = _weigh(found, wanted)
            if truth.ndim > 1 and truth.shape[-1] >= _FEWEST_FOR_A_MEAN:
                mean, signed = (truth.new_zeros(truth.shape).put_(places, part).mean(-1) for part in (mean, signed))
                rows = torch.maximum(mean, signed.abs()) / ROW_SLACK
                sums["row"] = rows.max()
        else:
            excess, sums = torch.full(places.shape, torch.inf, device=places.device), {}
        sums |= {"off": (excess > 1).sum(), "worst": excess.max()}
        # In one read, since each waits for a GPU's other jobs. The worst element is read only for an objection.
        totals = dict(zip(sums, torch.stack([each.double() for each in sums.values()]).tolist(), strict=True))
        self.off += int(totals["off"])
        self._unwritten += int(totals.get("unwritten", 0))
        self._mean += totals.get("mean", 0)
        self._signed += totals.get("signed", 0)
        if rows is not None and totals["row"] > 1:
            self._row = _place(rows.argmax(), rows.shape, origin), totals["row"]
        if totals["worst"] > self.worst:
            flat = places.take(at := excess.argmax())
            got = bits(found).take(at).view(found.dtype)
            self.worst, self._worst = totals["worst"], (flat, truth.shape, origin, got, own.take(flat))

    def _look_for_nan(self, found: torch.Tensor, nans: torch.Tensor, origin: list[int]) -> None:
        first, found = nans.flatten().nonzero()[0, 0], found.double()
        self.zeros_would_pass = False
        self.shows_nan |= bool((nans & ~found.isfinite()).any())
        place, got = _place(first, nans.shape, origin), found.take(first).item()
        self.hidden_nan = Failure("nan-lost", count=int(nans.sum()), place=place, got=got, expected=torch.nan)

    @property
    def bias(self) -> float:
        """The mean signed error, as a share of what is allowed."""
        return self._signed / max(self.values, 1)

    @property
    def _worst_element(self) -> dict[str, Any]:
        if not self._worst:
            return {}
        flat, shape, origin, got, expected = self._worst
        return {"place": _place(flat, shape, origin), "got": got.item(), "expected": expected.item()}

    @property
    def objection(self) -> Failure | None:
        if self.off:
            code, unwritten = "unwritten" if self._unwritten else "wrong-values", self._unwritten or None
            return Failure(code, count=self.off, total=self.values, unwritten=unwritten, **self._worst_element)
        if self.values >= _FEWEST_FOR_A_MEAN:
            if abs(self.bias) > 1:
                return Failure("biased", factor=self.bias, **self._worst_element)
            if (mean := self._mean / self.values) > 1:
                return Failure("mean-error", factor=mean, **self._worst_element)
        return self._row and Failure("row-error", row=self._row[0], factor=self._row[1], **self._worst_element)


def objection_in(tallies: list[Tally]) -> tuple[int, Failure] | None:
    """The first, with the number of its output."""
    is_shown = any(tally.shows_nan for tally in tallies)
    objections = (tally.objection or (None if is_shown else tally.hidden_nan) for tally in tallies)
    return next(((at, objection) for at, objection in enumerate(objections) if objection), None)


def _weigh(
    found: torch.Tensor, expected: Expectation
) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor, dict[str, torch.Tensor]]:
    """Each element's error as a share of what is allowed: for one element, for a mean, for a row's bias; and sums."""
    truth = expected.truth
    unwritten = (bits(found) == -1) & ~truth.isnan() & (found.itemsize > 1)  # 0/0 has those bits in float8
    largest, dtype, found = torch.finfo(found.dtype).max, found.dtype, found.double()
    is_lost_by_both = truth.isnan() & ~found.isfinite()  # (0 + 1) / 0 is infinite, and 0 / 0 + 1 / 0 is NaN
    # At the end of its dtype a result may overflow by a rounding, or be held at the largest value.
    found, truth = (side.where(truth.isinf(), side.clamp(-largest, largest)) for side in (found, truth))
    rounded, counts = truth.to(dtype).double(), ~is_lost_by_both & (found != truth)
    error = (found - truth).where(counts, 0.0).abs_()
    # Counted from the correctly rounded result, whose own error need not average out.
    drift = (found - rounded).where(counts, 0.0)
    # Beside a tie either neighbour is the rounding of a right value, and a row may hold just that value.
    near = NOISE_LIMIT * expected.noise + SHARED_LIMIT * expected.shared_in_row * expected.spread
    is_tie = error <= drift.abs() / 2 + near
    drift = drift.where(~is_tie, error.minimum(drift.abs()).copysign(drift))
    mean = (error / expected.mean_allowance()).where(counts, 0.0)
    bias, signed = (
        (drift * truth.sign() / expected.bias_allowance(shared)).where(counts, 0.0)
        for shared in (expected.shared_in_all, expected.shared_in_row)
    )
    sums = {"unwritten": unwritten.sum(), "mean": mean.sum(), "signed": bias.nansum()}
    excess = (error / expected.allowance()).nan_to_num_(nan=torch.inf, posinf=torch.inf)
    return excess.where(counts, 0.0), mean, signed, sums


def _place(flat: torch.Tensor, shape: torch.Size, origin: list[int]) -> list[int]:
    """In the whole output, from an index into the flattened chunk."""
    return [int(index) + start for index, start in zip(torch.unravel_index(flat.cpu(), shape), origin, strict=False)]
