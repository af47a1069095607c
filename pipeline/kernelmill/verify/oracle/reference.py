"""The spec's side of a case: its inputs, what torch returns for them, and the float64 oracle."""

import contextlib
import copy
import io
import operator
import sys
import traceback
from collections.abc import Callable
from dataclasses import dataclass
from types import ModuleType
from typing import Any, Self

import torch
from pydantic import ValidationError
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only
from torch.utils.flop_counter import FlopCounterMode

from kernelmill.errors import KernelFault, KernelmillError, MachineFault, SpecError
from kernelmill.execution.process import watchdog
from kernelmill.execution.process.imports import resolve
from kernelmill.execution.worker.messages import Argument, Container, unpack
from kernelmill.failures import printable
from kernelmill.records.op import SpecRecord
from kernelmill.spec.case import Case
from kernelmill.spec.example import OWN_VALUES, Example
from kernelmill.spec.expression import evaluate
from kernelmill.spec.inputs import Index, TensorInput
from kernelmill.spec.loader import SPECS, spec_path
from kernelmill.spec.model import REFERENCE_FILE
from kernelmill.verify.cases import values
from kernelmill.verify.oracle import constants

Inputs = dict[str, Any]

_HUGE_ELEMENTS = 2**29
_LEFT_FACTORS = {"mm": 0, "bmm": 0, "addmm": 1, "baddbmm": 1}  # which argument that is
_FP8_PRODUCTS = {"_scaled_mm", "_scaled_mm_v2", "_scaled_grouped_mm", "_scaled_grouped_mm_v2"}


@dataclass(frozen=True)
class Outline:
    """What the reference returns for some inputs, without the values."""

    container: Container
    outputs: list[torch.Tensor]
    mutated: list[torch.Tensor]
    flops: int
    least_bytes: int  # each input read once and each output written once
    asked: constants.Asked  # the dtypes whose limits it has used

    @property
    def tensors(self) -> list[torch.Tensor]:
        return self.outputs + self.mutated


class _Float64(TorchDispatchMode):
    """Makes float32 mean float64, since a reference often begins with `x.float()`."""

    def __enter__(self) -> Any:
        torch.set_default_dtype(torch.float64)
        return super().__enter__()

    def __exit__(self, *error: Any) -> None:
        torch.set_default_dtype(torch.float32)
        super().__exit__(*error)

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        def widened(value: Any) -> Any:
            return value.double() if is_float(value) and value.dtype == torch.float32 else value

        named = {name: torch.float64 if value is torch.float32 else value for name, value in (kwargs or {}).items()}
        return func(*map(widened, args), **named)


