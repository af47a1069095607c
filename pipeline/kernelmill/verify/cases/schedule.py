"""Generates the cases of one validation from the spec and a seed."""

import itertools
import math
import random
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from kernelmill.errors import SpecError
from kernelmill.execution.devices.base import Budget
from kernelmill.execution.worker.backward import forward_only
from kernelmill.spec.case import Case
from kernelmill.spec.inputs import Choice, DType, TensorInput
from kernelmill.spec.loader import spec_path
from kernelmill.spec.model import BackwardSpec, Spec
from kernelmill.spec.words import BYTES_OF
from kernelmill.verify.cases.layouts import layouts_of, wherever_allowed
from kernelmill.verify.cases.ranges import far_from_zero, ranges_of, special_ranges_of
from kernelmill.verify.cases.sizes import (
    aligned_ladder,
    allowed,
    around,
    cost,
    fits,
    is_row_wise,
    ladder,
    outer_axes,
    pixel_axes,
    resized,
    scaled_down,
    short_ladder,
    widest_dtype,
)
from kernelmill.verify.cases.special import SpecialCases

SMALL = Budget(elements=4096, volume=2**17, rows=40)
INT32_ELEMENTS = 2**31

_CASES = 48
_ALIGNED_CASES = 12
_TELLING_SIZES = 5
_MANY_ROWS = 65537
ORDINARY_ELEMENTS = 2**21  # more than this finds nothing that the workloads and the stated limits would not
_BATCHES: tuple[list[int], ...] = ([], [3], [2, 3], [1, 2])
_DRAWS = 24
_MOST_REPLAYED = 32

_Factor = tuple[str, str]  # a field of Case, and the input within it


@dataclass
class Schedule:
    """What one validation will try."""

    steps: list[Case] = field(default_factory=list)  # in pairs, before the kernel has cached a choice for any size
    special: list[Case] = field(default_factory=list)  # each is called once
    generated: list[Case] = field(default_factory=list)  # small ones first
    workloads: dict[int, Case] = field(default_factory=dict)
    extremes: list[Case] = field(default_factory=list)  # at a stated max, and perhaps too large for the device
    not_covered: list[str] = field(default_factory=list)
    tall: Case | None = None  # more rows than the device has time for, unless a program takes many of them


def small_case(spec: Spec, budget: Budget) -> Case:
    """The first workload, scaled down as far as makes sense."""
    for limit, case in itertools.product((SMALL, budget), spec.workload_cases):
        if small := scaled_down(spec, case, limit):
            return small
    raise SpecError(f"{spec_path(spec.op)}: its smallest case is too large for this device; lower an axis's min")


