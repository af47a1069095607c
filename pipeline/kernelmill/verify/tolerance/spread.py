"""How far runs of the reference with a right kernel's errors lie from the oracle, for one output."""

import math

import torch

from kernelmill.verify.oracle.sums import finite_sizes, is_large_and_finite
from kernelmill.verify.tolerance.compare import NOISE_LIMIT, Expectation

NUDGE = 2.0**-30  # small enough for any op to be linear; its effect is scaled up to that of a rounding
# 256 float32 roundings. A sum of 128 like terms, taken one by one, typically strays as far as a push of 28 moves it,
# and further than all of twelve such pushes once in 10^8.
PUSH = 2.0**-16

_MOST_FLUSHED = 2.0**-64  # a kernel that loses more has to scale its values first
_NONLINEARITY_LIMIT = 2  # a right answer may lie just where the furthest push did


class Spread:
    """It only grows as runs are added."""

    def __init__(self, truth: torch.Tensor, dtype: torch.dtype, *, on_fp8_cores: bool) -> None:
        self._truth, self._dtype = truth, dtype
        self._nothing = torch.zeros((), dtype=torch.float64, device=truth.device)
        self._noise = self._narrow = self._shared_in_row = self._shared_in_all = self._rounding = self._nothing
        self._free: torch.Tensor | None = None
        self.is_smooth = dtype.is_floating_point and dtype.itemsize > 1 and bool(truth.numel())
        if not self.is_smooth:
            return
        limits, working = torch.finfo(dtype), torch.finfo(torch.float64 if dtype == torch.float64 else torch.float32)
        size, self._unit = finite_sizes(truth).clamp_(max=limits.max), working.eps / 2
        self._noise = (self._unit * _row_max(size)).clamp(min=working.tiny)  # a GPU may flush what is smaller
        if limits.bits < 32 or on_fp8_cores:
            eps = max(limits.eps, torch.finfo(torch.bfloat16).eps) if on_fp8_cores else limits.eps  # they give no more
            self._rounding = size.maximum(_typical(size).clamp(min=limits.tiny)).mul_(eps / 2)

    def add_nudged(self, result: torch.Tensor) -> None:
        if self.is_smooth:
            moved = _row_max(finite_sizes(result - self._truth)) * (self._unit / NUDGE)
            self._noise = self._noise.maximum(moved)

    def add_pushed(self, nudged: torch.Tensor, pushed: torch.Tensor, sign: int) -> None:
        """Nothing where the op is linear; but one rounding of a score of 10^7 multiplies its softmax weight by e."""
        if self.is_smooth and self._dtype != torch.float64:
            moved, foretold = pushed - self._truth, (nudged - self._truth) * (sign * PUSH / NUDGE)
            beyond = torch.minimum(finite_sizes(moved), finite_sizes(moved - foretold))
            self._noise = self._noise.maximum(beyond * (_NONLINEARITY_LIMIT / NOISE_LIMIT))

    def add_exact(self, result: torch.Tensor) -> None:
        """Of a run whose error a right kernel may make to the digit, so that it needs little margin."""
        if self.is_smooth and self._dtype != torch.float64:
            self._noise = self._noise.maximum(finite_sizes(result - self._truth) * (_NONLINEARITY_LIMIT / NOISE_LIMIT))

    def add_flushed(self, result: torch.Tensor) -> None:
        """A softmax weight of 1e-39 may be 0, and with it a whole row of products that float32 could hold."""
        if self.is_smooth and self._dtype != torch.float64:
            self._noise = self._noise.maximum(_row_max(finite_sizes(result - self._truth)).clamp_(max=_MOST_FLUSHED))

    def add_rounded(self, result: torch.Tensor) -> None:
        """Of a run with 16-bit roundings on the way, but not yet of its result."""
        if not self.is_smooth:
            return
        self.add_overflows(result)
        error = (result - self._truth).nan_to_num_(nan=0.0, posinf=0.0, neginf=0.0)
        self._narrow = self._narrow.maximum(error.abs())
        # As a bias is weighed.
        error /= self._narrow.maximum(self._rounding).clamp_(min=torch.finfo(torch.float64).tiny)
        shared = self._truth.sign().mul_(error).nansum(-1, keepdim=True) / error.abs_().sum(-1, keepdim=True)
        self._shared_in_row = self._shared_in_row.fmax(shared.abs())
        self._shared_in_all = self._shared_in_all.fmax(shared.nanmean().abs())

    def add_torchs(self, result: torch.Tensor, *, is_narrow: bool) -> None:
        """`is_narrow` if it may have rounded to 16 bits on the way."""
        if not self.is_smooth or self._dtype == torch.float64:
            return
        error = result.double() - self._truth
        if is_narrow:
            limits = torch.finfo(self._dtype)
            last = self._truth.abs().clamp_(min=limits.tiny).mul_(limits.eps / 2)
            beyond = last.neg_().add_(error.abs()).clamp_(min=0).copysign_(error).nan_to_num_(0, 0, 0)
            del error
            self.add_rounded(beyond.add_(self._truth))
        else:
            self._noise = self._noise.maximum(_row_max(finite_sizes(error)))

    def add_overflows(self, result: torch.Tensor) -> None:
        """Where a right way to compute the op loses the result, a kernel may too."""
        if self._dtype.is_floating_point and not is_large_and_finite(result):
            lost = ~result.double().isfinite() & self._truth.isfinite()
            lost |= result.double().isnan() & self._truth.isinf()
            self._set_free(lost)

    def add_saturated(self, result: torch.Tensor) -> None:
        """Where the oracle has lost a result that the dtype could hold, it cannot say what is right."""
        if self._dtype.is_floating_point:
            self._set_free(~self._truth.isfinite() & (result.double().abs() <= torch.finfo(self._dtype).max))

    def expectation(self) -> Expectation:
        spread = self._nothing if self._narrow is self._nothing else self._narrow.maximum(_typical(self._narrow))
        # A mean keeps this much of independent errors, even if they have cancelled in the few runs so far.
        in_row, in_all = (max(count, 1) ** -0.5 for count in (math.prod(self._truth.shape[-1:]), self._truth.numel()))
        shares = self._shared_in_row.clamp(min=in_row), self._shared_in_all.clamp(min=in_all)
        return Expectation(self._truth, self._noise, self._rounding, spread, *shares, free=self._free)

    def _set_free(self, places: torch.Tensor) -> None:
        self._free = places if self._free is None else self._free | places


def _row_max(values: torch.Tensor) -> torch.Tensor:
    return values.amax(-1, keepdim=True)


def _typical(sizes: torch.Tensor) -> torch.Tensor:
    """Each row's geometric mean, zeros aside: near the spread of signed sums, far under the peak of a softmax."""
    logs = sizes.log().nan_to_num_(neginf=math.nan, nan=math.nan)
    return logs.nanmean(-1, keepdim=True).exp().nan_to_num_(nan=0.0)