class _Promoting(TorchFunctionMode):
    """Widens the weights that a reference holds, where a function refuses them beside wider inputs."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        try:
            return func(*args, **(kwargs or {}))
        except RuntimeError:
            dtypes = {value.dtype for value in tree_leaves((args, kwargs)) if is_float(value)}
            if len(dtypes) < 2:
                raise
        widest = max(dtypes, key=lambda dtype: dtype.itemsize)
        args, kwargs = tree_map_only(is_float, lambda value: value.to(widest), (args, kwargs or {}))
        return func(*args, **kwargs)


class _Operators(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.names: set[str] = set()
        self.longest_product = 0

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.names.add(name := func.overloadpacket.__name__)
        if name in _LEFT_FACTORS or "scaled_dot_product" in name:
            self.longest_product = max(self.longest_product, args[_LEFT_FACTORS.get(name, 0)].shape[-1])
        return func(*args, **(kwargs or {}))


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
        self._function = self._guarded(f"looking up {self.spec.reference}", lambda: self._find(self.spec.reference))
        constants.rebind_finfo(self._module, sys.modules.get(getattr(self._function, "__module__", None) or ""))
        self._asked: constants.Asked = {}
        self._oracle = getattr(self._module, "oracle", None)
        self.has_check = hasattr(self._module, "check")

    def with_constants_of(self, outline: Outline) -> Self:
        """The same, but in any precision its eps and other limits of a dtype are those of the outlined call."""
        pinned = copy.copy(self)
        pinned._asked = outline.asked
        return pinned

    def inputs(self, case: Case) -> Inputs:
        generator = torch.Generator(self._device).manual_seed(case.seed)
        bindings, shapes = self.spec.bindings(case), self.spec.shapes(case)
        made = self._made_inputs(case, generator)
        drawn = {
            name: self._draw(name, tensor, shapes[name], case, generator)
            for name, tensor in self.spec.tensors.items()
            if name not in made
        }
        return {name: (bindings | drawn | made)[name] for name in self.spec.inputs}

    def outline(self, case: Case, inputs: Inputs) -> Outline:
        if max(inputs[name].numel() for name in self.spec.tensors) > _HUGE_ELEMENTS:
            with contextlib.suppress(SpecError):  # torch's own kernels do not all survive such sizes
                return self._outline(case, inputs | {name: inputs[name].to("meta") for name in self.spec.tensors})
        return self._outline(case, inputs)

    def returned(self, inputs: Inputs) -> list[torch.Tensor]:
        """By the reference as it stands, followed by the inputs that it changes."""
        return self._run("the reference", self._function, inputs)[1]

    def oracle(self, inputs: Inputs) -> list[torch.Tensor]:
        """What the op returns, followed by the inputs that it changes."""
        wide = in_precision(inputs, torch.float64)
        if self._oracle:
            _, tensors = self._run("oracle", self._oracle, wide)
        else:
            with _Float64():
                _, tensors = self._run(
                    "the reference in float64 (if it cannot be, define `oracle`)", self._function, wide
                )
        if any(tensor.is_complex() for tensor in tensors):
            raise SpecError(f"{self._place([])}: a complex result has no tolerance: return torch.view_as_real of it")
        return [tensor.double() if is_float(tensor) else tensor for tensor in tensors]

    def rounded_terms(self, inputs: Inputs) -> list[torch.Tensor] | None:
        """For each element, the root of the summed squares of terms that a kernel has to round; None for most ops."""
        function = getattr(self._module, "rounded_terms", None)
        return self._run("rounded_terms", function, in_precision(inputs, torch.float64))[1] if function else None

    def baseline(self, inputs: Inputs) -> list[torch.Tensor] | None:
        """The reference in float32; None if it refuses that, and the spec has its own oracle for the purpose."""
        try:
            return self._run("the reference in float32", self._function, in_precision(inputs, torch.float32))[1]
        except SpecError:
            if self._oracle:
                return None
            raise

    def uses_fp8_cores(self, inputs: Inputs) -> bool:
        """Whether it takes float8 and calls a product that torch runs on a GPU's float8 tensor cores."""
        if not any(is_float(value) and value.itemsize == 1 for value in inputs.values()):
            return False
        return bool(self._operators(inputs).names & _FP8_PRODUCTS)

    def longest_product(self, inputs: Inputs) -> int:
        """The most terms that a matrix product on the way sums into one value."""
        return self._operators(inputs).longest_product

    def check(self, inputs: Inputs, output: Any, rerun: Callable[..., Any]) -> str | None:
        untimed = watchdog.paused()(rerun)  # the kernel has a limit of its own
        reason = self._guarded("check", lambda: self._module.check(tuple(inputs.values()), output, untimed))
        if not isinstance(reason, str | None):
            raise SpecError(f"{self._file}: check must return a reason or None, not {reason!r:.80}")
        return reason

    def _operators(self, inputs: Inputs) -> _Operators:
        operators = _Operators()
        with operators:
            self.returned(inputs)
        return operators

    def _outline(self, case: Case, inputs: Inputs) -> Outline:
        with FlopCounterMode(display=False) as counter, constants.noting_dtypes() as asked:
            container, tensors = self._run("the reference", self._function, inputs)
        blanks = [torch.empty(tensor.shape, dtype=tensor.dtype, device="meta") for tensor in tensors]
        returned = len(blanks) - len(self.spec.mutates)
        moved = sum(tensor.nbytes for tensor in (*blanks, *(inputs[name] for name in self.spec.tensors)))
        return Outline(
            container,
            blanks[:returned],
            blanks[returned:],
            flops=counter.get_total_flops() if self.spec.flops is None else self._formula(self.spec.flops, case),
            least_bytes=moved if self.spec.bytes is None else self._formula(self.spec.bytes, case),
            asked=asked,
        )

    def _draw(self, name: str, tensor: TensorInput, shape: list[int], case: Case, rng: torch.Generator) -> torch.Tensor:
        dtype = getattr(torch, tensor.dtype_in(case.dtype))
        distinct = [min(shape[0], 1), *shape[1:]] if shape and case.layouts.get(name) == "broadcast" else shape
        bound = max(self._formula(tensor.values.index, case), 1) if isinstance(tensor.values, Index) else None
        own = self._example.get(name) if case.ranges.get(name) == OWN_VALUES else None
        if own is not None and own.ndim == len(shape) and all(map(operator.le, shape, own.shape)):
            drawn = own[tuple(map(slice, distinct))].to(dtype, copy=True)
            drawn = drawn % bound if bound and list(own.shape) != shape else drawn
        elif bound:
            drawn = values.draw_integers(0, bound, distinct, rng).to(dtype)
        else:
            drawn = values.draw(str(tensor.values), case.ranges.get(name, values.UNIT), distinct, dtype, rng)
        return drawn.expand(shape).contiguous()

    def _made_inputs(self, case: Case, generator: torch.Generator) -> Inputs:
        if not hasattr(self._module, "make_inputs"):
            return {}
        arguments = case.sizes, getattr(torch, case.dtype), generator, torch.device(self._device)
        made = self._guarded("make_inputs", lambda: dict(self._module.make_inputs(*arguments)))
        for name, value in made.items():
            if name not in self.spec.inputs:
                raise SpecError(f'{self._file}: make_inputs returns "{name}", which is not an input')
            if name in self.spec.tensors and not isinstance(value, torch.Tensor):
                raise SpecError(f'{self._file}: make_inputs must give a tensor for "{name}"')
            if name not in self.spec.tensors and not _is_plain(value):
                raise SpecError(
                    f'{self._file}: make_inputs must give a plain value for "{name}": a number, text or a list of them'
                )
        return {name: value.to(self._device) if name in self.spec.tensors else value for name, value in made.items()}

    def _formula(self, formula: str, case: Case) -> int:
        return self._guarded(f'"{formula}"', lambda: int(evaluate(formula, self.spec.bindings(case))))  # type: ignore[no-any-return]

    def _find(self, name: str) -> Any:
        if name.startswith(f"{REFERENCE_FILE}:"):
            return getattr(self._module, name.partition(":")[2])
        return resolve(name)

    def _run(self, what: str, function: Callable[..., Any], inputs: Inputs) -> tuple[Container, list[torch.Tensor]]:
        inputs = inputs | {name: inputs[name].clone() for name in self.spec.mutates}
        named = {name: value for name, value in inputs.items() if self.spec.inputs[name].keyword}
        positional = [value for name, value in inputs.items() if name not in named]
        with constants.recalling(self._asked), contextlib.ExitStack() as modes:
            if self._is_users_own:
                modes.enter_context(torch.device(inputs[next(iter(self.spec.tensors))].device))
                modes.enter_context(_Promoting())
            returned = self._guarded(what, lambda: function(*positional, **named))
        container, outputs = unpack(returned)
        tensors = outputs + [inputs[name] for name in self.spec.mutates]
        if not tensors or not all(isinstance(tensor, torch.Tensor) for tensor in tensors):
            raise SpecError(f"{self._place([])}: {what} must return a tensor or a tuple of them, not {returned!r:.80}")
        return container, tensors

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


def in_precision(inputs: Inputs, dtype: torch.dtype) -> Inputs:
    return {name: value.to(dtype) if is_float(value) else value for name, value in inputs.items()}


def is_float(value: Any) -> bool:
    return isinstance(value, torch.Tensor) and value.is_floating_point()


def _is_plain(value: Any) -> bool:
    """Whether a message to the worker can carry it."""
    try:
        Argument(name="", value=value)
    except ValidationError:
        return False
    return True
