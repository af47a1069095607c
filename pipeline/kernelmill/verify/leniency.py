"""What is let pass where a spec was only derived from an example, and the spec that would settle it."""

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any

from kernelmill.errors import KernelFault, SpecError
from kernelmill.execution.worker.backward import UPSTREAM, forward_only
from kernelmill.spec.case import Case
from kernelmill.spec.example import Example
from kernelmill.verify.cases.layouts import DENSE
from kernelmill.verify.cases.sizes import resized

Axes = tuple[str, ...]


def excuses(example: Example | None, case: Case, error: KernelFault | SpecError) -> bool:
    """Whether the case is only not covered. A silent wrong value is never excused."""
    if not (example and example.lenient) or (case.axes == example.case.axes and _views(case) == _views(example.case)):
        return False
    if isinstance(error, SpecError):  # the reference does not take it either
        return True
    is_larger = any(size > example.case.axes[axis] for axis, size in case.axes.items())
    too_large = ("out-of-resources", "block-size") if is_larger else ()
    return error.failure.code in ("refused", "torch-arithmetic", "host-arithmetic", *too_large)


def plainer(case: Case, example: Case, picky: Sequence[Axes]) -> Iterator[tuple[Case, Axes]]:
    """To try in place of a case that was refused, each with the axes that it changes.

    As few as possible change, so that its values and its other sizes are still covered. `picky` have helped before.
    """
    if _views(case):
        upstream = {name: layout for name, layout in case.layouts.items() if name == UPSTREAM}
        yield (case := case.model_copy(update={"layouts": upstream})), ()
    rounded = {axis: 1 << max(size.bit_length() - 1, 0) for axis, size in case.axes.items()}
    few = (axes for count in (1, 2) for axes in itertools.combinations(case.axes, count))
    tried = [case.axes, example.axes]  # a refusal at the example's sizes would fail the kernel
    for axes in *sorted(picky, key=len), *few, tuple(case.axes):
        for sizes in rounded, example.axes:
            if (other := resized(case, {axis: sizes[axis] for axis in axes})).axes not in tried:
                tried.append(other.axes)
                yield other, axes


def narrower_spec(refused: Sequence[Case], passed: Sequence[Case], arithmetic: Sequence[str]) -> dict[str, Any]:
    """The keys of a spec that leaves out the refused cases, and allows that arithmetic."""
    dense = [case for case in refused if not _views(case)]
    by_layout = [case for case in refused if not any(case.axes == other.axes for other in dense)]
    alone = {name for case in by_layout if len(_views(case)) == 1 for name in _views(case)}
    viewed = alone | {name for case in by_layout if alone.isdisjoint(_views(case)) for name in _views(case)}
    axes = {}
    for axis in passed[0].axes if passed else ():
        sizes = sorted({case.axes[axis] for case in passed})
        # Where several axes have new sizes, the cause may be any of them.
        new = [
            [name for name in case.axes if all(case.axes[name] != known.axes[name] for known in passed)]
            for case in dense
        ]
        blamed = {names[0] for names in new if len(names) == 1}
        bad = {
            case.axes[axis]
            for case, names in zip(dense, new, strict=True)
            if axis in (blamed.intersection(names) or names)
        }
        if bad:
            axes[axis] = _limits(sizes, bad)
    keys = {
        "inputs": {name: {"layout": "contiguous"} for name in sorted(viewed)},
        "axes": axes,
        "allow_torch": sorted(arithmetic),
    }
    return {key: value for key, value in keys.items() if value}


def _limits(good: list[int], bad: set[int]) -> dict[str, Any]:
    inside, step = [size for size in bad if good[0] < size < good[-1]], math.gcd(*good)
    if any(size % step == 0 for size in inside):
        return {"choice": good}
    limits = {"min": good[0] if min(bad) < good[0] else None, "max": good[-1] if max(bad) > good[-1] else None}
    return {key: value for key, value in (limits | {"multiple_of": step if inside else None}).items() if value}


def _views(case: Case) -> dict[str, str]:
    return {name: layout for name, layout in forward_only(case.layouts).items() if layout != DENSE}
