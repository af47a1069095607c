"""How far a right answer may lie from the oracle, calibrated on the case itself. docs/judging.md gives the reasons.

An element may be off by NOISE_LIMIT times the float32 noise of its row, plus, if the output is narrower than
float32, ROUNDING_LIMIT roundings to that dtype. Where the reference itself multiplies on float8 tensor cores, a
single element may also be off by what those cut from its terms.
"""

import functools
import math
from dataclasses import dataclass

import torch

from kernelmill.verify.oracle.reference import Inputs, Reference, in_precision, is_float
from kernelmill.verify.tolerance.compare import NOISE_LIMIT, Expectation
from kernelmill.verify.tolerance.probes import Response, errors_nearby, finite_sizes, responses

CLEAR_PASS = 0.3  # of the allowance; a correctly rounded half-precision result uses a sixth

_TF32, _FLOAT64 = 2.0**-11, 2.0**-53  # the most that one rounding changes a number, as a share of it
_FP8_CUT = 2.0**-14  # what float8 tensor cores cut from a term on average, as a share of the running sum
_LANES, _LONGEST_CHAIN = 32, 2**16  # the fewest that share a row's sum, and the most additions made one after another
_TERMS_SHARE = 0.6  # of rounded terms: just over what `_typical` gives where only chance cancels, which is 0.53
_NONLINEARITY_LIMIT = 2  # a right answer may lie just where the furthest probe did
_SHORT_ROW = 64


@dataclass(frozen=True)
class Output:
    dtype: torch.dtype
    terms: float = 1  # about how many values are summed into each element
    mixed: int = 1  # how many values meet in one row's maximum, mean or sum

    @property
    def growth(self) -> float:
        """How many roundings a sum of like signs is off by, if it is taken in the worst order that is usual."""
        return max(math.sqrt(min(max(self.terms, self.mixed / _LANES), _LONGEST_CHAIN)) / 4, 1)


def expect(
    reference: Reference, inputs: Inputs, outputs: list[Output], seed: int | None, *, thorough: bool = False
) -> list[Expectation]:
    """The allowance is a lower bound unless there is a seed, with which the op is probed, and that is `thorough`."""
    wide = in_precision(inputs, torch.float64)
    truths = reference.oracle(wide)
    baseline = reference.baseline(inputs)
    tf32 = reference.spec.precision == "tf32" and any(is_float(v) and v.dtype == torch.float32 for v in inputs.values())
    nothing = torch.zeros((), dtype=torch.float64, device=truths[0].device)
    unprobed = [Response(nothing, nothing)] * len(truths)
    probed = unprobed if seed is None else responses(reference, wide, truths, seed, thorough=thorough)
    longest = reference.longest_product(inputs) if thorough else 0  # attention may have 2 keys, yet scores of 128 terms
    has_short_rows = any(truth.ndim == 0 or truth.shape[-1] < _SHORT_ROW for truth in truths)
    nearby = list(errors_nearby(reference, inputs, seed)) if seed is not None and baseline and has_short_rows else []
    logits = [wide[name] for name, tensor in reference.spec.tensors.items() if tensor.values == "logits"]
    floats = [given for given in wide.values() if is_float(given) and given.numel()]
    terms, on_fp8_cores = reference.rounded_terms(wide), reference.uses_fp8_cores(inputs)
    expectations = []
    for at, (truth, output, response) in enumerate(zip(truths, outputs, probed, strict=True)):
        if not output.dtype.is_floating_point or not truth.numel():
            expectations.append(Expectation(truth, nothing, nothing, baseline[at] if baseline else None))
            continue
        truth, limits = truth.double(), torch.finfo(output.dtype)
        working = torch.finfo(torch.float64 if limits.bits == 64 else torch.float32)
        size, unit, sensitivity = finite_sizes(truth), working.eps / 2, response.sensitivity
        peak = _row_max(size)
        estimates = [
            (_TF32 if tf32 else unit) * torch.maximum(peak, _row_max(sensitivity)),
            unit * output.growth * peak,
            # The sensitivity is the root of the summed squares of the terms, so this bounds the sum of their sizes.
            unit * (max(output.terms, longest) * _row_mean(sensitivity.square())).sqrt(),
            response.nonlinearity * (_NONLINEARITY_LIMIT / NOISE_LIMIT),
        ]
        if baseline and limits.bits < 64:
            estimates += [_row_max(finite_sizes(baseline[at].double() - truth))]
            estimates += [_row_max(errors[at]) for errors in nearby]
        # A loss is log-sum-exp less a logit, so it carries a rounding of the logits however small it is.
        estimates += [unit * finite_sizes(given).max() for given in logits if given.ndim > truth.ndim and given.numel()]
        if thorough:  # the oracle's own sums can cancel to nothing, as 1 + tanh(-20) does
            estimates += [(_FLOAT64 * finite_sizes(given).max()).where(peak == 0, 0.0) for given in floats]
        noise = functools.reduce(torch.maximum, estimates).clamp(min=working.tiny)  # a GPU may flush what is smaller
        rounding = nothing
        if limits.bits < 32 or on_fp8_cores:
            eps = max(limits.eps, torch.finfo(torch.bfloat16).eps) if on_fp8_cores else limits.eps  # they give no more
            least = _typical(size).maximum(_TERMS_SHARE * finite_sizes(terms[at]) if terms else nothing)
            rounding = size.maximum(least.clamp(min=limits.tiny)).mul_(eps / 2)
        cut = _FP8_CUT * _row_max(sensitivity) if on_fp8_cores else 0.0
        if on_fp8_cores and _repeats_a_row(wide):  # a mean is then of one sum many times over, and evens nothing out
            noise, cut = noise + cut, 0.0
        expectations.append(Expectation(truth, rounding, noise, cut=cut))
    return expectations


def overflows(reference: Reference, inputs: Inputs, dtypes: list[torch.dtype]) -> bool:
    """Whether the true result comes near the end of its dtype, or torch itself loses it on the way."""
    truths, baseline = reference.oracle(inputs), reference.baseline(inputs)
    for truth, dtype, rough in zip(truths, dtypes, baseline or truths, strict=True):
        if dtype.is_floating_point:
            beyond = (truth.abs() > torch.finfo(dtype).max / 2) | ~rough.double().isfinite()
            if (truth.isfinite() & beyond).any():
                return True
    return False


def _repeats_a_row(inputs: Inputs) -> bool:
    """Whether some matrix is one row throughout, as a broadcast view is."""
    return any(is_float(x) and x.ndim > 1 and len(x) > 1 and bool((x == x[:1]).all()) for x in inputs.values())


def _row_max(values: torch.Tensor) -> torch.Tensor:
    return values.amax(-1, keepdim=True)


def _row_mean(values: torch.Tensor) -> torch.Tensor:
    return values.mean(-1, keepdim=True)


def _typical(sizes: torch.Tensor) -> torch.Tensor:
    """Each row's geometric mean, zeros aside: near the spread of signed sums, far under the peak of a softmax."""
    logs = sizes.log().nan_to_num_(neginf=math.nan, nan=math.nan)
    return logs.nanmean(-1, keepdim=True).exp().nan_to_num_(nan=0.0)
