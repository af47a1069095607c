"""A spec for the user's code, as wide as that code turns out to allow, tried with the judge's own cases."""

import contextlib
import json
from collections.abc import Callable
from dataclasses import replace
from typing import Any, get_args

import torch
from pydantic import ValidationError

from kernelmill.authoring.derive.axes import Axes, find_axes
from kernelmill.authoring.derive.calls import Builder, Call, Origin, Origins, WithoutLargeFloats, is_index
from kernelmill.authoring.derive.integers import KEYS, Sample, integer_values
from kernelmill.authoring.derive.program import Program
from kernelmill.errors import SpecError, UsageError
from kernelmill.execution.devices.base import Budget
from kernelmill.execution.devices.interpreter import InterpreterDevice
from kernelmill.execution.devices.storage import dtype_name
from kernelmill.execution.worker.messages import unpack
from kernelmill.records.op import SpecRecord
from kernelmill.spec.case import Case
from kernelmill.spec.expression import evaluate, names_in
from kernelmill.spec.inputs import DType
from kernelmill.spec.model import Spec
from kernelmill.verify.cases.schedule import SMALL, schedule
from kernelmill.verify.cases.sizes import cost, resized, scaled_down
from kernelmill.verify.oracle.chunks import separable_axes
from kernelmill.verify.oracle.reference import Reference

_TRIED = Budget(elements=2**16, volume=2**22, rows=float("inf"))
_LARGEST_TRIED = Budget(elements=2**25, volume=2**31, rows=float("inf"))
_ALWAYS_TIMED = Budget(elements=2**28, volume=float("inf"), rows=float("inf"))  # its oracle fits a GPU of 24 GB
_MOST_RAISES = 4  # of one axis's min, before the axis is fixed


