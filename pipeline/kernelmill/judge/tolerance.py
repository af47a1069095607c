"""How far a right answer may lie from the oracle, calibrated on the case itself. docs/judging.md gives the reasons.

An element may be off by NOISE_LIMIT times the float32 noise of its row, plus, if the output is narrower than
float32, ROUNDING_LIMIT roundings to that dtype. Where the reference itself multiplies on float8 tensor cores, a
single element may also be off by what those cut from its terms.
"""

import functools
import math
from collections.abc import Iterator
from dataclasses import dataclass

import torch

from kernelmill.judge.reference import Inputs, Reference, in_precision, is_float

NOISE_LIMIT = 16
ROUNDING_LIMIT = 6
MEAN_ROUNDING_LIMIT = 2
SIGNED_ROUNDING_LIMIT = 1
ROW_SLACK = 1.75  # on those two, for one row: its elements may share a rounded factor
CLEAR_PASS = 0.3  # of the allowance; a correctly rounded half-precision result uses a sixth

_TF32 = 2.0**-11  # the most that one rounding changes a number, as a share of it
_FP8_CUT = 2.0**-14  # what float8 tensor cores cut from a term on average, as a share of the running sum
_LANES, _LONGEST_CHAIN = 32, 2**16  # the fewest that share a row's sum, and the most additions made one after another
_PROBES = 6  # a row of one element then shows under a sixteenth of its sensitivity once in 10^8
_NUDGE = 2.0**-30
_TERMS_SHARE = 0.6  # of rounded terms: just over what `_typical` gives where only chance cancels, which is 0.53
_SHORT_ROW, _STEP = 64, 2.0**-12


@dataclass(frozen=True)
class Expectation:
    """One output's truth in float64, with the two units of its allowance."""

    truth: torch.Tensor
    rounding: torch.Tensor  # by element
    noise: torch.Tensor  # by row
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


@dataclass(frozen=True)
class Output:
    dtype: torch.dtype
    terms: float = 1  # about how many values are summed into each element
    mixed: int = 1  # how many values meet in one row's maximum, mean or sum

    @property
    def growth(self) -> float:
        """How many roundings a sum of like signs is off by, if it is taken in the worst order that is usual."""
        return max(math.sqrt(min(max(self.terms, self.mixed / _LANES), _LONGEST_CHAIN)) / 4, 1)


def expect(reference: Reference, inputs: Inputs, outputs: list[Output], seed: int | None) -> list[Expectation]:
    """Without a seed the op's sensitivity is not probed, and the allowance is a lower bound."""
    wide = in_precision(inputs, torch.float64)
    truths = reference.oracle(wide)
    yardstick = reference.yardstick(inputs)
    tf32 = reference.spec.precision == "tf32" and any(is_float(v) and v.dtype == torch.float32 for v in inputs.values())
    nothing = torch.zeros((), dtype=torch.float64, device=truths[0].device)
    swings = [nothing] * len(truths) if seed is None else _sensitivities(reference, wide, truths, seed)
    has_short_rows = any(truth.ndim == 0 or truth.shape[-1] < _SHORT_ROW for truth in truths)
    nearby = list(_nearby(reference, inputs, seed)) if seed is not None and yardstick and has_short_rows else []
    logits = [wide[name] for name, tensor in reference.spec.tensors.items() if tensor.values == "logits"]
    terms, on_fp8_cores = reference.rounded_terms(wide), reference.uses_fp8_cores(inputs)
    expectations = []
    for at, (truth, output, swing) in enumerate(zip(truths, outputs, swings, strict=True)):
        if not output.dtype.is_floating_point or not truth.numel():
            expectations.append(Expectation(truth, nothing, nothing, yardstick[at] if yardstick else None))
            continue
        truth, limits = truth.double(), torch.finfo(output.dtype)
        working = torch.finfo(torch.float64 if limits.bits == 64 else torch.float32)
        size, unit = _finite(truth), working.eps / 2
        peak = _row_max(size)
        estimates = [
            (_TF32 if tf32 else unit) * torch.maximum(peak, _row_max(swing)),
            unit * output.growth * peak,
            # The swing is the root of the summed squares of the terms, so this bounds the sum of their sizes.
            unit * (output.terms * _row_mean(swing.square())).sqrt(),
        ]
        if yardstick and limits.bits < 64:
            estimates += [
                _row_max(_finite(rough[at].double() - exact[at])) for rough, exact in [(yardstick, truths), *nearby]
            ]
        # A loss is log-sum-exp less a logit, so it carries a rounding of the logits however small it is.
        estimates += [unit * _finite(given).max() for given in logits if given.ndim > truth.ndim and given.numel()]
        noise = functools.reduce(torch.maximum, estimates).clamp(min=working.tiny)  # a GPU may flush what is smaller
        rounding = nothing
        if limits.bits < 32 or on_fp8_cores:
            eps = max(limits.eps, torch.finfo(torch.bfloat16).eps) if on_fp8_cores else limits.eps  # they give no more
            least = _typical(size).maximum(_TERMS_SHARE * _finite(terms[at]) if terms else nothing)
            rounding = size.maximum(least.clamp(min=limits.tiny)).mul_(eps / 2)
        cut = _FP8_CUT * _row_max(swing) if on_fp8_cores else 0.0
        expectations.append(Expectation(truth, rounding, noise, cut=cut))
    return expectations


