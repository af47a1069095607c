"""The spec of an op, and the rules that tie its parts together."""

import itertools
import math
import re
from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property
from typing import Annotated, Any, Literal, Self

from pydantic import (
    AfterValidator,
    BeforeValidator,
    ConfigDict,
    Discriminator,
    Field,
    JsonValue,
    StrictInt,
    Tag,
    TypeAdapter,
    ValidationInfo,
    model_validator,
)

from kernelmill.model import Model
from kernelmill.spec import limits
from kernelmill.spec.binding import BATCH, bind_shapes
from kernelmill.spec.case import Backward, Case
from kernelmill.spec.expression import evaluate, is_relation, names_in
from kernelmill.spec.inputs import (
    Arithmetic,
    Choice,
    Constant,
    FloatRange,
    Input,
    IntRange,
    Range,
    Scalar,
    TensorInput,
    WrittenDType,
)
from kernelmill.spec.words import fix_for_key, whole

REFERENCE_FILE = "reference.py"
BUILT_IN_BASELINES = ("eager", "compile")

LAYOUTS, VALUES = "layouts", "values"  # a workload's keys, each unless an axis or a scalar has that name
WORKLOAD_VALUES = ("lowest", "highest")
WORKLOAD_LAYOUTS = {"sliced": 2, "transposed": 2, "permuted": 3}  # with the fewest dimensions of each

Place = tuple[str | int, ...]


class Inconsistent(ValueError):
    """Parts of a spec disagree; `place` leads to the one to fix."""

    def __init__(self, place: Place, message: str) -> None:
        super().__init__(message)
        self.place = place


def _matching(pattern: str, wanted: str) -> AfterValidator:
    def check(text: str) -> str:
        if not re.fullmatch(pattern, text):
            raise ValueError(f'"{text}" is not {wanted}')
        return text

    return AfterValidator(check)


def _relation(text: str) -> str:
    if not is_relation(text):
        raise ValueError(f'"{text}" compares nothing: write a relation such as "M >= N"')
    return text


Name = Annotated[str, _matching(r"[^\W\d]\w*", "a name of letters, digits and underscores")]
Function = Annotated[
    str, _matching(r"reference\.py:\w+|\w+(\.\w+)+", "a dotted name such as torch.softmax, or reference.py:function")
]
Relation = Annotated[str, AfterValidator(_relation)]
Size = Annotated[StrictInt, Field(ge=0), BeforeValidator(whole)]

SweptDType = Annotated[
    Annotated[WrittenDType, Tag("<word>")] | Annotated[list[WrittenDType], Tag("<list>")],
    Discriminator(lambda value: "<list>" if isinstance(value, list) else "<word>"),
]


class Axis(Model):
    min: Size = 1
    max: Size | None = Field(default=None, description="Left out: the largest in a workload.")
    multiple_of: Annotated[StrictInt, Field(ge=1), BeforeValidator(whole)] = 1
    choice: Annotated[list[Size], Field(min_length=1)] | None = None

    @model_validator(mode="after")
    def _leaves_a_size(self) -> Self:
        if self.max is not None and self.max < self.min:
            raise ValueError(f"max {self.max} is below min {self.min}")
        for size in self.choice or ():
            if objection := self.objection(size):
                raise ValueError(f"its choice {size} is {objection}")
        return self

    def objection(self, size: int) -> str | None:
        if size < self.min:
            return f"below the axis's min of {self.min}"
        if self.max is not None and size > self.max:
            return f"above the axis's max of {self.max}"
        if size % self.multiple_of:
            return f"not a multiple of {self.multiple_of}"
        if self.choice and size not in self.choice:
            return f"not one of {self.choice}"
        return None


class Workload(Model):
    """What gets timed. Its other keys are axes, scalar choices, `layouts` and `values`, which the spec checks.

    As written, a key may hold a list to sweep. The spec replaces such a workload by those that it stands for.
    """

    model_config = ConfigDict(extra="allow")

    dtype: SweptDType | None = None
    weight: Annotated[float, Field(gt=0, allow_inf_nan=False, strict=True)] = 1.0

    @property
    def named(self) -> dict[str, Any]:
        return self.model_extra or {}


