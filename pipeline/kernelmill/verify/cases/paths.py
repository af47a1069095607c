"""More cases for a kernel that its launcher seldom chooses, as a fast path for aligned sizes is."""

import math
import random
from collections.abc import Iterator, Sequence

from kernelmill.execution.devices.base import Budget
from kernelmill.spec.case import Case
from kernelmill.spec.model import Spec
from kernelmill.spec.words import BYTES_OF
from kernelmill.verify.cases.layouts import wherever_allowed
from kernelmill.verify.cases.ranges import far_from_zero, ranges_of
from kernelmill.verify.cases.sizes import cost, fits, is_row_wise, outer_axes, resized, widest_dtype

_SELDOM = 0.2  # of the cases
_MOST_KERNELS = 3
_FACTORS = (64, 16, 4, 2)
_ROOM = 17  # a matmul's path for large tiles begins where the budget ends, but it has few programs


def on_rare_paths(spec: Spec, reached: Sequence[tuple[Case, list[str]]], budget: Budget, seed: int) -> Iterator[Case]:
    """`reached` has the kernels that each case has launched. The new cases keep the alignment of one of those."""
    rng, names = random.Random(seed), sorted({name for _, kernels in reached for name in kernels})
    cases = [[case for case, kernels in reached if name in kernels and fits(spec, case, budget)] for name in names]
    rare = sorted((some for some in cases if 0 < len(some) < _SELDOM * len(reached)), key=len)
    bases = {repr(base): base for base in (min(some, key=lambda case: cost(spec, case).volume) for some in rare)}
    for base in list(bases.values())[:_MOST_KERNELS]:
        for case in _around(spec, base.model_copy(update={"ranges": {}}), budget):
            yield case.model_copy(update={"seed": rng.getrandbits(62)})
    for some in rare[:_MOST_KERNELS]:
        for case in _transposed(spec, some):
            yield case.model_copy(update={"seed": rng.getrandbits(62)})


def _transposed(spec: Spec, cases: Sequence[Case]) -> Iterator[Case]:
    """The longest along each axis. A matmul often has a branch for such operands, which one tile does not try."""
    layouts = wherever_allowed(spec, "transposed")
    if layouts and not is_row_wise(spec):
        longest = (max(cases, key=lambda case, axis=axis: case.axes[axis]) for axis in spec.limits)  # type: ignore[misc]
        for case in {repr(case): case for case in longest}.values():
            yield case.model_copy(update={"layouts": layouts, "ranges": {}})


def _around(spec: Spec, base: Case, budget: Budget) -> Iterator[Case]:
    """Large values show an overflow, small ones a stray term, and a long axis in the finest dtype a coarse sum."""
    alike = [dtype for dtype in spec.dtypes if BYTES_OF[dtype] == BYTES_OF[base.dtype]]
    large = {name: "large" for name, tensor in spec.tensors.items() if "large" in ranges_of(tensor)}
    for dtype in alike:
        yield base.model_copy(update={"dtype": dtype, "ranges": large})
    finest = base.model_copy(update={"dtype": "float16" if "float16" in alike else base.dtype})
    yield finest
    small = {name: "small" for name, tensor in spec.tensors.items() if "small" in ranges_of(tensor)}
    yield base.model_copy(update={"ranges": small})
    yield base.model_copy(update={"dtype": widest_dtype(spec), "ranges": far_from_zero(spec)})
    aligned = resized(
        base, {axis: size + -size % 16 for axis, size in base.axes.items() if axis not in outer_axes(spec)}
    )
    if aligned != base and fits(spec, aligned, budget):  # only then does the last whole vector end with the tensor
        yield aligned
    roomy = budget if is_row_wise(spec) else Budget(_ROOM * budget.elements, _ROOM * budget.volume, math.inf)
    for axis, size in base.axes.items():
        ragged = spec.largest(axis) - spec.limits[axis].multiple_of
        longer = [resized(finest, {axis: min(size * by, ragged)}) for by in _FACTORS if 0 < size < ragged]
        yield from [case for limit in (budget, roomy) for case in longer if fits(spec, case, limit)][:1]