def overflows(reference: Reference, inputs: Inputs, dtypes: list[torch.dtype]) -> bool:
    """Whether the true result comes near the end of its dtype, or torch itself loses it on the way."""
    truths, yardstick = reference.oracle(inputs), reference.yardstick(inputs)
    for truth, dtype, rough in zip(truths, dtypes, yardstick or truths, strict=True):
        if dtype.is_floating_point:
            beyond = (truth.abs() > torch.finfo(dtype).max / 2) | ~rough.double().isfinite()
            if (truth.isfinite() & beyond).any():
                return True
    return False


def _sensitivities(reference: Reference, wide: Inputs, truths: list[torch.Tensor], seed: int) -> list[torch.Tensor]:
    """How far each output moves when every input is nudged at random, per unit of the nudge.

    Of a nudge and its opposite the smaller effect counts: at a jump, such as floor's, only one has any.
    """
    generator = torch.Generator(truths[0].device).manual_seed(seed)
    swings = [torch.zeros_like(truth, dtype=torch.float64) for truth in truths]
    for _ in range(_PROBES):
        nudges = {
            name: torch.randn(value.shape, generator=generator, device=value.device).mul_(_NUDGE)
            for name, value in wide.items()
            if is_float(value)
        }
        sides = [
            reference.oracle(wide | {n: wide[n] * (1 + sign * nudge.double()) for n, nudge in nudges.items()})
            for sign in (1, -1)
        ]
        for swing, truth, up, down in zip(swings, truths, *sides, strict=True):
            if truth.is_floating_point():
                moved = torch.minimum(_finite(up - truth), _finite(down - truth))
                torch.maximum(swing, moved / _NUDGE, out=swing)
    return swings


def _nearby(reference: Reference, inputs: Inputs, seed: int) -> Iterator[tuple[list[torch.Tensor], list[torch.Tensor]]]:
    """The yardstick and the oracle at inputs close by: in a short row, torch's own error may be small by luck."""
    floats = {name: value.float() for name, value in inputs.items() if is_float(value)}
    for probe in range(_PROBES):
        moved = dict(inputs)
        for at, (name, value) in enumerate(floats.items()):
            generator = torch.Generator(value.device).manual_seed(seed + _PROBES * (at + 1) + probe)
            moved[name] = value * (1 + _STEP * torch.randn(value.shape, generator=generator, device=value.device))
        if rough := reference.yardstick(moved):
            yield rough, reference.oracle(moved)


def _finite(values: torch.Tensor) -> torch.Tensor:
    """Sizes, with 0 for inf and NaN."""
    return values.abs().nan_to_num_(nan=0.0, posinf=0.0)


def _row_max(values: torch.Tensor) -> torch.Tensor:
    return values.amax(-1, keepdim=True)


def _row_mean(values: torch.Tensor) -> torch.Tensor:
    return values.mean(-1, keepdim=True)


def _typical(sizes: torch.Tensor) -> torch.Tensor:
    """Each row's geometric mean, zeros aside: near the spread of signed sums, far under the peak of a softmax."""
    logs = sizes.log().nan_to_num_(neginf=math.nan, nan=math.nan)
    return logs.nanmean(-1, keepdim=True).exp().nan_to_num_(nan=0.0)
