"""Finds the sizes of a spec's axes from the shapes of a call's tensors. Each exported package gets a copy."""

import bisect
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from kernelmill.spec.expression import evaluate, names_in

BATCH = "..."


def bind_shapes(
    tensors: Iterable[tuple[str, Sequence[str], Sequence[int]]],
    axes: Mapping[str, Sequence[int]],
    scalars: Mapping[str, Any],
) -> tuple[dict[str, int], list[int]]:
    """The axes' sizes and the batch dimensions. Raises ValueError, with the cause, if the shapes do not fit.

    Each tensor comes as its name, its shape in the spec and its real one. `axes` has each one's sizes, ascending.
    """
    extents: list[tuple[str, int]] = []
    batches = set()
    for name, declared, shape in tensors:
        fixed = [extent for extent in declared if extent != BATCH]
        leading = len(shape) - len(fixed)
        if leading < 0 or (leading and BATCH not in declared):
            raise ValueError(f"{name} has the shape {list(shape)}, not [{', '.join(declared)}]")
        batches |= {tuple(shape[:leading])} if BATCH in declared else set()
        extents += zip(fixed, shape[leading:], strict=True)
    if len(batches) > 1 or any(0 in batch for batch in batches):
        raise ValueError("its batch dimensions differ, or one is empty")
    sizes: dict[str, int] = {}
    while extents:
        known = {**sizes, **scalars}
        extents.sort(key=lambda entry: (len(set(names_in(entry[0])) - known.keys()), entry[0] not in axes))
        sizes |= _solve(*extents.pop(0), axes, known)
    return sizes, list(next(iter(batches), ()))


def _solve(extent: str, size: int, axes: Mapping[str, Sequence[int]], known: dict[str, Any]) -> dict[str, int]:
    """The axis, if any, that becomes known when `extent` comes to `size`."""
    if extent not in known and size in axes.get(extent, ()):
        return {extent: size}
    unknown = [name for name in names_in(extent) if name not in known]
    if len(unknown) > 1:
        raise ValueError(f'no shape tells the axes in "{extent}" apart')
    found = {}
    for axis in unknown:
        ladder = axes[axis]
        at = bisect.bisect_left(ladder, float(size), key=lambda rung: evaluate(extent, known | {unknown[0]: rung}))
        found[axis] = ladder[min(at, len(ladder) - 1)]
    if evaluate(extent, known | found) != size:
        raise ValueError(f"{extent} = {size} is outside the spec's limits, or does not agree with another input")
    return found
