"""A spec from a torch function and example inputs."""

import contextlib
import pkgutil
import re
from collections.abc import Callable, Sequence
from typing import Any

import torch

from kernelmill.authoring.derive.calls import Builder, Call, blaming
from kernelmill.authoring.derive.draft import Draft, outputs_of, plain
from kernelmill.authoring.derive.messages import AsWorkload, Derived, FromExamples, Pattern
from kernelmill.authoring.derive.naming import positional_names
from kernelmill.authoring.derive.program import Program, defines
from kernelmill.authoring.derive.sources import render
from kernelmill.errors import SpecError, UsageError
from kernelmill.execution.devices.storage import dtype_name
from kernelmill.spec.case import Case
from kernelmill.spec.inputs import FloatRange
from kernelmill.spec.model import Spec

INPUTS, REFERENCE = "the inputs' code", "the reference's code"

_ROWS = "M, N = 16384, 4096\nx, y, z = (torch.randn(M, N) for _ in 'xyz')\n"
_GUESSES = (
    _ROWS + "args, kwargs = [x], {'dim': -1}",
    _ROWS + "args = [x]",
    _ROWS + "args = [x, y]",
    "M, K, N = 4096, 2048, 8192\nargs = [torch.randn(M, K), torch.randn(K, N)]",
    _ROWS + "args = [x, torch.randn(N)]",
    _ROWS + "args = [x, y, z]",
)
_USUAL_DTYPES = ("float32", "float16", "bfloat16")


def from_examples(job: FromExamples) -> Derived:
    with blaming(REFERENCE, INPUTS):
        name, source, function = _find_reference(job)
        examples = job.examples or [_guess(name or "reference", function)]
        draft = _draft(job.op, name, source, function, examples[-1])  # the last is what its author wants now
        fitting = [*(example for example in examples[:-1] if _add_workload(draft, example)), examples[-1]]
        if fitting != examples:
            draft.notes.append("Earlier inputs that are no case of this op have been dropped.")
        if not job.examples:
            _try_usual_dtypes(draft)
        return Derived(
            spec=draft.content | _gradients_in(list(draft.spec.inputs), examples[-1]),
            reference=draft.reference_source,
            pattern=_pattern(draft),
            examples=fitting if job.examples else [],
            notes=draft.notes,
        )


def as_workload(job: AsWorkload) -> Derived:
    with blaming(INPUTS):
        case = _case_of(job.spec, job.example)
    if objection := job.spec.objection(case):
        raise UsageError(f"these inputs lie outside the spec: their case {objection}")
    return Derived(
        spec={"workloads": [{**case.sizes, "dtype": case.dtype}]} | _gradients_in(list(job.spec.inputs), job.example)
    )


def _gradients_in(names: list[str], example: str) -> dict[str, list[str]]:
    """The key of a spec for the example's tensors that require one, if any does."""
    program = _program(example)
    with contextlib.suppress(Exception), torch.enable_grad():  # it may need values
        args, kwargs = _arguments(program.compiled(), [knob.value for knob in program.knobs], "meta")
        given = dict(zip(names, args, strict=False)) | kwargs
        if trained := [name for name, value in given.items() if getattr(value, "requires_grad", False)]:
            return {"gradients": trained}
    return {}


def _find_reference(job: FromExamples) -> tuple[str | None, str | None, Callable[..., Any]]:
    if job.source is None:
        for name in job.names:
            with contextlib.suppress(AttributeError, ImportError, ValueError):
                if callable(function := pkgutil.resolve_name(name)) and not isinstance(function, type):
                    return name, None, function
        raise UsageError(f"there is no function {' or '.join(job.names)}")
    if not defines(job.source, REFERENCE, "reference"):
        raise UsageError(f"{REFERENCE} does not define `reference`")
    names: dict[str, Any] = {"__name__": "reference", "torch": torch}
    exec(compile(job.source, REFERENCE, "exec"), names)
    source = job.source if defines(job.source, REFERENCE, "torch") else f"import torch\n\n\n{job.source.strip()}"
    return None, source, names["reference"]


def _program(example: str) -> Program:
    if not any(defines(example, INPUTS, name) for name in ("args", "kwargs")):
        raise UsageError(f"{INPUTS} sets neither `args` nor `kwargs`; write, say, args = [torch.randn(4096, 1024)]")
    if re.search(r"^[^#\n]*\bset_default_(dtype\((?!torch\.float(32)?\))|tensor_type)", example, re.MULTILINE):
        raise UsageError(
            f"{INPUTS} sets torch's default dtype, which a spec cannot keep: give each tensor its `dtype=`"
        )
    return Program(example, INPUTS, ["args", "kwargs"], {"args": "[]", "kwargs": "{}"})


def _arguments(make: Callable[..., Any], values: Sequence[int], device: str) -> tuple[list[Any], dict[str, Any]]:
    with torch.device(device):
        args, kwargs = make(device, *values)
    if not isinstance(args, list | tuple) or not isinstance(kwargs, dict):
        raise UsageError(f"in {INPUTS}, `args` has to be a list and `kwargs` a dict")
    return list(args), kwargs