def schedule(spec: Spec, budget: Budget, seed: int) -> Schedule:
    rng = random.Random(seed)
    plan = Schedule()
    for index, workload in enumerate(spec.workload_cases):
        if case := scaled_down(spec, workload, budget):
            plan.workloads[index] = case.model_copy(update={"seed": rng.getrandbits(62)})
        if case != workload:
            plan.not_covered.append(f"workload {index + 1} at its full size")

    costs = [cost(spec, case) for case in spec.workload_cases]
    ordinary = Budget(
        elements=min(budget.elements, ORDINARY_ELEMENTS, max(need.elements for need in costs)),
        volume=min(budget.volume, max(need.volume for need in costs)),
        rows=budget.rows,
    )
    awkward = {axis: ladder(spec, axis) for axis in spec.limits}
    variations = _variations(spec, rng)
    drawn: list[Case | None] = []
    for lead, variation in zip(_leads(spec, ordinary, rng), variations, strict=False):
        attempts = (around(spec, variation, wish, awkward, ordinary, rng) for wish in (lead, {}))
        drawn.append(next(filter(None, attempts), None))  # the spec's relations may rule the lead out
    if missed := drawn.count(None):
        plan.not_covered.append(
            f"{missed} of {len(drawn)} generated cases: no sizes were found that keep the spec and fit"
        )
    # Fast paths want dense, aligned rows on every axis at once, which the draws above seldom give.
    aligned = {axis: aligned_ladder(spec, axis) for axis in spec.limits}
    # Images need only their channels aligned, and 16 x 16 x 16 pixels are beyond the interpreter.
    aligned |= {axis: short_ladder(spec, axis) for axis in pixel_axes(spec)}
    # Nor need their number be round: a matmul's path for a single row may be its fastest.
    ragged = aligned | {axis: awkward[axis] for axis in outer_axes(spec) if not pixel_axes(spec)}
    for ladders in [aligned, aligned, ragged] * (_ALIGNED_CASES // 3):
        drawn.append(around(spec, next(variations).model_copy(update={"layouts": {}}), {}, ladders, ordinary, rng))
    drawn += _telling(spec, ordinary, rng)
    drawn += _viewed(spec, ordinary, rng)
    drawn += _single_rows(spec, ordinary, rng)

    for axis, limits in spec.limits.items():
        if limits.max is not None:
            lead, variation = {axis: spec.largest(axis)}, next(variations)
            case = around(spec, variation, lead, awkward, ordinary, rng)
            drawn.append(case)
            extremes = [None if case else _accommodating(spec, lead, variation), _past_int32(spec, lead, variation)]
            for extreme in extremes:
                if extreme and extreme not in plan.extremes:
                    plan.extremes.append(extreme)
            if not case and not extremes[0]:
                plan.not_covered.append(f"{axis} = {lead[axis]}, its max: no case with it keeps the spec")
    plan.generated = sorted(filter(None, drawn), key=lambda case: cost(spec, case).elements)
    beyond_workloads = replace(budget, elements=min(budget.elements, ORDINARY_ELEMENTS))
    plan.tall = _tall(spec, beyond_workloads, rng)
    special = SpecialCases(spec, beyond_workloads, small_case(spec, budget), rng)
    plan.steps, plan.special = list(special.steps()), [*special.values(), *special.layouts()]
    plan.special += special.outliers(plan.steps[1::2])
    return plan


def still_allowed(spec: Spec, kept: Sequence[Case], budget: Budget) -> list[Case]:
    """The first of the cases that were failed before, as far as the spec has not changed under them."""

    def ranges(name: str, case: Case) -> list[str]:
        return ranges_of(spec.tensors[name]) + special_ranges_of(spec.tensors[name], case.dtype)

    def is_allowed(case: Case) -> bool:
        if bool(case.backward) != isinstance(spec, BackwardSpec):
            return False
        return (
            set(case.backward.frozen if case.backward else ()) <= set(spec.gradients)
            and (set(case.axes), set(case.scalars)) == (set(spec.limits), set(spec.varying))
            and (spec.batched or not case.batch)
            and all(name in spec.tensors and at in ranges(name, case) for name, at in forward_only(case.ranges).items())
            and all(
                name in spec.tensors and at in layouts_of(spec, name) for name, at in forward_only(case.layouts).items()
            )
            and all(size <= spec.largest(axis) for axis, size in case.axes.items())
            and fits(spec, case, budget)
        )

    return list(filter(is_allowed, kept))[:_MOST_REPLAYED]


def other_paths(spec: Spec, case: Case) -> Iterator[Case]:
    """The case, and those of its size that may take other code: with another choice, or in another layout."""
    yield case
    for name, scalar in spec.varying.items():
        for level in scalar.levels if isinstance(scalar, Choice) else ():
            other = case.model_copy(update={"scalars": case.scalars | {name: level}})
            if other != case and not spec.objection(other):
                yield other
    for layout in "sliced", "transposed":
        if layouts := wherever_allowed(spec, layout):
            yield case.model_copy(update={"layouts": layouts})


def _leads(spec: Spec, budget: Budget, rng: random.Random) -> list[dict[str, int]]:
    """For each case, the size that it is there to try: every axis gets its smallest, its largest and a spread."""
    share = max(_CASES // max(len(spec.limits), 1), 4)
    leads = []
    for axis in spec.limits:
        sizes = _reachable(spec, axis, budget)
        inner = sizes[2:-1]
        chosen = {*sizes[:2], *sizes[-1:], *rng.sample(inner, min(len(inner), share - 3))}
        leads += [{axis: size} for size in sorted(chosen)]
    leads += [{}] * (_CASES - len(leads))
    rng.shuffle(leads)
    return leads


def _telling(spec: Spec, budget: Budget, rng: random.Random) -> Iterator[Case | None]:
    """Each axis at its longest ragged sizes, in the widest dtype and with plain values; the longest also far from zero.

    A path that only long rows take gets few cases, and a narrow dtype or a large bias could hide a fault in each.
    """
    widest, scalars = widest_dtype(spec), spec.workload_cases[0].scalars
    shifted = far_from_zero(spec)
    short = {axis: [size for size in ladder(spec, axis) if size][:3] or [0] for axis in spec.limits}
    for axis in spec.limits:
        ragged = [size for size in _reachable(spec, axis, budget) if size & (size - 1)]
        tries: list[tuple[int, dict[str, str]]] = [(size, {}) for size in ragged[-_TELLING_SIZES:]]
        for size, ranges in tries + [(size, shifted) for size in ragged[-1:] if shifted]:
            plain = Case(axes={}, dtype=widest, scalars=scalars, ranges=ranges, seed=rng.getrandbits(62))
            yield around(spec, plain, {axis: size}, short, budget, rng)


def _viewed(spec: Spec, budget: Budget, rng: random.Random) -> Iterator[Case]:
    """A matmul's first workload with each operand transposed, and with all sliced.

    A fast path may read `weight.t()` in place, and chance seldom gives it that with its dtype and all its sizes.
    """
    if is_row_wise(spec) or not (case := scaled_down(spec, spec.workload_cases[0], budget)):
        return
    matrices = list(wherever_allowed(spec, "transposed"))
    for layouts in filter(None, [*({name: "transposed"} for name in matrices), dict.fromkeys(matrices, "sliced")]):
        yield case.model_copy(update={"layouts": layouts, "seed": rng.getrandbits(62)})


def _single_rows(spec: Spec, budget: Budget, rng: random.Random) -> Iterator[Case]:
    """A matmul of one row, as in decoding, with each other axis in turn as long as it can be while all are aligned."""
    outer, first = outer_axes(spec), spec.workload_cases[0]
    if is_row_wise(spec) or pixel_axes(spec) or not outer:
        return
    least = {axis: aligned_ladder(spec, axis)[0] for axis in spec.limits} | dict.fromkeys(outer, 1)
    for axis in (axis for axis in spec.limits if axis not in outer):
        cases = [resized(first, least | {axis: size}) for size in aligned_ladder(spec, axis)]
        for case in [case for case in cases if fits(spec, case, budget)][-1:]:
            yield case.model_copy(update={"seed": rng.getrandbits(62)})


def _tall(spec: Spec, budget: Budget, rng: random.Random) -> Case | None:
    """Many short rows, if the budget has room for their values: a launcher may put several in a program only then."""
    if not (is_row_wise(spec) and (rows := max(outer_axes(spec), key=spec.largest, default=None))):
        return None
    short = {axis: min(ladder(spec, axis), key=lambda size: abs(size - 3)) for axis in spec.limits}
    plain = Case(axes=short, dtype=widest_dtype(spec), scalars=spec.workload_cases[0].scalars, seed=rng.getrandbits(62))
    cases = [resized(plain, {rows: size}) for size in reversed(ladder(spec, rows)) if size <= _MANY_ROWS]
    tallest = next((case for case in cases if fits(spec, case, replace(budget, rows=math.inf))), None)
    return tallest if tallest and not fits(spec, tallest, budget) else None


def _reachable(spec: Spec, axis: str, budget: Budget) -> list[int]:
    lone = {size: _plainest(spec, {axis: size}, spec.workload_cases[0]) for size in ladder(spec, axis)}
    return [size for size, case in lone.items() if not case or fits(spec, case, budget)]


def _plainest(spec: Spec, lead: dict[str, int], like: Case) -> Case | None:
    """The other axes as small as they go, in the narrowest dtype: what needs the least room."""
    least = {axis: next((size for size in ladder(spec, axis) if size), 0) for axis in spec.limits}
    narrowest = min(spec.dtypes, key=lambda name: (name == "bool", BYTES_OF[name]))
    case = Case(axes=least | lead, dtype=narrowest, scalars=like.scalars, seed=like.seed)
    return None if spec.objection(case) else case


def _accommodating(spec: Spec, lead: dict[str, int], like: Case) -> Case | None:
    """The plainest case, where one other axis may grow for the lead's sake: a longer table needs more pages."""
    others = [axis for axis in spec.limits if axis not in lead]
    grown = [{axis: size} for axis in others for size in allowed(spec, axis, (*lead.values(), spec.largest(axis)))]
    cases = filter(None, (_plainest(spec, lead | more, like) for more in grown))
    return _plainest(spec, lead, like) or min(cases, key=lambda case: cost(spec, case).elements, default=None)


def _past_int32(spec: Spec, lead: dict[str, int], like: Case) -> Case | None:
    """With one axis at its max and the others no larger than in a workload, just over 2^31 elements if that can be.

    Indices and lengths are then at their highest, and for their sake the other axes may grow to their limits.
    """
    case = _plainest(spec, lead, like)
    indices = {name: "highest" for name, tensor in spec.tensors.items() if _is_index(tensor, like.dtype)}
    others = [axis for axis in spec.limits if axis not in lead]
    bounds = [(axis, max(known.axes[axis] for known in spec.workload_cases)) for axis in others]
    for axis, bound in bounds + [(axis, spec.largest(axis)) for axis in others if indices]:
        if case and (elements := cost(spec, case).elements) <= INT32_ELEMENTS:
            step = spec.limits[axis].multiple_of
            enough = math.ceil((INT32_ELEMENTS * case.axes[axis] // max(elements, 1) + 2) / step) * step
            grown = resized(case, {axis: min(enough, bound)})
            if not spec.objection(grown) and cost(spec, grown).elements > elements:
                case = grown
    is_past = case and cost(spec, case).elements > INT32_ELEMENTS
    return case.model_copy(update={"ranges": indices}) if case and is_past else None


def _is_index(tensor: TensorInput, case_dtype: DType) -> bool:
    """Or a length."""
    return not isinstance(tensor.values, str) and "int" in tensor.dtype_in(case_dtype)


def _variations(spec: Spec, rng: random.Random) -> Iterator[Case]:
    """Dtypes, scalars, value ranges and layouts, without sizes. Each brings as many new pairs of them as it can."""
    levels: dict[_Factor, list[Any]] = {("dtype", ""): list(spec.dtypes)}
    if spec.batched:
        levels["batch", ""] = list(_BATCHES)
    for name, scalar in spec.varying.items():
        levels["scalars", name] = scalar.levels
    has_integers = any("int" in dtype for dtype in spec.dtypes)
    for name, tensor in spec.tensors.items():
        levels["ranges", name] = ranges_of(spec.tensors[name]) + ["full"] * (has_integers and not tensor.fixed_dtype)
        levels["layouts", name] = layouts_of(spec, name)

    def pairs(pick: list[int]) -> set[Any]:
        return set(itertools.combinations(enumerate(pick), 2))

    choices = [[(factor, at) for at in range(len(options))] for factor, options in enumerate(levels.values())]
    every = {pair for a, b in itertools.combinations(choices, 2) for pair in itertools.product(a, b)}
    unmet: set[Any] = set()
    while True:
        unmet = unmet or set(every)
        fixed = dict(rng.choice(sorted(unmet)))
        draws = [
            [fixed.get(factor, rng.randrange(len(own))) for factor, own in enumerate(choices)] for _ in range(_DRAWS)
        ]
        pick = max(draws, key=lambda draw: len(pairs(draw) & unmet))
        unmet -= pairs(pick)
        fields: dict[str, Any] = {}
        for ((part, name), options), at in zip(levels.items(), pick, strict=True):
            fields[part] = {**fields.get(part, {}), name: options[at]} if name else options[at]
        yield Case(axes={}, seed=rng.getrandbits(62), **fields)
