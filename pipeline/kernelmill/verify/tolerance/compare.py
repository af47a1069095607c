"""Holds one output against its expectation, a chunk at a time."""

from dataclasses import dataclass

import torch

from kernelmill.execution.devices.storage import bits
from kernelmill.verify.tolerance.allowance import MEAN_ROUNDING_LIMIT, ROW_SLACK, SIGNED_ROUNDING_LIMIT, Expectation

_FEWEST_FOR_A_MEAN = 64


@dataclass
class Tally:
    values: int = 0
    off: int = 0
    worst: float = 0.0  # error over allowance
    worst_text: str = ""
    zeros_would_pass: bool = True
    _unwritten: int = 0
    _row_objection: str | None = None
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
            apart = _apart(found[at].item(), wanted.truth[at].item())
            self.worst, self.worst_text = worst, f"worst at {_place(places[at], truth.shape, origin)}: {apart}"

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
            row = _place(excess.argmax(), excess.shape, origin)
            self._row_objection = f"row {row} is off throughout, by {worst:.2g} times the allowed mean error"

    @property
    def bias(self) -> float:
        """The mean signed error, as a share of what is allowed."""
        return self._signed / max(self.values, 1)

    @property
    def objection(self) -> str | None:
        if self.off:
            unwritten = f" ({self._unwritten} from memory that was never written)" if self._unwritten else ""
            return f"{self.off} of {self.values} values off{unwritten}, {self.worst_text}"
        if self.values >= _FEWEST_FOR_A_MEAN:
            if abs(self.bias) > 1:
                return f"{biased(self.bias)}; {self.worst_text}"
            if (mean := self._mean / self.values) > 1:
                return f"the mean error is {mean:.2g} times what is allowed; {self.worst_text}"
        return self._row_objection and f"{self._row_objection}; {self.worst_text}"


def biased(bias: float) -> str:
    return f"values are too {'large' if bias > 0 else 'small'} throughout, by {abs(bias):.2g} times the allowed bias"


def _place(flat: torch.Tensor, shape: torch.Size, origin: list[int]) -> list[int]:
    """In the whole output, from an index into the flattened chunk."""
    return [int(index) + start for index, start in zip(torch.unravel_index(flat.cpu(), shape), origin, strict=False)]


def _apart(found: float, wanted: float) -> str:
    """Both numbers, with enough digits to differ."""
    if not isinstance(found, float):
        return f"{found} for {wanted}"
    digits = next((digits for digits in range(2, 17) if f"{found:.{digits}g}" != f"{wanted:.{digits}g}"), 16) + 1
    return f"{found:.{digits}g} for {wanted:.{digits}g}"