class VersionNote(Model):
    """Either a file in the op's folder, or a function of an importable package under a name of its own."""

    file: Annotated[str, _matching(r"[^/]+\.py", "the name of a .py file in the op's folder")] | None = None
    name: Annotated[str, _matching(r"[^\W_][\w.+-]*", "a name of letters, digits and _ . + -")] | None = None
    entry: (
        Annotated[str, _matching(r"\w+(\.\w+)*:\w+(\.\w+)*", "a function such as our_package.losses:cross_entropy")]
        | None
    ) = None
    note: str = ""

    @model_validator(mode="after")
    def _is_one_kind(self) -> Self:
        if bool(self.file) == bool(self.entry) or bool(self.name) != bool(self.entry):
            raise ValueError('give a "file", or else a "name" and an "entry"')
        return self

    @property
    def version(self) -> str:
        return self.name or str(self.file).removesuffix(".py")


class Spec(Model):
    op: str = Field(description="The folder's name.")
    reference: Function = Field(default=f"{REFERENCE_FILE}:reference", description="Such as torch.softmax.")
    inputs: dict[Name, Input] = Field(description="The arguments of the reference and of `solve`, in order.")
    dtypes: list[WrittenDType] = Field(min_length=1, description="Those that a kernel has to take.")
    axes: dict[Name, Axis] = Field(default={}, description="The sizes that each axis may have.")
    where: list[Relation] = Field(default=[], description="Relations that every case keeps, such as M >= N.")
    workloads: list[Workload] = Field(min_length=1, description="What gets timed. A list in one is a sweep.")
    batch_axes: list[Name] = Field(default=[], description="The oracle may be computed in chunks along these.")
    precision: Literal["ieee", "tf32"] = Field(default="ieee", description="tf32 allows TF32 products for float32.")
    mutates: list[Name] = Field(default=[], description="The inputs that the op changes in place.")
    gradients: list[Name] = Field(default=[], description="The inputs whose gradients are judged.")
    flops: Arithmetic | None = Field(default=None, description="Arithmetic on axes, for the floor.")
    bytes: Arithmetic | None = Field(default=None, description="Arithmetic on axes, for the floor.")
    baselines: dict[str, Function] = Field(default={}, description="Timed beside eager and compile.")
    allow_torch: list[str] = Field(default=[], description="Torch functions that a kernel may call all the same.")
    versions: list[VersionNote] = Field(default=[], description="Order, notes and entries. A file need not be listed.")

    @staticmethod
    def inputs_from(given: Any) -> dict[str, Any]:
        """As `inputs` holds them. Raises ValidationError."""
        return TypeAdapter(dict[Name, Input]).validate_python(given)

    @cached_property
    def tensors(self) -> dict[str, TensorInput]:
        return {name: given for name, given in self.inputs.items() if isinstance(given, TensorInput)}

    @cached_property
    def scalars(self) -> dict[str, Scalar]:
        return {name: given for name, given in self.inputs.items() if not isinstance(given, TensorInput)}

    @cached_property
    def varying(self) -> dict[str, Scalar]:
        return {name: given for name, given in self.scalars.items() if not isinstance(given, Constant)}

    @cached_property
    def limits(self) -> dict[str, Axis]:
        """Every axis that the inputs use, in their order."""
        names = [name for tensor in self.tensors.values() for name in tensor.names if name not in self.scalars]
        return {name: self.axes.get(name, Axis()) for name in names}

    @cached_property
    def batched(self) -> bool:
        return any(BATCH in tensor.shape for tensor in self.tensors.values())

    @cached_property
    def workload_cases(self) -> list[Case]:
        return [self._case_of(workload) for workload in self.workloads]

    def largest(self, axis: str) -> int:
        limits = self.limits[axis]
        if limits.choice:
            return max(limits.choice)
        top = max(case.axes[axis] for case in self.workload_cases) if limits.max is None else limits.max
        return top - top % limits.multiple_of

    def bindings(self, case: Case) -> dict[str, JsonValue]:
        """The value of every axis and every scalar argument."""
        return {name: given.levels[0] for name, given in self.scalars.items()} | case.sizes

    def shapes(self, case: Case) -> dict[str, list[int]]:
        bindings = self.bindings(case)
        return {name: tensor.shape_at(bindings, case.batch) for name, tensor in self.tensors.items()}

    def sizes_in(
        self, shapes: Mapping[str, Sequence[int]], scalars: Mapping[str, Any]
    ) -> tuple[dict[str, int], list[int]]:
        """The axes that a call's shapes tell, whatever their limits, and its batch dimensions. Raises ValueError."""
        tensors = [(name, self.tensors[name].shape, shape) for name, shape in shapes.items()]
        return bind_shapes(tensors, dict.fromkeys(self.limits, range(limits.TENSOR_BYTES)), scalars)

    def objection(self, case: Case) -> str | None:
        """Why the case lies outside this spec, if it does."""
        if case.dtype not in self.dtypes:
            return f"has dtype {case.dtype}, but dtypes lists {_listed(self.dtypes)}"
        for axis, size in case.axes.items():
            if objection := self.limits[axis].objection(size):
                return f"has {axis} = {size}, which is {objection}"
        for name, value in case.scalars.items():
            if not self.scalars[name].allows(value):
                return f"has {name} = {value!r}, which the input does not allow"
        try:
            bindings = self.bindings(case)
            broken = [relation for relation in self.where if not evaluate(relation, bindings)]
            lacks = {name: tensor.objection(bindings, case.batch, case.dtype) for name, tensor in self.tensors.items()}
        except ValueError as error:
            return f"is impossible: {error}"
        if broken:
            return f'breaks the relation "{broken[0]}"'
        return next((f"leaves {name} {lack}" for name, lack in lacks.items() if lack), None)

    @model_validator(mode="after")
    def _is_consistent(self, info: ValidationInfo) -> Self:
        for problem in self._stray_names():
            raise problem
        sweeps = [self._sweep_of(index, workload) for index, workload in enumerate(self.workloads)]
        if is_limited := info.context == limits.LIMITED:
            self._check_limits([math.prod(map(len, sweep.values())) for sweep in sweeps])
        swept = []
        for index, (written, sweep) in enumerate(zip(self.workloads, sweeps, strict=True)):
            for values in itertools.product(*sweep.values()):
                point = dict(zip(sweep, values, strict=True))
                workload = written.model_copy(update=point | self._as_meant(written.named | point))
                self._check_names(index, workload)
                case = self._case_of(workload)
                if objection := self.objection(case) or (is_limited and limits.too_large(self, case)):
                    at = f" at {', '.join(f'{name} = {value}' for name, value in point.items())}" if point else ""
                    raise Inconsistent(("workloads", index), f"workload {index + 1}{at} {objection}")
                swept.append(workload)
        self.workloads[:] = swept
        return self

    def _check_limits(self, counts: list[int]) -> None:
        if excess := limits.too_many(self, counts):
            raise Inconsistent(("workloads", excess[0]), f"workload {excess[0] + 1} {excess[1]}")
        for name, axis in self.axes.items():
            if max(axis.max or 0, axis.multiple_of, *axis.choice or ()) > limits.TENSOR_BYTES:
                raise Inconsistent(("axes", name), f"{name} goes past the limit of {limits.TENSOR_BYTES:,} for a size")

    def _as_meant(self, named: dict[str, Any]) -> dict[str, Any]:
        sizes = {name: whole(value) for name, value in named.items() if name in self.limits}
        ranges = {name: whole(value) for name, value in named.items() if isinstance(self.inputs.get(name), IntRange)}
        batch = {BATCH: list(map(whole, named[BATCH]))} if isinstance(named.get(BATCH), list) else {}
        choices = {
            name: given.as_listed(value)
            for name, value in named.items()
            if isinstance(given := self.inputs.get(name), Choice)
        }
        floats = {
            name: float(value)
            for name, value in named.items()
            if isinstance(self.inputs.get(name), FloatRange) and type(value) is int
        }
        return sizes | ranges | batch | choices | floats

    def _sweep_of(self, index: int, workload: Workload) -> dict[str, list[Any]]:
        """The keys that hold several values. A list that is itself a value of its key is not swept."""
        sweep = {}
        for name, given in {**workload.named, "dtype": workload.dtype}.items():
            if not isinstance(given, list) or (name in self.varying and self.varying[name].allows(given)):
                continue
            if name == BATCH and not any(isinstance(item, list) for item in given):
                continue
            if not given:
                raise Inconsistent(("workloads", index, name), f"workload {index + 1} lists no value for {name}")
            sweep[name] = given
        return sweep

    def _case_of(self, workload: Workload) -> Case:
        assert not isinstance(workload.dtype, list)
        return Case(
            axes={axis: workload.named[axis] for axis in self.limits},
            dtype=workload.dtype or self.dtypes[0],
            scalars={name: workload.named.get(name, given.levels[0]) for name, given in self.varying.items()},
            batch=workload.named.get(BATCH, []),
            layouts=self._by_input(workload, LAYOUTS),
            ranges=self._by_input(workload, VALUES),
        )

    def _by_input(self, workload: Workload, key: str) -> Any:
        return {} if key in (*self.limits, *self.varying) else workload.named.get(key, {})

    def _objection_to_values(self, given: Any) -> str | None:
        if not isinstance(given, dict):
            return f"has values = {given!r}: write them by input, as in {{lengths: highest}}"
        for name, end in given.items():
            if name not in self.tensors or not isinstance(self.tensors[name].values, Range):
                return f'has values for "{name}", which is not a tensor with `values: {{range: [...]}}`'
            if end not in WORKLOAD_VALUES:
                return f"has the values {end!r} for {name}, but the choices are {_listed(WORKLOAD_VALUES)}"
        return None

    def takes_layout(self, name: str, layout: str) -> bool:
        """Whether a workload may give it to that input."""
        tensor = self.tensors[name]
        is_free = tensor.layout == "any" or (tensor.layout == "rows" and layout != "transposed")
        return is_free and len(tensor.shape) >= WORKLOAD_LAYOUTS[layout]

    def _objection_to_layouts(self, given: Any) -> str | None:
        if not isinstance(given, dict):
            return f"has layouts = {given!r}: write them by input, as in {{{next(iter(self.tensors))}: transposed}}"
        for name, layout in given.items():
            if name not in self.tensors:
                return f'has a layout for "{name}", but the tensor inputs are {_listed(self.tensors)}'
            if not isinstance(layout, str) or layout not in WORKLOAD_LAYOUTS:
                return f"has the layout {layout!r}, but the layouts are {_listed(WORKLOAD_LAYOUTS)}"
            if not self.takes_layout(name, layout):
                return f"has {name} {layout}, which that input's `layout` or its number of dimensions rules out"
        return None

    def _stray_names(self) -> Iterator[Inconsistent]:
        if not self.tensors:
            yield Inconsistent(("inputs",), "no input is a tensor: give at least one a shape")
        elif all(tensor.optional for tensor in self.tensors.values()):
            yield Inconsistent(("inputs",), "every tensor is optional: at least one has to be there in every call")
        for axis in self.limits.keys() & {*self.tensors, *Workload.model_fields}:
            yield Inconsistent(("inputs",), f'"{axis}" cannot name an axis: it already names an input or a key')
        for name in self.varying.keys() & Workload.model_fields.keys():
            yield Inconsistent(("inputs", name), f'a workload could not tell the input "{name}" from its own key')
        for axis in self.axes.keys() - self.limits.keys():
            yield self._no_such_axis(("axes", axis), "axes", axis)
        for index, axis in enumerate(self.batch_axes):
            if axis not in self.limits:
                yield self._no_such_axis(("batch_axes", index), "batch_axes", axis)
        formulas: list[tuple[Place, str | None]] = [(("flops",), self.flops), (("bytes",), self.bytes)]
        for place, formula in formulas + [(("where", index), text) for index, text in enumerate(self.where)]:
            for name in names_in(formula or 0):
                if name not in self.limits and name not in self.scalars:
                    yield self._no_such_axis(place, str(place[0]), name)
        for index, name in enumerate(self.mutates):
            if name not in self.tensors:
                message = f'mutates names "{name}", but the tensor inputs are {_listed(self.tensors)}'
                yield Inconsistent(("mutates", index), message)
            elif self.tensors[name].optional:
                yield Inconsistent(
                    ("mutates", index), f'mutates names "{name}", which is optional: drop one of the two'
                )
        for index, name in enumerate(self.gradients):
            if objection := " twice" if name in self.gradients[:index] else self.objection_to_gradient(name):
                yield Inconsistent(("gradients", index), f'gradients names "{name}"{objection}')
        for name in self.baselines.keys() & BUILT_IN_BASELINES:
            yield Inconsistent(("baselines", name), f'"{name}" is always timed: give this baseline another name')
        first_at: dict[str, int] = {}
        for index, version in enumerate(self.versions):
            if first_at.setdefault(version.version, index) != index:
                yield Inconsistent(("versions", index), f"versions lists {version.file or version.name} twice")

    def objection_to_gradient(self, name: str) -> str | None:
        """The end of a sentence that names it."""
        if name not in self.tensors:
            return f", but the tensor inputs are {_listed(self.tensors)}"
        odd = [own for own in map(self.tensors[name].dtype_in, self.dtypes) if "float" not in own or "float8" in own]
        return f", which can be {odd[0]}: only floats of 16 bits or more have gradients" if odd else None

    def _check_names(self, index: int, workload: Workload) -> None:
        subject = f"workload {index + 1}"
        for name, value in workload.named.items():
            place = ("workloads", index, name)
            if name == BATCH and self.batched:
                if not (isinstance(value, list) and all(type(size) is int and size > 0 for size in value)):
                    raise Inconsistent(place, f'{subject} has "{BATCH}" = {value!r}: give a list of sizes')
            elif name in self.limits:
                if type(value) is not int:
                    raise Inconsistent(place, f"{subject} has {name} = {value!r}, which is not a whole number")
            elif name in self.scalars and name not in self.varying:
                raise Inconsistent(place, f'{subject} sets "{name}", which is fixed: make the input a choice')
            elif name in (LAYOUTS, VALUES) and name not in self.varying:
                if objection := (self._objection_to_layouts if name == LAYOUTS else self._objection_to_values)(value):
                    raise Inconsistent(place, f"{subject} {objection}")
            elif name in Spec.model_fields and name != "dtypes" and name not in self.varying:
                raise Inconsistent(
                    place, f'{subject} has "{name}", which belongs at the top level, with no indentation'
                )
            elif name == BATCH:
                raise Inconsistent(place, f'{subject} has "{BATCH}", but no shape begins with that')
            elif name not in self.varying:
                raise self._no_such_axis(place, subject, name, *self.varying, *Workload.model_fields, LAYOUTS, VALUES)
        if missing := [axis for axis in self.limits if axis not in workload.named]:
            raise Inconsistent(("workloads", index), f"{subject} gives no size for {_listed(missing)}")

    def _no_such_axis(self, place: Place, subject: str, name: str, *others: str) -> Inconsistent:
        fix = fix_for_key(name, [*self.limits, *others])
        return Inconsistent(place, f'{subject} names axis "{name}", but the inputs use {_listed(self.limits)}{fix}')


class BackwardSpec(Spec):
    """The same, where each workload is a forward pass with its backward pass."""

    def _case_of(self, workload: Workload) -> Case:
        return super()._case_of(workload).model_copy(update={"backward": Backward()})

    @classmethod
    def of(cls, spec: Spec) -> "BackwardSpec":
        return cls.model_construct(**{name: getattr(spec, name) for name in Spec.model_fields})


def _listed(names: Any) -> str:
    *rest, last = list(names) or ["none"]
    return f"{', '.join(rest)} and {last}" if rest else str(last)
