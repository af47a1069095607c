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
        arisen = [truth.isnan() & ~clean.isnan() for truth, clean in zip(allowance.truths, before, strict=True)]
        is_undefined = allowance.facts.overflows  # it has cast the NaN to an integer
        frees_integers = is_undefined or allowance.facts.decides_on_nan
        if not any(bool(places.any()) for places in arisen):
            return NanRule(frees_floats=is_undefined, frees_integers=frees_integers)
        if not self._matters(reference, before):  # the reference masks by multiplying
            return NanRule(frees_floats=True, frees_integers=True)
        return NanRule(frees_floats=True, frees_integers=frees_integers, arisen=arisen)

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
    arisen: list[torch.Tensor] | None = None  # by output: the kernel has to show the NaN in one of these places

    def applied(self, expectations: list[Expectation], dtypes: list[torch.dtype]) -> list[Expectation]:
        changed = []
        for at, (expected, dtype) in enumerate(zip(expectations, dtypes, strict=True)):
            if self.frees_floats if dtype.is_floating_point else self.frees_integers:
                expected = replace(expected, free=torch.ones_like(expected.truth, dtype=torch.bool))
            changed.append(replace(expected, nans=self.arisen[at]) if self.arisen else expected)
        return changed
