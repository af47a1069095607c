"""What was expected of an answer, in a form that is small enough to be stored beside a repro script."""

import functools
import operator
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch.utils._pytree import tree_map_only

from kernelmill.spec.case import Case
from kernelmill.verify.drawn import DrawnCase
from kernelmill.verify.oracle.reference import tensors_of
from kernelmill.verify.tolerance.allowance import ORACLE
from kernelmill.verify.tolerance.compare import Expectation

_MOST_ELEMENTS = 2**19


@dataclass(frozen=True)
class Evidence:
    case: Case
    forms: list[torch.Tensor]  # of what the reference returns, without values
    container: str
    parts: list[dict[str, Any]]  # for each output: where a part begins, and the fields of its Expectation


def evidence_of(
    drawn: DrawnCase, found: list[torch.Tensor], output: int = 0, place: list[int] | None = None
) -> Evidence:
    """With ties broken as in `found`. Of a large output only the rows around that place are kept."""
    first, within = 0, list[int]()
    for number, (origins, parts, _) in enumerate(drawn.expectations(found, ORACLE) if place else ()):
        first, within = number, [at - start for at, start in zip(place or (), origins[output], strict=True)]
        if all(map(operator.lt, within, parts[output].shape)):
            break
    origins, _, expectations = next(drawn.expectations(found, first=first))
    kept = [
        _around(within if number == output else [], origin, expected)
        for number, (origin, expected) in enumerate(zip(origins, expectations, strict=True))
    ]
    return Evidence(drawn.case, drawn.outline.outputs, drawn.outline.container, kept)


def deferred(
    drawn: DrawnCase, found: list[torch.Tensor], output: int, place: list[int] | None
) -> Callable[[], Evidence]:
    """Few failures end in a script, so the work waits, unless the case holds much memory meanwhile."""
    make = functools.partial(evidence_of, drawn, found, output, place)
    if max(tensor.numel() for tensor in (*found, *tensors_of(drawn.inputs).values())) <= _MOST_ELEMENTS:
        return make
    made = make()
    return lambda: made


def _around(place: list[int], origin: list[int], expected: Expectation) -> dict[str, Any]:
    shape, room, window = expected.truth.shape, _MOST_ELEMENTS, list[slice]()
    for size, at in reversed(list(zip(shape, place or [0] * len(shape), strict=True))):
        length = max(min(size, room), 1)
        window.insert(0, slice(start := max(min(at, size - length), 0), start + length))
        room //= length
    if expected.truth.numel() > _MOST_ELEMENTS:
        expected = expected.part(lambda whole: whole[tuple(window)])
    fields = tree_map_only(torch.Tensor, lambda tensor: tensor.to("cpu", copy=True), vars(expected))
    return {"origin": [start + cut.start for start, cut in zip(origin, window, strict=True)], "expected": fields}