class Draft:
    """`content` is that of spec.yaml. `write_reference` gives reference.py, which has to make the inputs in `made`."""

    def __init__(
        self, head: dict[str, Any], program: Program, build: Builder, write_reference: Callable[["Draft"], str | None]
    ) -> None:
        self.program, self._build, self._write_reference = program, build, write_reference
        for name, value in build([knob.value for knob in program.knobs], "meta").scalars.items():
            plain(name, value)
        self.axes: Axes = find_axes(program, build)
        with Origins() as origins:
            self.call = build(self.axes.values(program, self.axes.sizes), "meta")
        if not (tensors := self.call.tensors):
            raise UsageError("none of the inputs is a tensor")
        self.dtype = dtype_of(max(tensors.values(), key=torch.is_floating_point))
        self._origins = {name: origins.of(tensor) for name, tensor in tensors.items()}
        self._origins |= dict.fromkeys(self.call.parameters, "real")
        self._origins |= {name: "positive" for name in self.call.buffers if name.endswith("running_var")}
        self._head, self._limits = head, {name: dict[str, Any](found) for name, found in self.axes.limits.items()}
        self.extras: dict[str, Any] = {}
        self._outruns_the_code = False  # it allows sizes at which the code could not make its inputs
        self.layout, self.dtypes = "any", [self.dtype]
        self.workloads: list[dict[str, Any]] = [{**self.axes.sizes, "dtype": self.dtype}]
        self.notes = [] if self.axes.is_complete else ["It is slow to try, so some of its sizes stay as they are."]

    @property
    def made(self) -> list[str]:
        return [name for name, origin in self._origins.items() if origin is None]

    @property
    def content(self) -> dict[str, Any]:
        inputs = {name: self._input(name, value) for name, value in self.call.inputs.items()}
        parts = {"inputs": inputs, "dtypes": self.dtypes, "axes": self._limits, **self.extras}
        return {**self._head, **{key: part for key, part in parts.items() if part}, "workloads": self.workloads}

    @property
    def spec(self) -> Spec:
        try:
            return Spec.model_validate(self.content)
        except ValidationError as error:
            raise UsageError(f"a spec cannot express it: {error.errors()[0]['msg']}") from None

    @property
    def reference_source(self) -> str | None:
        return self._write_reference(self)

    def reference(self) -> Reference:
        return Reference(SpecRecord(spec=self.spec, reference_source=self.reference_source), "cpu")

    def small_case(self) -> Case | None:
        spec = self.spec
        cases = (scaled_down(spec, spec.workload_cases[0], budget) for budget in (SMALL, _TRIED, _LARGEST_TRIED))
        return next(filter(None, cases), None)

    def call_at(self, case: Case) -> Call:
        if self._outruns_the_code and not self.made:
            return replace(self.call, inputs=self.reference().inputs(case))
        call = self._build(self.axes.values(self.program, case.axes), "cpu")
        drawn = [name for name, tensor in call.tensors.items() if is_index(tensor) and name not in self.made]
        own = self.reference().inputs(case) if drawn and self.made else {}  # the code's may be out of range here
        return replace(call, inputs=call.inputs | {name: own[name] for name in drawn if own})

    def state_integers(self) -> None:
        """Has the judge draw the indices, slots and lengths whose rules are found. `call.run` must take any sizes."""
        names = [name for name, tensor in self.call.tensors.items() if is_index(tensor)]
        if not names or not any(tensor.is_floating_point() for tensor in self.call.tensors.values()):
            return
        own = {}
        with contextlib.suppress(Exception), WithoutLargeFloats():
            own = self._build(self.axes.values(self.program, self.axes.sizes), "cpu").tensors
        if all(name in own and not own[name].is_meta for name in names):
            integers = {name: own[name] for name in names}
            drawn = [name for name in names if self._origins[name] is not None]
            sample = Sample(self.call.run, self._blanks_at, self.axes.sizes, self._limits, integers, drawn)
            found, pinned = integer_values(sample)
            self._limits |= {pinned: {"choice": [self.axes.sizes[pinned]]}} if pinned else {}
            for name, values in found.items():
                self._state(name, values)
        if left := [name for name in names if name in self.made]:
            self.notes.append(
                f"No rule was found for the values of {', '.join(left)}, so reference.py's make_inputs makes them with "
                f"your code. For more varied ones, take them out of it and give each in spec.yaml {KEYS}."
            )
        elif not self.made:
            self._drop_the_codes_minima()

    def _blanks_at(self, sizes: dict[str, int]) -> dict[str, Any]:
        return self.call.inputs | {
            name: tensor.new_empty([int(evaluate(extent, sizes)) for extent in self.axes.shapes[name]])
            for name, tensor in self.call.tensors.items()
        }

    def _state(self, name: str, values: dict[str, Any]) -> None:
        self._origins[name] = values
        count = "*".join(str(each) if str(each).isidentifier() else f"({each})" for each in self.axes.shapes[name])
        if values.get("unique") and count != values["index"] and names_in(relation := f"{count} <= {values['index']}"):
            self.extras["where"] = [*self.extras.get("where", []), relation]

    def _drop_the_codes_minima(self) -> None:
        """A pool had to be large enough for the code's own draws, which are no longer used."""
        stated = [values for values in self._origins.values() if isinstance(values, dict)]
        bounds = [values["index"] if "index" in values else values["range"][1] for values in stated]
        self._outruns_the_code = bool(stated)
        for axis in {axis for bound in bounds for axis in names_in(bound)} & self._limits.keys():
            self._limits[axis].pop("min", None)
        for name, values in self._origins.items():
            if isinstance(values, dict) and "range" in values and values.get("sorted"):  # offsets have two ends
                for axis in self.axes.sizes.keys() & self.axes.shapes[name]:
                    self._limits[axis] = {"min": 2} | self._limits.get(axis, {})
        self._limits = {axis: limits for axis, limits in self._limits.items() if limits}

    def refine(self) -> None:
        if not self.axes.sizes:
            self.notes.append("None of its sizes was found to vary, so a kernel is judged at one shape alone.")
        if not (small := self.small_case()):
            self.notes.append("Even its smallest case is large, so it was tried on shapes alone. It needs a GPU.")
            return
        if any(is_index(self.call.tensors[name]) for name in self.made):  # the code's own offsets may not fit `small`
            self._narrow_axes()
            small = self.small_case() or small
        self._watch_one_call(small)
        self._narrow_values(small)
        self._narrow_axes()
        spec = self.spec
        if (small := self.small_case()) and (separable := separable_axes(self.reference(), small)):
            self.extras["batch_axes"] = separable
        if not scaled_down(spec, spec.workload_cases[0], InterpreterDevice.budget):
            self.notes.append("Its smallest case is too large for the interpreter, so it needs a GPU.")
        if (timed := scaled_down(spec, spec.workload_cases[0], _ALWAYS_TIMED)) and timed != spec.workload_cases[0]:
            self.workloads.append({**timed.axes, "dtype": timed.dtype})
            self.notes.append("A GPU may have no room to judge it at its own size, so it has a smaller workload too.")

    def _input(self, name: str, value: Any) -> Any:
        keyword = {"keyword": True} if name in self.call.keywords else {}
        if not isinstance(value, torch.Tensor):
            return (
                {"value": plain(name, value), **keyword} if keyword or isinstance(value, dict) else plain(name, value)
            )
        origin, dtype = self._origins[name], dtype_of(value)
        values = {"index": self._bound(name, origin)} if isinstance(origin, int) else origin
        is_implied = dtype == ("int64" if isinstance(values, dict) and "index" in values else self.dtype)
        found = {"dtype": not is_implied and dtype, "values": values != "real" and values}
        found["layout"] = self.layout != "any" and self.layout
        return {"shape": self.axes.shapes[name], **{key: given for key, given in found.items() if given}, **keyword}

    def _bound(self, name: str, bound: int) -> str | int:
        """An index whose bound is an axis's size picks along that axis, and is seldom as long as it."""
        equal = [axis for axis, size in self.axes.sizes.items() if size == bound]
        return min(equal, key=lambda axis: axis in self.axes.shapes[name]) if equal else bound

    def _watch_one_call(self, small: Case) -> None:
        call = self.call_at(small)
        results = []
        for _ in range(2):
            copies = {name: tensor.clone() for name, tensor in call.tensors.items()}
            results.append(outputs_of(call.run(call.inputs | copies)))
        if not all(map(agree, *results)):
            raise UsageError(
                "two calls with the same inputs give different results. A random op needs a spec with a `check`; "
                "a model with dropout can be put in eval mode, as `import --eval` does"
            )
        if changed := [name for name, tensor in call.tensors.items() if not agree(tensor, copies[name])]:
            self.extras["mutates"] = changed

    def _narrow_values(self, small: Case) -> None:
        """Any real values if they will do, since a kernel that has only met the example's may be wrong on the rest."""
        free = [name for name, origin in self._origins.items() if origin == "real"]
        if self._is_defined(small):
            return
        fallbacks: list[Origin] = ["positive", None]
        for fallback in fallbacks:
            self._origins |= dict.fromkeys(free, fallback)
            if self._is_defined(small):
                for name in free:
                    self._origins[name] = "real"
                    self._origins[name] = "real" if self._is_defined(small) else fallback
                return
        self._origins |= dict.fromkeys(free, "real")

    def _is_defined(self, small: Case) -> bool:
        reference, large = self.reference(), dict.fromkeys(self.call.tensors, "large")
        try:
            reference.oracle(reference.inputs(small.model_copy(update={"ranges": large})))
            found = [reference.oracle(reference.inputs(small.model_copy(update={"seed": at}))) for at in range(4)]
        except SpecError:
            return False
        return not any(tensor.isnan().any() for tensors in found for tensor in tensors)

    def _narrow_axes(self) -> None:
        """Until the reference takes every case: shapes alone do not show all that it refuses."""
        raises = dict.fromkeys(self.axes.sizes, 0)
        while True:
            spec, reference = self.spec, self.reference()
            cases = [*filter(None, [self.small_case()]), *schedule(spec, _TRIED, seed=0).generated]
            failure = next(((case, error) for case in cases if (error := _refusal(reference, case))), None)
            if not failure:
                return
            case, error = failure
            smaller = [axis for axis, size in self.axes.sizes.items() if case.axes[axis] < size]
            fixed = {axis: resized(case, {axis: self.axes.sizes[axis]}) for axis in smaller}
            affordable = [a for a in smaller if cost(spec, fixed[a]).elements <= _LARGEST_TRIED.elements]
            axis = next((axis for axis in affordable if not _refusal(reference, fixed[axis])), None)
            if not axis:
                raise UsageError(f"the reference fails at {case.sizes} in {case.dtype}: {error}{self._advice()}")
            if shorter := self._outgrown_by(axis, case, reference):
                self.extras["where"] = [*self.extras.get("where", []), f"{axis} >= {shorter}"]
                continue
            raises[axis] += 1
            least = min(2 * case.axes[axis], self.axes.sizes[axis]) if raises[axis] <= _MOST_RAISES else None
            self._limits[axis] = self._limits.get(axis, {}) | {"min": least or self.axes.sizes[axis]}

    def _advice(self) -> str:
        names = [name for name, tensor in self.call.tensors.items() if is_index(tensor)]
        return f". If {' or '.join(names)} is at fault, write spec.yaml yourself, with {KEYS}" if names else ""

    def _outgrown_by(self, axis: str, case: Case, reference: Reference) -> str | None:
        """The axis that a model's table, such as a mask or an embedding of positions, has to be as long as."""
        if self.axes.homes[axis][0] in (*self.call.parameters, *self.call.buffers):
            for other, size in case.axes.items():
                is_within = self.axes.sizes[other] <= self.axes.sizes[axis] and size > case.axes[axis]
                tries = (resized(case, {axis: size}), resized(case, {axis: max(size - 1, 2)}))
                if is_within and not _refusal(reference, tries[0]) and _refusal(reference, tries[1]):
                    return other
        return None