def _builder(program: Program, function: Callable[..., Any]) -> Builder:
    make = program.compiled()

    def build(values: Sequence[int], device: str) -> Call:
        args, kwargs = _arguments(make, values, device)
        names = positional_names(function, args, kwargs)

        def run(inputs: dict[str, Any]) -> Any:
            return function(*(inputs[name] for name in names), **{name: inputs[name] for name in kwargs})

        return Call(dict(zip(names, args, strict=True)) | kwargs, run, keywords=list(kwargs))

    return build


def _guess(name: str, function: Callable[..., Any]) -> str:
    for example in _GUESSES:
        program = _program(example)
        call = _builder(program, function)([knob.value // 256 for knob in program.knobs], "cpu")
        with contextlib.suppress(Exception):
            outputs_of(call.run(call.inputs))
            return example
    raise UsageError(
        f"{name} takes none of the usual inputs: give an example, such as args = [torch.randn(4096, 1024)]"
    )


def _draft(op: str, name: str | None, source: str | None, function: Callable[..., Any], example: str) -> Draft:
    def write_reference(draft: Draft) -> str | None:
        places = {
            given: f'kwargs["{given}"]' if given in draft.call.keywords else f"args[{at}]"
            for at, given in enumerate(draft.call.inputs)
        }
        return render("examples.py.j2", draft, source=source, places=places) or None

    program = _program(example)
    head = {"op": op, **({"reference": name} if name else {})}
    draft = Draft(head, program, _builder(program, function), write_reference)
    draft.state_integers()
    draft.refine()
    return draft


def _add_workload(draft: Draft, example: str) -> bool:
    """False if it is no case of this op."""
    try:
        case = _case_of(draft.spec, example)
    except UsageError:
        return False
    if draft.spec.objection(case.model_copy(update={"dtype": draft.dtype})):
        return False
    if (workload := {**case.sizes, "dtype": case.dtype}) not in draft.workloads:
        draft.dtypes = list(dict.fromkeys([*draft.dtypes, case.dtype]))
        draft.workloads.append(workload)
    return True


def _case_of(spec: Spec, example: str) -> Case:
    program = _program(example)
    args, kwargs = _arguments(program.compiled(), [knob.value for knob in program.knobs], "meta")
    given = dict(zip(spec.inputs, args, strict=False)) | kwargs
    wanted = ", ".join(
        f"{name}: [{', '.join(spec.tensors[name].shape)}]" if name in spec.tensors else name for name in spec.inputs
    )
    refusal = UsageError(f"these inputs do not fit the spec, which takes ({wanted})")
    tensors = {name: value for name, value in given.items() if isinstance(value, torch.Tensor)}
    present = {name: t for name, t in spec.tensors.items() if not t.optional or given.get(name) is not None}
    if len(args) + len(kwargs) > len(given.keys() & spec.inputs.keys()) or tensors.keys() != present.keys():
        raise refusal
    scalars = {name: plain(name, given.get(name, scalar.levels[0])) for name, scalar in spec.scalars.items()}
    floats = [
        name for name, value in scalars.items() if isinstance(spec.inputs[name], FloatRange) and type(value) is int
    ]
    scalars |= {name: float(scalars[name]) for name in floats}
    following = [tensors[name] for name, t in present.items() if not t.fixed_dtype]
    with contextlib.suppress(KeyError, ValueError):
        axes, batch = spec.sizes_in({name: tensors[name].shape for name in present}, scalars)
        case = Case(
            axes={axis: axes[axis] for axis in spec.limits},
            dtype=dtype_name(following[0].dtype) if following else spec.dtypes[0],
            scalars={name: scalars[name] for name in spec.varying},
            batch=batch,
        )
        fixed = all(spec.scalars[name].allows(value) for name, value in scalars.items() if name not in spec.varying)
        if fixed:
            return case
    raise refusal


def _try_usual_dtypes(draft: Draft) -> None:
    if small := draft.small_case():
        reference, draft.dtypes = draft.reference(), []
        for dtype in _USUAL_DTYPES:
            case = small.model_copy(update={"dtype": dtype})
            with contextlib.suppress(SpecError):
                reference.outline(case, reference.inputs(case))
                draft.dtypes.append(dtype)
        draft.workloads = [workload | {"dtype": draft.dtypes[-1]} for workload in draft.workloads]


def _pattern(draft: Draft) -> Pattern:
    """The template that comes nearest."""
    shapes = list(draft.axes.shapes.values())
    if (
        len(shapes) == 2
        and list(map(len, shapes)) == [2, 2]
        and shapes[0] != shapes[1]
        and shapes[0][1] == shapes[1][0]
    ):
        return "matmul"
    if not (small := draft.small_case()) or not shapes[0]:
        return "elementwise"
    call = draft.call_at(small)
    first, outputs = next(iter(call.tensors.values())), outputs_of(call.run(call.inputs))
    if outputs and outputs[0].shape != first.shape:
        return "reduction"
    is_by_element = shapes[0][-1] in draft.extras.get("batch_axes", ()) and all(shape == shapes[0] for shape in shapes)
    return "elementwise" if is_by_element else "fused"
