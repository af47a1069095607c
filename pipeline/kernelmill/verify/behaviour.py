"""Learns from calls of the reference what an exported op has to know about it, beyond what the spec says."""

import contextlib
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only

from kernelmill.errors import SpecError
from kernelmill.execution.devices.storage import same_bits
from kernelmill.records.op import Behaviour, Randomness
from kernelmill.spec.case import Case
from kernelmill.spec.inputs import Index
from kernelmill.verify.call_forms import defaults_of, foldings, last_dimensions
from kernelmill.verify.cases.schedule import schedule, small_case
from kernelmill.verify.cases.sizes import cost
from kernelmill.verify.harness import Harness
from kernelmill.verify.oracle.reference import Inputs, Reference, is_float
from kernelmill.verify.oracle.result_shapes import Call, rules_for

_FEWEST_CASES, _SMALL_ELEMENTS = 24, 2**18
_RANDOM_CASES = 12
_MOST_MARKERS = 8


def behaviour_of(harness: Harness) -> Behaviour:
    spec, reference = harness.spec, harness.reference
    generated = [case.model_copy(update={"layouts": {}}) for case in schedule(spec, harness.budget, 0).generated]
    cases = [
        case for at, case in enumerate(generated) if at < _FEWEST_CASES or cost(spec, case).elements <= _SMALL_ELEMENTS
    ]
    with harness.device.lock.shared():
        calls = list(_calls(reference, cases))
        largest = [call.inputs for call in calls[-_RANDOM_CASES:]]
        random, returned = _randomness(reference, largest), _returned_inputs(reference, calls)
        kinds = {(call.case.dtype, *(value is None for value in call.inputs.values())): call for call in calls}
        new = [replace(c, outputs=[each for at, each in enumerate(c.outputs) if at not in returned]) for c in calls]
        return Behaviour(
            random=random,
            has_many_answers=reference.has_check,
            is_mask=reference.has_check and random != "unseeded" and all(_is_mask(reference, each) for each in largest),
            is_traceable=all(_runs_without_values(reference, call) for call in kinds.values()),
            results=rules_for(spec, new),
            returned_inputs=returned,
            indices=dict(_indices(reference, calls)),
            defaults=defaults_of(reference, largest),
            last_dimensions=[] if random else last_dimensions(reference, largest),
            foldings=[] if random else list(foldings(reference, small_case(spec, harness.budget), returned)),
        )


def _calls(reference: Reference, cases: Sequence[Case]) -> Iterator[Call]:
    for case in cases:
        with contextlib.suppress(SpecError):  # a validation reports that
            inputs = reference.inputs(case)
            yield Call(case, inputs, reference.outline(case, inputs).outputs)


def _runs_without_values(reference: Reference, call: Call) -> bool:
    """As it has to when torch.compile traces it."""
    try:
        reference.returned(tree_map_only(torch.Tensor, lambda tensor: tensor.to("meta"), call.inputs))
    except SpecError:
        return False
    return True


def _returned_inputs(reference: Reference, calls: Sequence[Call]) -> dict[int, str]:
    """By their place, the results that are a changed input itself in every call."""
    names, found = reference.spec.mutates, []
    for call in calls if names else ():
        tensors = reference.returned(call.inputs)
        outputs, changed = tensors[: -len(names)], dict(zip(names, tensors[-len(names) :], strict=True))
        found.append({(at, name) for at, output in enumerate(outputs) for name in names if output is changed[name]})
        if not found[-1]:
            break
    return dict(sorted(set.intersection(*found))) if found else {}


class Draws(TorchDispatchMode):
    seen = False

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        # Attention has the tag whether or not it drops anything. If it does, it moves the generator.
        self.seen |= torch.Tag.nondeterministic_seeded in func.tags and "scaled_dot_product" not in func.name()
        return func(*args, **(kwargs or {}))


def _randomness(reference: Reference, calls: Sequence[Inputs]) -> Randomness | None:
    found: Randomness | None = None
    for inputs in calls:
        results, kept_seed, draws = [], [], Draws()
        for seed in 1, 2:
            torch.manual_seed(seed)
            with draws:
                results.append(reference.returned(inputs))
            kept_seed.append(torch.initial_seed() == seed)
        if draws.seen and not all(map(same_bits, *results)):
            return "unseeded"
        if draws.seen or not all(kept_seed):
            found = "seeded"
    return found


def _is_mask(reference: Reference, inputs: Inputs) -> bool:
    """Whether it multiplies its one tensor by factors that do not depend on that tensor's values, as dropout does."""
    name, *others = reference.spec.tensors
    if others or reference.spec.mutates or not is_float(x := inputs[name]):
        return False
    result, factors = reference.returned(inputs), reference.returned(inputs | {name: torch.ones_like(x)})
    if [(tensor.shape, tensor.dtype) for tensor in result] != [(x.shape, x.dtype)]:
        return False
    limits, scaled = torch.finfo(x.dtype), (x.double() * factors[0].double()).to(x.dtype)
    return torch.allclose(result[0].double(), scaled.double(), rtol=4 * limits.eps, atol=limits.tiny, equal_nan=True)


def _indices(reference: Reference, calls: Sequence[Call]) -> Iterator[tuple[str, list[str | int]]]:
    """The inputs of indices or lengths, each with the values beyond its range that a kernel is judged on.

    Those are the spec's `also`, and markers that `make_inputs` puts there, such as an `ignore_index`.
    """
    spec = reference.spec
    for name, tensor in spec.tensors.items():
        if isinstance(tensor.values, str) or tensor.fixed_dtype not in ("int32", "int64"):
            continue
        also = tensor.values.also if isinstance(tensor.values, Index) else []
        strays: list[tuple[Call, int]] = []
        for call in calls:
            indices, bounds = call.inputs[name], tensor.bounds_at(spec.bindings(call.case), call.case.dtype)
            if indices is not None and bounds:
                outside = indices[(indices < bounds[0]) | (indices > max(bounds))].unique().tolist()
                strays += [(call, value) for value in outside if value not in also]
        markers: list[str | int] = [
            scalar
            for scalar in spec.scalars
            if any(type(call.inputs[scalar]) is int and call.inputs[scalar] == value for call, value in strays)
        ]
        markers += sorted({value for call, value in strays if all(call.inputs[str(each)] != value for each in markers)})
        if len(markers) <= _MOST_MARKERS:  # else the spec's own inputs do not keep to the range
            yield name, [*markers, *also]
