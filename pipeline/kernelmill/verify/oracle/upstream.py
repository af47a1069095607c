"""What a case with a backward pass has beside the op's inputs."""

import contextlib
import itertools
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import torch

from kernelmill.errors import NothingToDifferentiate, SpecError
from kernelmill.execution.worker.backward import OTHER, RECIPE, UPSTREAM, upstream_name
from kernelmill.spec.case import ABSENT, Case
from kernelmill.spec.loader import spec_path
from kernelmill.spec.model import Spec
from kernelmill.verify.cases.layouts import ANY_TENSOR, DENSE, place
from kernelmill.verify.cases.sizes import ladder, resized
from kernelmill.verify.cases.values import UNIT, Drawing

if TYPE_CHECKING:
    from kernelmill.verify.oracle.reference import Reference

_SEED_STEP = 0x85EBCA6B


def trained_in(spec: Spec, case: Case) -> list[str]:
    assert case.backward
    return [n for n in spec.gradients if n not in case.backward.frozen and case.ranges.get(n) != ABSENT]


def backward_arguments(reference: "Reference", case: Case, inputs: dict[str, Any], device: str) -> dict[str, Any]:
    assert case.backward
    trained = [name for name in trained_in(reference.spec, case) if inputs[name] is not None]
    forms = reference.differentiable(inputs, trained) if trained else {}
    if not (used := [at for at in forms if at not in case.backward.unused]):
        raise NothingToDifferentiate(
            f"{spec_path(reference.spec.op)}: autograd finds no output that depends on {' or '.join(trained)}"
        )
    found: dict[str, Any] = {RECIPE: {"trained": trained, "used": used, "scenario": case.backward.scenario}}
    for number, at in enumerate(used):
        drawn = upstream_drawing(case, upstream_name(number), forms[at]).on(device)
        found[upstream_name(number)] = drawn.expand(forms[at].shape).contiguous()
    if case.backward.scenario in ("interleaved", "nested", "resized"):
        for other in _other_cases(reference.spec, case):
            with contextlib.suppress(SpecError):
                values = reference.inputs(other)
                if all(values[name] is not None for name in trained) and reference.returned(values):
                    return found | {OTHER + name: value for name, value in values.items()}
    return found


def upstream_drawing(case: Case, name: str, form: torch.Tensor) -> Drawing:
    strides = place(ANY_TENSOR, list(form.shape), case.layouts.get(UPSTREAM, DENSE)).strides
    distinct = [size if stride else min(size, 1) for size, stride in zip(form.shape, strides, strict=True)]
    seed = (case.seed + _SEED_STEP * int(name.removeprefix(UPSTREAM) or 1)) % 2**64
    return Drawing("real", case.ranges.get(UPSTREAM, UNIT), distinct, form.dtype, seed)


def _other_cases(spec: Spec, case: Case) -> Iterator[Case]:
    """For a second forward call: with other values, and if the scenario says so, other sizes and scalars too."""
    assert case.backward
    absent = {name: within for name, within in case.ranges.items() if within == ABSENT}
    alike = case.model_copy(update={"backward": None, "ranges": absent, "layouts": {}, "seed": case.seed ^ _SEED_STEP})
    if case.backward.scenario == "resized":
        scalars = {
            name: next((level for level in reversed(given.levels) if level != case.scalars[name]), case.scalars[name])
            for name, given in spec.varying.items()
        }
        sizes = {
            axis: min(ladder(spec, axis), key=lambda new, old=old: (new in (0, old), abs(new - old)))  # type: ignore[misc]
            for axis, old in case.axes.items()
        }
        for axes, chosen in itertools.product([sizes, *({a: s} for a, s in sizes.items())], [scalars, case.scalars]):
            if not spec.objection(other := resized(alike, axes).model_copy(update={"scalars": chosen})):
                yield other
    yield alike
