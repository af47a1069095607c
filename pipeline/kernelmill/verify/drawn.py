"""A case with its inputs drawn, and the answers that are right for them."""

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import replace

import torch

from kernelmill.errors import RefusedCase, SpecError
from kernelmill.execution.devices.storage import any_set
from kernelmill.spec.case import ABSENT, Case
from kernelmill.verify.cases.sizes import cost, is_large
from kernelmill.verify.cases.values import INTEGER_RANGES, NAN, UNIT, UNUSED_NAN
from kernelmill.verify.harness import Harness
from kernelmill.verify.oracle.chunks import Chunk, chunks, region
from kernelmill.verify.oracle.nans import places_for_nan, with_value
from kernelmill.verify.tolerance.allowance import CLEAR_PASS, DEPTHS, FEW, ORACLE, THOROUGH, TORCH, Allowance
from kernelmill.verify.tolerance.compare import Expectation, Tally, objection_in
from kernelmill.verify.tolerance.nans import NanRule, PlantedNan

_KEPT_ELEMENTS, _SHARED_ELEMENTS = 2**22, 2**27  # an oracle that is kept takes 16 to 32 bytes for each
_KEPT_SHARE = 8  # of what the device could judge at once


class DrawnCase:
    """Ranges that the reference cannot take are given up, so `case` may be plainer than the one that was asked for.

    Raises RefusedCase if the reference does not take it even so. One that is `shared` among kernels keeps its
    oracle at larger sizes, and at any size if that is made in one piece.
    """

    _kept: list[tuple[Chunk, Allowance]]
    _depths: set[int]  # that can add something in any chunk
    _largest: float  # the most elements of an input or a result
    _may_keep: bool
    _may_excuse_anything: bool

    def __init__(
        self, harness: Harness, case: Case, batch_axes: Sequence[str] | None = None, *, shared: bool = False
    ) -> None:
        self._harness, self._is_shared = harness, shared
        self._batch_axes = harness.spec.batch_axes if batch_axes is None else batch_axes
        with harness.working(case):
            self._settle(case)

    @property
    def has_ties(self) -> bool:
        """Whether the reference has made a choice that a kernel may make another way."""
        return any(allowance.has_ties for _, allowance in self._allowances())

    def next(self) -> "DrawnCase":
        """The same case with other values."""
        return DrawnCase(self._harness, self.case.model_copy(update={"seed": self.case.seed + 1}), self._batch_axes)

    def judge(self, found: list[torch.Tensor]) -> list[Tally]:
        """Deeper only as far as the answer is in doubt. A large case is not run again just to measure its margin."""
        wants_margin = not is_large(self._harness.spec, self.case)
        has_room = self._largest <= min(_SHARED_ELEMENTS, self._harness.budget.elements / _KEPT_SHARE)
        keeps_at_once = self._may_keep or self._is_one_piece()
        try:
            for depth in (depth for depth in DEPTHS if depth in self._depths):
                if not self._kept and (keeps_at_once or (has_room and depth > ORACLE)):
                    self._kept = list(self._allowances())  # each depth builds on the last
                tallies = self.tally(found, depth)
                worst = max(tally.worst for tally in tallies)
                if not objection_in(tallies) and (depth >= FEW or worst <= CLEAR_PASS or not wants_margin):
                    break
                if depth >= TORCH and not (math.isfinite(worst) or self._may_excuse_anything):
                    break
            return tallies
        finally:
            if not self._may_keep:
                self._kept = []

    def tally(self, found: list[torch.Tensor], depth: int = THOROUGH) -> list[Tally]:
        tallies = [Tally() for _ in found]
        for origins, parts, expectations in self.expectations(found, depth):
            for tally, origin, part, expected in zip(tallies, origins, parts, expectations, strict=True):
                tally.add(part, expected, origin)
        return tallies

    def expectations(
        self, found: list[torch.Tensor], depth: int = THOROUGH, first: int = 0
    ) -> Iterator[tuple[list[list[int]], list[torch.Tensor], list[Expectation]]]:
        """For each chunk from `first`: where it begins in each output, its part of `found`, and what is right there."""
        for chunk, allowance in itertools.islice(self._allowances(), first, None):
            pairs = list(zip(found, allowance.truths, strict=True))
            origins = [chunk.origin_in(whole, truth, self._harness.spec) for whole, truth in pairs]
            parts = [region(whole, origin, truth) for (whole, truth), origin in zip(pairs, origins, strict=True)]
            expectations = allowance.expectations(parts, depth)
            self._may_excuse_anything |= allowance.may_excuse_anything
            self._depths.update(allowance.depths)
            if self._nan_rule:
                expectations = self._nan_rule.applied(expectations, [whole.dtype for whole in found])
            else:
                expectations = self._without_undefined_gradients(expectations)
            yield origins, parts, expectations

    def _without_undefined_gradients(self, expectations: list[Expectation]) -> list[Expectation]:
        """Autograd gives NaN for 0 times infinity, as at the root of 0, where a kernel may well give a number."""
        last = len(self.outline.outputs)
        undefined = {at: expectations[at].truth.isnan() for at in range(last - len(self.outline.gradients), last)}
        for at in itertools.compress(undefined, any_set(*([nans.any()] for nans in undefined.values()))):
            nans, free = undefined[at], expectations[at].free
            expectations[at] = replace(expectations[at], free=nans if free is None else nans | free)
        return expectations

    def _settle(self, case: Case) -> None:
        wished, is_wrap_meant = case, False
        while True:
            wild = [name for name, within in case.ranges.items() if within != UNIT]
            try:
                self._draw(case)
            except RefusedCase:
                if not wild:
                    raise
                case = _with_range(case, wild[case.seed % len(wild)], None)
                continue
            wild = [name for name in wild if case.ranges[name] not in (ABSENT, "highest")]
            if not wild or self._nan_rule or self._harness.reference.has_check:
                return
            wide = [name for name in wild if self._is_wide_integer(name)]
            troubles = [(allowance.overflows, allowance.facts.wraps) for _, allowance in self._allowances()]
            if any(overflows for overflows, _ in troubles):
                name = wild[case.seed % len(wild)]
                wished = case = _with_range(case, name, case.ranges[name] if name in wide else None)
            elif not (wide and any(wraps for _, wraps in troubles)) or is_wrap_meant:
                return
            elif case is wished and self._wraps_even_so(case, wide):
                is_wrap_meant = True
            else:
                name = min(wide, key=lambda name: INTEGER_RANGES.index(case.ranges[name]))
                case = _with_range(case, name, case.ranges[name])

    def _is_wide_integer(self, name: str) -> bool:
        return self.case.ranges[name] in INTEGER_RANGES and not self.inputs[name].is_floating_point()

    def _wraps_even_so(self, case: Case, wide: list[str]) -> bool:
        """With small integers, as a hash does, or `(byte & 15) - 8`."""
        try:
            self._draw(case.model_copy(update={"ranges": case.ranges | dict.fromkeys(wide, UNIT)}))
        except RefusedCase:
            return False
        return any(allowance.facts.wraps for _, allowance in self._allowances())

    def _draw(self, case: Case) -> None:
        reference = self._harness.reference
        self.case, self.inputs = case, reference.inputs(case)
        self._kept, self._depths = [], {ORACLE}
        self._nan_rule: NanRule | None = None
        self._may_excuse_anything, planted = False, None
        try:
            for name, within in case.ranges.items():
                if within in (NAN, UNUSED_NAN):
                    places = places_for_nan(reference, self.inputs, name, within, case.seed)
                    if places is None:
                        raise RefusedCase(f"{name} has no place for a NaN")
                    planted, self._batch_axes = PlantedNan(name, places, self.inputs), ()
                    self.inputs = self.inputs | {name: with_value(self.inputs[name], places, torch.nan)}
            self.outline = reference.outline(case, self.inputs)
        except SpecError as error:
            raise RefusedCase(str(error)) from error
        self._reference = reference.with_constants_of(self.outline)
        sizes = cost(self._harness.spec, case).elements, *(tensor.numel() for tensor in self.outline.tensors)
        self._largest = max(sizes)
        is_kept_for_others = self._is_shared and (sizes[0] <= _SHARED_ELEMENTS or self._is_one_piece())
        self._may_keep = is_kept_for_others or self._largest <= _KEPT_ELEMENTS
        if planted:
            ((_, allowance),) = self._allowances()
            self._nan_rule = planted.rule(self._reference, allowance)

    def _chunks(self) -> Iterator[Chunk]:
        reference, room = self._harness.reference, self._harness.budget.elements
        return chunks(reference, self._batch_axes, self.case, self.inputs, self.outline, room)

    def _is_one_piece(self) -> bool:
        return len(list(itertools.islice(self._chunks(), 2))) == 1

    def _allowances(self) -> Iterator[tuple[Chunk, Allowance]]:
        seed = self.case.seed + 2**30  # not the stream that the inputs came from
        large = is_large(self._harness.spec, self.case)
        fresh = (
            (chunk, Allowance(self._reference, chunk.inputs, self.outline, seed + (chunk.start or 0), is_large=large))
            for chunk in self._chunks()
        )
        if not self._kept and self._may_keep:
            self._kept = list(fresh)
        return iter(self._kept) if self._kept else fresh


def _with_range(case: Case, name: str, too_wide: str | None) -> Case:
    """The next narrower range of integers, or else plain values."""
    within = INTEGER_RANGES[INTEGER_RANGES.index(too_wide) + 1] if too_wide else UNIT
    return case.model_copy(update={"ranges": case.ranges | {name: within}})
