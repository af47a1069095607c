"""The user's kernel, reference and example, as the engine takes them: a kernel file, a spec and a reference.py."""

import inspect
import io
import json
import os
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from pydantic import ValidationError

from kernelmill.api.derive import Derivation
from kernelmill.api.sources import excerpts_of
from kernelmill.authoring.derive.integers import KEYS
from kernelmill.authoring.derive.naming import positional_names
from kernelmill.engine.values import Op
from kernelmill.errors import UsageError
from kernelmill.execution.shipping import Adapted, as_source
from kernelmill.records.environment import EnvironmentRecord
from kernelmill.records.op import SpecRecord
from kernelmill.spec.case import ABSENT, Case
from kernelmill.spec.example import OWN_VALUES, Example
from kernelmill.spec.inputs import FloatRange
from kernelmill.spec.kernel import Kernel
from kernelmill.spec.loader import explain_refusal, read_keys, spec_file
from kernelmill.spec.model import REFERENCE_FILE, Spec
from kernelmill.verify.cases.layouts import DENSE, layouts_of, place
from kernelmill.verify.cases.values import NAN, UNIT

SpecLike = str | os.PathLike[str] | Mapping[str, Any]

_MOST_SENT = 2**28  # bytes of the example's own values
_MAKE_INPUTS = """

def make_inputs(axes, dtype, generator, device):
    made = dict(_kept)
    for name, at, axis in {following!r}:
        made[name] = axes[axis] if at < 0 else [*made[name][:at], axes[axis], *made[name][at + 1 :]]
    return made
"""


class UsersCall:
    def __init__(
        self,
        kernel: Callable[..., Any],
        reference: Callable[..., Any],
        args: Sequence[Any],
        kwargs: Mapping[str, Any],
        spec: SpecLike | None,
    ) -> None:
        if not (callable(kernel) and callable(reference)):
            raise UsageError(
                "give two functions, the kernel's launcher and its reference, and then the example's arguments"
            )
        args = [args] if isinstance(args, torch.Tensor) else list(args)
        self.name, self._is_lenient = getattr(kernel, "__name__", type(kernel).__name__), spec is None
        keys, self._source = _read(spec)
        names = _names(kernel, reference, args, kwargs, keys)
        given = dict(zip(names, args, strict=True)) | dict(kwargs)
        inputs = {name: _as_input(value) for name, value in given.items() if _is_input(name, value)}
        if not any(isinstance(value, torch.Tensor) for value in inputs.values()):
            raise UsageError("none of the example's arguments is a tensor")
        fixed = {name: value for name, value in given.items() if name not in inputs}
        tuples = frozenset(name for name in inputs if isinstance(given[name], tuple))
        self._kernel, self._reference = (Adapted(function, names, fixed, tuples) for function in (kernel, reference))
        with torch.inference_mode(False), torch.no_grad(), torch.random.fork_rng([]):
            derived = self._derived = Derivation(lambda values: self._reference(**values), inputs, kwargs)
        if derived.is_random and "check" not in self._source:
            raise UsageError("the reference is random: give the path of a spec whose reference.py has a `check`")
        trained = [name for name in derived.tensors if given[name].requires_grad]
        self._inputs, self._spec = inputs, _merged(derived, inputs, {"gradients": trained} | keys)
        self._kept = [name for name in derived.kept if "values" not in keys.get("inputs", {}).get(name, {})]
        self.notes = [
            f"No rule was found for the values of {name}, so they and all sizes stay the example's. "
            f"To vary them, give a spec= that has each input's shape, and for {name} {KEYS}."
            for name in ([] if "make_inputs" in self._source else self._kept)
        ]
        self.notes += [] if _states_shapes(derived, keys) else derived.notes
        module = getattr(kernel, "__self__", kernel)
        if trained and isinstance(module, torch.nn.Module) and any(own.requires_grad for own in module.parameters()):
            self.notes.append(
                "The gradients of the module's own parameters are not judged. For that, give functions that take "
                "them as arguments, as with torch.func.functional_call."
            )
        self._excerpts = excerpts_of(kernel)

    def for_engine(self, environment: EnvironmentRecord) -> tuple[Op, Kernel]:
        derived, device = self._derived, "cuda" if environment.platform.kind == "cuda" else "cpu"
        following = [entry for entry in derived.following if entry[2] in self._spec.limits]
        kept = {name: self._inputs[name] for name in (*self._kept, *(name for name, _, _ in following))}
        made = as_source("_kept", kept, device) + _MAKE_INPUTS.format(following=following) if kept else ""
        try:
            reference = f"{made}\n{self._source}\n{as_source('reference', self._reference, device)}"
            kernel = Kernel("kernel.py", as_source("solve", self._kernel, device).encode(), excerpts=self._excerpts)
        except Exception as error:
            raise UsageError(
                f"the kernel or the reference cannot be sent to another process ({error}): move it into a module, "
                "or make what it refers to inside the function"
            ) from error
        own = {
            name: tensor.detach().cpu().contiguous().clone()
            for name, tensor in derived.tensors.items()
            if tensor.nbytes <= _MOST_SENT
        }
        torch.save(own, saved := io.BytesIO())
        layouts = {name: _layout(self._spec, name, tensor) for name, tensor in derived.tensors.items()}
        absent = {name: ABSENT for name in self._spec.tensors if self._inputs[name] is None}
        case = _case_of(self._spec, self._inputs, derived.dtype)
        case = case.model_copy(update={"ranges": dict.fromkeys(own, OWN_VALUES) | absent, "layouts": layouts})
        example = Example(case, saved.getvalue(), self._is_lenient)
        return Op(SpecRecord(spec=self._spec, reference_source=reference), environment, example), kernel

    def spec_without(self, case: Case) -> dict[str, Any]:
        """The keys that leave out what a failing case has and the example has not."""
        own = _case_of(self._spec, self._inputs, self._derived.dtype)
        dense = [name for name, tensor in self._derived.tensors.items() if tensor.is_contiguous()]
        views = [name for name, layout in case.layouts.items() if layout != DENSE and name in dense]
        inputs: dict[str, dict[str, Any]] = {name: {"layout": "contiguous"} for name in views}
        for name in (name for name in self._derived.tensors if case.ranges.get(name) == NAN):
            inputs[name] = inputs.get(name, {}) | {"finite": True}
        needs_values = any(within not in (UNIT, ABSENT) for within in case.ranges.values())  # which any size may have
        larger = [axis for axis, size in case.axes.items() if size > own.axes[axis] and not needs_values]
        keys = {"inputs": inputs, "axes": {axis: {"max": own.axes[axis]} for axis in larger}}
        return {key: value for key, value in keys.items() if value and self._is_lenient}

    @property
    def legend(self) -> str:
        """What the letters in hints and in a suggested spec stand for."""
        shapes = [f"{name} is [{', '.join(map(str, given.shape))}]" for name, given in self._spec.tensors.items()]
        return f"The axes: {', '.join(shapes)}."


