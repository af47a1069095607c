"""What is right once NaN has been planted in an input."""

import contextlib
from dataclasses import dataclass, replace

import torch

from kernelmill.errors import SpecError
from kernelmill.verify.oracle.nans import with_value
from kernelmill.verify.oracle.reference import Inputs, Reference
from kernelmill.verify.tolerance.allowance import Allowance
from kernelmill.verify.tolerance.compare import Expectation

_OTHER_VALUES = (1000.0, -1000.0, 0.25)


@dataclass(frozen=True)
class PlantedNan:
    name: str
    places: torch.Tensor
    clean: Inputs

    def rule(self, reference: Reference, allowance: Allowance) -> "NanRule":
        before = reference.oracle(self.clean)
        if [truth.shape for truth in before] != [truth.shape for truth in allowance.truths]:
            return NanRule(frees_floats=True, frees_integers=True)
        earlier = [truth.isnan() for truth in before]
        is_undefined = allowance.facts.overflows  # it has cast the NaN to an integer
        frees_integers = is_undefined or allowance.facts.decides_on_nan
        if not any(bool((truth.isnan() & ~nans).any()) for truth, nans in zip(allowance.truths, earlier, strict=True)):
            return NanRule(frees_floats=is_undefined, frees_integers=frees_integers)
        torchs = reference.returned(self.clean | {self.name: with_value(self.clean[self.name], self.places, torch.nan)})
        is_lost_by_torch = not any(bool((own.isnan() & ~nans).any()) for own, nans in zip(torchs, earlier, strict=True))
        if is_lost_by_torch or not self._matters(reference, before):  # if not, the reference masks by multiplying
            return NanRule(frees_floats=True, frees_integers=True)
        return NanRule(frees_floats=True, frees_integers=frees_integers, earlier=earlier)

    def _matters(self, reference: Reference, before: list[torch.Tensor]) -> bool:
        """Whether a finite value in its place could change the result."""
        given = self.clean[self.name]
        for value in _OTHER_VALUES:
            value = max(min(value, torch.finfo(given.dtype).max), torch.finfo(given.dtype).min)
            with contextlib.suppress(SpecError):
                after = reference.oracle(self.clean | {self.name: with_value(given, self.places, value)})
                for a, b in zip(after, before, strict=True):
                    if a.shape != b.shape or ((a.double() - b.double()).abs() > 0).any():
                        return True
        return False


@dataclass(frozen=True)
class NanRule:
    frees_floats: bool
    frees_integers: bool
    earlier: list[torch.Tensor] | None = None  # if the NaN has to show: by output, those that are there without it

    def applied(self, expectations: list[Expectation], dtypes: list[torch.dtype]) -> list[Expectation]:
        changed = []
        for at, (expected, dtype) in enumerate(zip(expectations, dtypes, strict=True)):
            if self.frees_floats if dtype.is_floating_point else self.frees_integers:
                expected = replace(expected, free=torch.ones_like(expected.truth, dtype=torch.bool))
            if self.earlier:  # but not where a tie may keep it out
                lowest = expected.span[0] if expected.span else expected.truth
                expected = replace(expected, nans=lowest.isnan() & ~self.earlier[at])
            changed.append(expected)
        return changed
