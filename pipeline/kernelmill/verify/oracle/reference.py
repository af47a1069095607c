"""The spec's side of a case: its inputs, what torch returns for them, and the float64 oracle."""

import contextlib
import copy
import io
import operator
import sys
import traceback
from collections.abc import Callable, Iterable, Sequence
from types import ModuleType
from typing import Any, Self

import torch
from pydantic import ValidationError
from torch.nn.attention import SDPBackend, sdpa_kernel

from kernelmill.errors import KernelFault, KernelmillError, MachineFault, SpecError
from kernelmill.execution.process import watchdog
from kernelmill.execution.process.imports import resolve
from kernelmill.execution.worker.backward import OTHER, RECIPE, Caller, forward_only
from kernelmill.execution.worker.messages import Argument, Container, unpack
from kernelmill.failures import printable
from kernelmill.records.op import SpecRecord
from kernelmill.spec.case import ABSENT, Case
from kernelmill.spec.example import OWN_VALUES, Example
from kernelmill.spec.expression import evaluate
from kernelmill.spec.loader import SPECS, spec_path
from kernelmill.spec.model import REFERENCE_FILE
from kernelmill.verify.cases.ranges import drawing_of
from kernelmill.verify.cases.values import UNIT, Drawing
from kernelmill.verify.oracle import constants
from kernelmill.verify.oracle.flops import flop_counter
from kernelmill.verify.oracle.guards import Guarded
from kernelmill.verify.oracle.outline import Outline
from kernelmill.verify.oracle.upstream import backward_arguments
from kernelmill.verify.oracle.widening import NeedsMemory, Widening

Inputs = dict[str, Any]

_HUGE_ELEMENTS = 2**29
_MATMULS_OF_BOTH = 3  # each matmul of the forward pass has two in the backward pass
_SEED_STEP = 0x9E3779B1  # a generator on the CPU heeds only the low 32 bits of its seed