def _read(spec: SpecLike | None) -> tuple[dict[str, Any], str]:
    """Its keys, and the reference.py beside it."""
    if spec is None or isinstance(spec, Mapping):
        return dict(spec or {}), ""
    path = spec_file(Path(spec)) if Path(spec).is_dir() else Path(spec)
    beside = path.with_name(REFERENCE_FILE)
    return read_keys(path), beside.read_text("utf-8-sig") if beside.is_file() else ""


def _names(
    kernel: Any, reference: Any, args: list[Any], kwargs: Mapping[str, Any], keys: Mapping[str, Any]
) -> list[str]:
    """Of the positional arguments: the spec's if it lists them all, else the kernel's own, else the reference's."""
    listed = [name for name in keys.get("inputs") or () if name not in kwargs]
    own = positional_names(kernel if _has_names(kernel) else reference, args, kwargs)
    return listed[: len(args)] if len(listed) >= len(args) and not set(listed) <= set(own) else own


def _has_names(function: Any) -> bool:
    try:
        return any(given.kind < given.VAR_POSITIONAL for given in inspect.signature(function).parameters.values())
    except (TypeError, ValueError):
        return False


def _is_input(name: str, value: Any) -> bool:
    """Whether a spec can hold it. Any other argument, such as a dtype, is passed as it is."""
    if isinstance(value, torch.Tensor):
        return True
    if isinstance(value, list | tuple) and any(isinstance(item, torch.Tensor) for item in value):
        raise UsageError(f"{name} is a list of tensors: wrap both functions so that each tensor is an argument")
    items = value if isinstance(value, list | tuple) else [value]
    return all(item is None or type(item) in (bool, int, float, str) for item in items)


def _as_input(value: Any) -> Any:
    return value.detach() if isinstance(value, torch.Tensor) else json.loads(json.dumps(value))


