"""The cases that every validation has, whatever its seed: special values, each layout, and one axis changed alone."""

import random
from collections.abc import Iterator
from dataclasses import replace

from kernelmill.execution.devices.base import Budget
from kernelmill.spec.binding import BATCH
from kernelmill.spec.case import ABSENT, Case
from kernelmill.spec.inputs import Choice, DType
from kernelmill.spec.model import Spec
from kernelmill.verify.cases.layouts import DENSE, layouts_of, wherever_allowed
from kernelmill.verify.cases.ranges import ranges_of, special_ranges_of
from kernelmill.verify.cases.sizes import allowed, around, fits, ladder, outer_axes, resized, widest_dtype
from kernelmill.verify.cases.values import NAN, UNUSED_NAN

_ROWS, _ROW = (5, 6, 7), (37, 41, 45)  # enough rows for each pattern of values, and no size that fills a block
_FEW = (2, 3)
_TINY_DRAWS = 6
_TAIL_ROWS = 16  # a decade to a row, with each sign
_FAR_APART = 2**15 + 1
_LONG = Budget(elements=2**18, volume=2**22, rows=1e9)


class SpecialCases:
    """`fallback` has the sizes to take where no others keep the spec."""

    def __init__(self, spec: Spec, budget: Budget, fallback: Case, rng: random.Random) -> None:
        self._spec, self._budget, self._fallback, self._rng = spec, budget, fallback, rng
        self._variants = list(self._each_dtype_and_choice())
        self._plain = self._sized(self._variants[0])

    def plain_ones(self) -> list[Case]:
        """Small ones that show each dtype and each choice."""
        return list(map(self._sized, self._variants))

    def steps(self) -> Iterator[Case]:
        """Pairs that differ in one axis alone, short and then long. A choice that a kernel has cached must not hold.

        The long ones also have ties, side by side and far apart.
        """
        spec = self._spec
        budget = replace(_LONG, elements=min(_LONG.elements, self._budget.elements), rows=self._budget.rows)
        budget = replace(budget, volume=min(budget.volume, self._budget.volume))
        for axis in spec.limits:
            base = self._sized(self._variants[0], few=len(spec.limits) > 2)
            sizes = [size for size in ladder(spec, axis) if 0 < size <= _FAR_APART]
            cases = [case for size in sizes if fits(spec, case := resized(base, {axis: size}), budget)]
            if len(cases) > 1:
                short = min(cases[:-1], key=lambda case: abs(case.axes[axis] - 16))
                yield self._with(short, {})
                yield self._with(cases[-1], self._everywhere("peaks", base.dtype))

    def values(self) -> Iterator[Case]:
        spec, plain = self._spec, self._plain
        yield from self._zeros_and_tails()
        yield from self._nans()
        for within in "full", "repeated", "marked", "all-marked", "lowest", "highest", "all-zero", "peaks":
            for dtype in spec.dtypes if within == "full" else [plain.dtype]:
                if ranges := self._everywhere(within, dtype):
                    sized = self._sized(plain.model_copy(update={"dtype": dtype}), longer=within == "full")
                    yield self._with(sized, ranges)
        for name, tensor in spec.tensors.items():
            if tensor.optional:
                yield self._with(plain, {name: ABSENT})
            if "masked" in ranges_of(tensor) and (longest := self._longest_rows(name)):
                yield self._with(longest, {name: "masked"})

    def outliers(self, long_ones: list[Case]) -> Iterator[Case]:
        """A long row's ends often have code of their own, whose faults show if a value there outweighs the rest."""
        for name in list(self._everywhere("outliers", self._plain.dtype))[:1]:
            last = self._spec.tensors[name].shape[-1:]
            cases = [case for case in long_ones if last and last[0] in case.axes]
            if cases:
                axis = str(last[0])
                longest = max(cases, key=lambda case: case.axes[axis])
                longer = resized(longest, {axis: longest.axes[axis] + 4})  # a last block of one value has no spread
                is_allowed = longer.axes[axis] <= self._spec.largest(axis) and fits(self._spec, longer, self._budget)
                yield self._with(longer if is_allowed else longest, {name: "outliers"})

    def layouts(self) -> Iterator[Case]:
        """Each on all the inputs that take it, where no size of 1 hides a stride."""
        spec = self._spec
        for layout in sorted({layout for name in spec.tensors for layout in layouts_of(spec, name)} - {DENSE}):
            yield self._with(self._plain, {}).model_copy(update={"layouts": wherever_allowed(spec, layout)})

    def _zeros_and_tails(self) -> Iterator[Case]:
        for within in "zeros", "tails":
            for at, variant in enumerate(self._variants):
                together = self._everywhere(within, variant.dtype)
                alone = [{name: within} for name in together]
                # Two inputs at their tails would mostly overflow.
                each = (
                    [together, *alone * (not at and len(alone) > 1)]
                    if within == "zeros"
                    else alone[: 1 if at else None]
                )
                for ranges in filter(None, each):
                    yield self._with(
                        self._sized(variant, tall=next(iter(ranges)) if within == "tails" else None), ranges
                    )

    def _nans(self) -> Iterator[Case]:
        for at, variant in enumerate(self._variants):
            names, marked = list(self._everywhere(NAN, variant.dtype)), self._everywhere("marked", variant.dtype)
            for name in names[: 1 if at else None]:
                yield self._with(self._sized(variant), {name: NAN})
                yield self._with(self._sized(variant), {name: UNUSED_NAN} | marked)
                # Which places are unused may depend on other inputs, such as a mask, and tiny cases differ most.
                for _ in range(0 if at else _TINY_DRAWS):
                    yield self._with(self._sized(variant, tiny=True), {name: UNUSED_NAN} | marked)
            if names and not at and (longest := self._longest_rows(names[0])):
                yield self._with(longest, {names[0]: NAN})

    def _each_dtype_and_choice(self) -> Iterator[Case]:
        """As few as show each of them once. The first has the widest dtype and a workload's scalars."""
        spec, first = self._spec, self._spec.workload_cases[0]
        dtypes = sorted(spec.dtypes, key=lambda dtype: dtype != widest_dtype(spec))
        choices = {
            name: sorted(given.levels, key=lambda level, name=name: level != first.scalars[name])  # type: ignore[misc]
            for name, given in spec.varying.items()
            if isinstance(given, Choice)
        }
        for turn in range(max([len(dtypes), *map(len, choices.values())])):
            scalars = first.scalars | {name: levels[turn % len(levels)] for name, levels in choices.items()}
            yield Case(axes={}, dtype=dtypes[turn % len(dtypes)], scalars=scalars)

    def _everywhere(self, within: str, dtype: DType) -> dict[str, str]:
        tensors = self._spec.tensors
        return {name: within for name, t in tensors.items() if within in ranges_of(t) + special_ranges_of(t, dtype)}

    def _sized(
        self, case: Case, *, tall: str | None = None, longer: bool = False, few: bool = False, tiny: bool = False
    ) -> Case:
        """Small, yet with several rows. `tall` names an input that is to have more."""
        spec, outer = self._spec, outer_axes(self._spec)
        row = tuple(8 * size for size in _ROW) if longer else _ROW
        wishes = {
            axis: (_ROWS if axis in outer[:2] and not few else _FEW) if axis in outer else row for axis in spec.limits
        }
        wishes = dict.fromkeys(wishes, _FEW) if tiny else wishes
        rows = [extent for extent in spec.tensors[tall].shape[:-1] if extent in spec.limits] if tall else []
        wishes |= {axis: (_TAIL_ROWS,) if axis == rows[-1] else _FEW for axis in rows}
        is_batch_tall = tall and not rows and BATCH in spec.tensors[tall].shape
        case = case.model_copy(update={"batch": [_TAIL_ROWS if is_batch_tall else 4] * spec.batched})
        wished = {axis: allowed(spec, axis, sizes) or _nearest(spec, axis, sizes[0]) for axis, sizes in wishes.items()}
        any_size = {axis: [size for size in ladder(spec, axis) if size > 1] or wished[axis] for axis in spec.limits}
        for ladders in wished, {axis: sizes[:8] for axis, sizes in any_size.items()}:
            if sized := around(spec, case, {}, ladders, self._budget, self._rng, tries=40):
                return sized
        fallback = case.model_copy(update={"axes": self._fallback.axes, "batch": self._fallback.batch})
        return self._fallback if spec.objection(fallback) else fallback

    def _longest_rows(self, name: str) -> Case | None:
        """Two of them, or one."""
        spec = self._spec
        lasts = [axis for axis in spec.limits if axis in spec.tensors[name].names][-1:]
        for axis in lasts:
            short = {axis: [size for size in ladder(spec, axis) if size][:2] or [0] for axis in spec.limits}
            for size in reversed(ladder(spec, axis)):
                if case := around(spec, self._variants[0], {axis: size}, short, self._budget, self._rng, tries=8):
                    return case
        return None

    def _with(self, case: Case, ranges: dict[str, str]) -> Case:
        return case.model_copy(update={"ranges": ranges, "seed": self._rng.getrandbits(62)})


def _nearest(spec: Spec, axis: str, wish: int) -> list[int]:
    return [min(ladder(spec, axis), key=lambda size: abs(size - wish))]