class Reference:
    """Whatever goes wrong in here is the spec's fault, unless the machine's."""

    def __init__(self, snapshot: SpecRecord, torch_device: str, example: Example | None = None) -> None:
        self.spec, self._device = snapshot.spec, torch_device
        self._file = "<reference>" if example else str(SPECS / self.spec.op / REFERENCE_FILE)
        self._is_users_own = bool(example)  # then it was not written with the judge's devices and dtypes in mind
        self._example: dict[str, torch.Tensor] = (
            torch.load(io.BytesIO(example.tensors), map_location=torch_device) if example else {}
        )
        self._module = sys.modules["reference"] = ModuleType("reference")
        source = snapshot.reference_source or ""
        self._guarded("importing it", lambda: exec(compile(source, self._file, "exec"), vars(self._module)))
        self.function = self._guarded(f"looking up {self.spec.reference}", lambda: self._find(self.spec.reference))
        constants.rebind_finfo(self._module, sys.modules.get(getattr(self.function, "__module__", None) or ""))
        self._asked: constants.Asked = {}
        self._oracle = getattr(self._module, "oracle", None)
        self._in_pieces = getattr(self._module, "in_pieces", None)
        self.has_oracle, self.has_check = bool(self._oracle), hasattr(self._module, "check")
        self._needs_memory = False
        self._forms: dict[str, dict[int, torch.Tensor]] = {}
        if self.spec.gradients and self.has_check and not hasattr(self._module, "check_gradients"):
            raise SpecError(
                f"{self._file}: the spec has `gradients`, and `check` replaces the oracle: "
                "define check_gradients(inputs, output, upstream, gradients) beside it"
            )

    def with_constants_of(self, outline: Outline) -> Self:
        """The same, but in any precision its eps and other limits of a dtype are those of the outlined call."""
        pinned = copy.copy(self)
        pinned._asked = outline.asked
        return pinned

    def inputs(self, case: Case) -> Inputs:
        bindings, shapes, made = self.spec.bindings(case), self.spec.shapes(case), self._made_inputs(case)
        drawn = {
            name: self._draw(name, self.drawing(name, case), shapes[name]).expand(shapes[name]).contiguous()
            for name in self.spec.tensors
            if name not in made
        }
        absent = {name: None for name, within in case.ranges.items() if within == ABSENT}
        inputs = {name: (bindings | drawn | made | absent)[name] for name in self.spec.inputs}
        return inputs | backward_arguments(self, case, inputs, self._device) if case.backward else inputs

    def differentiable(self, inputs: Inputs, trained: Sequence[str]) -> dict[int, torch.Tensor]:
        """By their numbers, the outputs that depend on those inputs, with no values."""

        def forms(given: Inputs) -> dict[int, torch.Tensor]:
            given = given | {name: given[name].clone() for name in self.spec.mutates}
            with Guarded(), torch.enable_grad(), self._on_device_of(given):
                graph = self._guarded("the reference", lambda: self._caller(self.function).forward(given, trained))
            return {at: _blank(output) for at, output in enumerate(graph.outputs) if output.requires_grad}

        blanks = inputs | {name: _blank(tensor) for name, tensor in tensors_of(inputs).items()}
        if (key := repr((blanks, trained))) not in self._forms:
            try:
                self._forms[key] = forms(blanks)
            except SpecError:  # it reads values, on which the shapes may then depend
                return forms(inputs)
        return self._forms[key]

    def drawing(self, name: str, case: Case) -> Drawing:
        """Each input has a seed of its own, so that its values stay while the others' ranges change."""
        tensor, bindings = self.spec.tensors[name], self.spec.bindings(case)
        shape = tensor.shape_at(bindings, case.batch)
        distinct = [min(shape[0], 1), *shape[1:]] if shape and case.layouts.get(name) == "broadcast" else shape
        seed = (case.seed + _SEED_STEP * (1 + list(self.spec.tensors).index(name))) % 2**64
        dtype, within = getattr(torch, tensor.dtype_in(case.dtype)), case.ranges.get(name, UNIT)
        return drawing_of(tensor, within, distinct, dtype, tensor.bounds_at(bindings, case.dtype), seed)

    def outline(self, case: Case, inputs: Inputs) -> Outline:
        if max(tensor.numel() for tensor in tensors_of(inputs).values()) > _HUGE_ELEMENTS:
            with contextlib.suppress(SpecError):  # torch's own kernels do not all survive such sizes
                return self._outline(case, inputs | {name: t.to("meta") for name, t in tensors_of(inputs).items()})
        return self._outline(case, inputs)

    def returned(self, inputs: Inputs) -> list[torch.Tensor]:
        """By the reference as it stands, followed by the inputs that it changes."""
        with Guarded():
            return self._run("the reference", self.function, inputs)[1]

    def oracle(self, inputs: Inputs) -> list[torch.Tensor]:
        """What the op returns in float64, followed by the inputs that it changes."""
        return self.widened(inputs, Widening())

    def widened(self, inputs: Inputs, run: Widening, dtypes: Sequence[torch.dtype] = ()) -> list[torch.Tensor]:
        """The same, in a run that may be disturbed. `dtypes` are those of the results."""
        what = "oracle" if self._oracle else "the reference in float64 (if it cannot be, define `oracle`)"
        dtype = torch.float64 if self._oracle or self._needs_memory else None
        wide = {name: run.widened(value, dtype) if is_float(value) else value for name, value in _plain(inputs).items()}
        try:
            with (
                sdpa_kernel(SDPBackend.MATH),
                run,
                run.saving() if RECIPE in inputs else contextlib.nullcontext(),
            ):  # spelt out, attention shows its matmuls
                _, tensors = self._run(what, self._oracle or self._in_pieces or self.function, wide)
                for at, wanted in enumerate(dtypes[: len(tensors)]):
                    tensors[at] = tensors[at].to(wanted) if is_float8(wanted) else tensors[at]
        except SpecError as error:
            if dtype or not isinstance(error.__cause__, NeedsMemory):
                raise
            self._needs_memory = True
            return self.widened(inputs, run, dtypes)
        if any(tensor.is_complex() for tensor in tensors):
            raise SpecError(f"{self._place([])}: a complex result has no tolerance: return torch.view_as_real of it")
        return [run.held(tensor).detach().double() if is_float(tensor) else tensor for tensor in tensors]

    def check(self, inputs: Inputs, output: Any, rerun: Callable[..., Any]) -> str | None:
        untimed = watchdog.paused()(rerun)  # the kernel has a limit of its own
        return self._reason_of("check", inputs, output, untimed)

    def check_gradients(self, inputs: Inputs, output: Any, upstream: Any, gradients: Inputs) -> str | None:
        return self._reason_of("check_gradients", inputs, output, upstream, gradients)

    def _reason_of(self, name: str, inputs: Inputs, *more: Any) -> str | None:
        reason = self._guarded(name, lambda: getattr(self._module, name)(tuple(forward_only(inputs).values()), *more))
        if not isinstance(reason, str | None):
            raise SpecError(f"{self._file}: {name} must return a reason or None, not {reason!r:.80}")
        return reason

    def _outline(self, case: Case, inputs: Inputs) -> Outline:
        """A backward pass reads the upstream gradient, and what torch saves or the inputs, whichever is less."""
        saved: dict[int, int] = {}

        def save(tensor: torch.Tensor) -> torch.Tensor:
            saved[tensor.untyped_storage()._cdata] = tensor.untyped_storage().nbytes()
            return tensor.detach()

        hooks = torch.autograd.graph.saved_tensors_hooks(save, lambda tensor: tensor)
        with (
            Guarded() as guarded,
            flop_counter() as counter,
            constants.noting_dtypes() as asked,
            hooks if RECIPE in inputs else contextlib.nullcontext(),  # torch.func refuses them
        ):
            container, tensors = self._run("the reference", self.function, inputs)
        blanks, trained = list(map(_blank, tensors)), inputs[RECIPE]["trained"] if RECIPE in inputs else []
        returned, read = len(blanks) - len(self.spec.mutates), _bytes_of(forward_only(inputs).values())
        gradients = _bytes_of(inputs[name] for name in trained)
        forward = (
            read + _bytes_of(blanks) - gradients if self.spec.bytes is None else self._formula(self.spec.bytes, case)
        )
        again = 0 if self.has_check else min(sum(saved.values()), read)  # a seed can give a mask again
        # The two terms of a sum get one tensor as their gradient. An address would not tell: on "meta" all are 0.
        found = tensors[returned - len(trained) : returned]
        written = _bytes_of({(each.untyped_storage()._cdata, each.storage_offset()): each for each in found}.values())
        backward = _bytes_of(_plain(inputs).values()) - read + again + written if trained else 0
        matmuls = _MATMULS_OF_BOTH if trained else 1
        return Outline(
            container,
            blanks[:returned],
            blanks[returned:],
            flops=matmuls * self._formula(self.spec.flops, case) if self.spec.flops else counter.get_total_flops(),
            least_bytes=forward + backward,
            asked=asked,
            operators=guarded.names,
            gradients=trained,
            backward_bytes=backward,
        )

    def _draw(self, name: str, drawing: Drawing, shape: list[int]) -> torch.Tensor:
        own = self._example.get(name) if drawing.within == OWN_VALUES else None
        if own is None or own.ndim != len(shape) or any(map(operator.gt, shape, own.shape)):
            return drawing.on(self._device)
        if drawing.bounds and list(own.shape) != shape:  # its indices may be too large for the smaller case
            return drawing.on(self._device)
        return own[tuple(map(slice, drawing.shape))].to(drawing.dtype, copy=True)

    def _made_inputs(self, case: Case) -> Inputs:
        if not hasattr(self._module, "make_inputs"):
            return {}
        generator = torch.Generator(self._device).manual_seed(case.seed)
        arguments = case.sizes, getattr(torch, case.dtype), generator, torch.device(self._device)
        made: Inputs = self._guarded("make_inputs", lambda: dict(self._module.make_inputs(*arguments)))
        for name, value in made.items():
            if name not in self.spec.inputs:
                raise SpecError(f'{self._file}: make_inputs returns "{name}", which is not an input')
            if value is None and name in self.spec.tensors and self.spec.tensors[name].optional:
                continue
            if name in self.spec.tensors and not isinstance(value, torch.Tensor):
                raise SpecError(f'{self._file}: make_inputs must give a tensor for "{name}"')
            if name not in self.spec.tensors and not _is_portable(value):
                raise SpecError(
                    f'{self._file}: make_inputs must give a plain value for "{name}": a number, text or a list of them'
                )
        return made | {name: tensor.to(self._device) for name, tensor in tensors_of(made).items()}

    def _formula(self, formula: str, case: Case) -> int:
        return self._guarded(f'"{formula}"', lambda: int(evaluate(formula, self.spec.bindings(case))))  # type: ignore[no-any-return]

    def _find(self, name: str) -> Any:
        if name.startswith(f"{REFERENCE_FILE}:"):
            return getattr(self._module, name.partition(":")[2])
        return resolve(name)

    def _run(self, what: str, function: Callable[..., Any], inputs: Inputs) -> tuple[Container, list[torch.Tensor]]:
        changed = [name for name in inputs if name.removeprefix(OTHER) in self.spec.mutates]
        inputs = _plain(inputs) | {name: inputs[name].clone() for name in changed}
        with constants.recalling(self._asked), self._on_device_of(inputs):
            returned = self._guarded(what, lambda: self._caller(function)(inputs))
        container, outputs = unpack(returned)
        tensors = outputs + [inputs[name] for name in self.spec.mutates]
        if not tensors or not all(isinstance(tensor, torch.Tensor) for tensor in tensors):
            raise SpecError(f"{self._place([])}: {what} must return a tensor or a tuple of them, not {returned!r:.80}")
        return container, [tensor.detach() for tensor in tensors] if RECIPE in inputs else tensors

    def _caller(self, function: Callable[..., Any]) -> Caller:
        return Caller(function, [name for name, given in self.spec.inputs.items() if given.keyword], self.spec.mutates)

    def _on_device_of(self, inputs: Inputs) -> contextlib.AbstractContextManager[Any]:
        device = next(iter(tensors_of(inputs).values())).device
        return torch.device(device) if self._is_users_own else contextlib.nullcontext()

    def _guarded(self, what: str, action: Callable[[], Any]) -> Any:
        try:
            with watchdog.running():
                return action()
        except (KernelFault, KernelmillError):  # from `check`, which may call the kernel
            raise
        except (torch.OutOfMemoryError, torch.AcceleratorError) as error:
            raise MachineFault(str(error).splitlines()[0]) from error
        except (Exception, SystemExit) as error:
            lines = [
                frame.lineno for frame in traceback.extract_tb(error.__traceback__) if frame.filename == self._file
            ]
            place = self._place([error.lineno] if isinstance(error, SyntaxError) else lines)
            cause = traceback.format_exception_only(error)[-1].strip().splitlines()[0]
            raise SpecError(f"{place}: {what} failed: {printable(cause)}") from error

    def _place(self, lines: list[int | None]) -> str:
        if self._file.startswith("<"):
            return "kernelmill"
        if lines:
            return f"{self._file}:{lines[-1]}"
        return self._file if self.spec.reference.startswith(REFERENCE_FILE) else str(spec_path(self.spec.op))


def tensors_of(inputs: Inputs) -> dict[str, torch.Tensor]:
    """Less the optional ones that are absent."""
    return {name: value for name, value in inputs.items() if isinstance(value, torch.Tensor)}


def is_float8(dtype: torch.dtype) -> bool:
    return dtype.is_floating_point and dtype.itemsize == 1


def is_float(value: Any) -> bool:
    return isinstance(value, torch.Tensor) and value.is_floating_point()


def _bytes_of(values: Iterable[Any]) -> int:
    return sum(value.nbytes for value in values if isinstance(value, torch.Tensor))


def _blank(tensor: torch.Tensor) -> torch.Tensor:
    return torch.empty(tensor.shape, dtype=tensor.dtype, device="meta")


def _plain(inputs: Inputs) -> Inputs:
    """No scenario changes what is right."""
    if RECIPE not in inputs:
        return inputs
    own = {name: value for name, value in inputs.items() if not name.startswith(OTHER)}
    return own | {RECIPE: inputs[RECIPE] | {"scenario": "plain"}}


def _is_portable(value: Any) -> bool:
    """Whether a message to the worker can carry it."""
    try:
        Argument(name="", value=value)
    except ValidationError:
        return False
    return True