def _merged(derived: Derivation, inputs: Mapping[str, Any], keys: Mapping[str, Any]) -> Spec:
    """The user's keys go over the derived ones, input by input and axis by axis."""
    own = derived.content
    merged = dict(own["inputs"])
    for name, given in (keys.get("inputs") or {}).items():
        if name in derived.tensors and isinstance(given, Mapping):
            staying = ("keyword", "dtype") if "shape" in given else merged[name]
            merged[name] = {key: value for key, value in merged[name].items() if key in staying} | dict(given)
        elif name in merged:
            merged[name] = {"keyword": merged[name]["keyword"]} | (
                dict(given) if isinstance(given, Mapping) else {"value": given}
            )
        else:
            raise UsageError(f'spec names the input "{name}", but the example has {", ".join(merged)}')
    renames = _states_shapes(derived, keys)
    axes = {} if renames else dict(own["axes"])
    for name, limits in (keys.get("axes") or {}).items():
        axes[name] = dict(limits) if "choice" in limits else axes.get(name, {}) | dict(limits)
    content = (
        own
        | {"where": [] if renames or "workloads" in keys else derived.size_limits(keys.get("axes") or {})}
        | dict(keys)
        | {"op": "check", "reference": f"{REFERENCE_FILE}:reference", "inputs": merged, "axes": axes, "versions": []}
    )
    try:
        if "workloads" not in content:
            outline = Spec.model_construct(op="", inputs=Spec.inputs_from(merged), dtypes=[], workloads=[])
            case = _case_of(outline, inputs, derived.dtype)
            content["dtypes"] = list(dict.fromkeys([derived.dtype, *content["dtypes"]]))
            content["workloads"] = [{**case.sizes, "dtype": derived.dtype}]
        spec = Spec.model_validate(content)
    except ValidationError as error:
        raise UsageError(f"spec: {explain_refusal(error)}") from None
    if objection := spec.objection(_case_of(spec, inputs, derived.dtype)):
        raise UsageError(f"the example lies outside the spec: it {objection}")
    return spec


def _states_shapes(derived: Derivation, keys: Mapping[str, Any]) -> bool:
    stated = [given for name, given in (keys.get("inputs") or {}).items() if name in derived.tensors]
    return any("shape" in given for given in stated if isinstance(given, Mapping))


def _case_of(spec: Spec, inputs: Mapping[str, Any], dtype: str) -> Case:
    present = {name: tensor for name, tensor in spec.tensors.items() if inputs[name] is not None or not tensor.optional}
    for name in (name for name in present if not isinstance(inputs[name], torch.Tensor)):
        advice = "; add `optional: true` to it" * (inputs[name] is None)
        raise UsageError(f"spec gives {name} a shape, but in the example it is {inputs[name]!r:.40}{advice}")
    scalars = {
        name: float(inputs[name]) if isinstance(given, FloatRange) and type(inputs[name]) is int else inputs[name]
        for name, given in spec.scalars.items()
    }
    try:
        axes, batch = spec.sizes_in({name: inputs[name].shape for name in present}, scalars)
    except (ValueError, KeyError) as error:
        raise UsageError(f"the example does not fit the spec's shapes: {error}") from None
    for axis in [axis for axis in spec.limits if axis not in axes]:  # a bound's own, or an absent input's
        if not spec.workloads:
            raise UsageError(
                f"no tensor of the example has the axis {axis}: give spec the inputs' shapes with it, or `workloads`"
            )
        axes[axis] = spec.workload_cases[0].axes[axis]
    sizes = {axis: axes[axis] for axis in spec.limits}
    return Case(axes=sizes, batch=batch, dtype=dtype, scalars={name: scalars[name] for name in spec.varying})


def _layout(spec: Spec, name: str, tensor: torch.Tensor) -> str:
    """The one of the judge's that has the most of the example's gaps, and none that the example lacks."""
    if tensor.is_contiguous():
        return DENSE
    shape = list(tensor.shape)

    def gaps(strides: Sequence[int]) -> set[tuple[int, bool]]:
        """The dimensions that do not follow tightly on the next, and whether each is broadcast."""
        tight = [*(size * step for size, step in zip(shape[1:], strides[1:], strict=True)), 1]
        return {(at, not step) for at, step in enumerate(strides) if step != tight[at] and shape[at] > 1}

    found = {layout: gaps(place(spec.tensors[name], shape, layout).strides) for layout in layouts_of(spec, name)}
    fitting = [layout for layout in found if found[layout] <= gaps(tensor.stride())]
    return max(fitting, key=lambda layout: len(found[layout]), default=DENSE)