def plain(name: str, value: Any) -> Any:
    """As a spec would hold it."""
    try:
        return json.loads(json.dumps(value, allow_nan=False))
    except (TypeError, ValueError):
        raise UsageError(
            f"the input {name} is {value!r:.60}, but a spec holds tensors, finite numbers, text, and lists of the "
            "last two: give each tensor as an input of its own, and fix anything else inside the reference"
        ) from None


def outputs_of(result: Any) -> list[torch.Tensor]:
    outputs = unpack(result)[1]
    if not all(isinstance(output, torch.Tensor) for output in outputs):
        raise UsageError(f"the reference has to return a tensor or a flat tuple of them, not {result!r:.80}")
    return outputs


def agree(a: torch.Tensor, b: torch.Tensor) -> bool:
    return (a.shape, a.dtype) == (b.shape, b.dtype) and bool(((a == b) | (a.isnan() & b.isnan())).all())


def _refusal(reference: Reference, case: Case) -> SpecError | None:
    try:
        inputs = reference.inputs(case)
        reference.outline(case, inputs)
        reference.oracle(inputs)
    except SpecError as error:
        return error
    return None


def dtype_of(tensor: torch.Tensor) -> str:
    if (name := dtype_name(tensor.dtype)) not in get_args(DType):
        raise UsageError(f"a spec cannot express inputs of {name}")
    return name
