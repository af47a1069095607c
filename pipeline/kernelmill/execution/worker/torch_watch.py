"""Watches what a kernel file asks of torch: it may allocate, fill, view, cast and copy, and compute with shapes.

A dispatch mode sees each operator and can name the line. Code can step out of such a mode, so the profiler, which
it cannot step out of unnoticed, keeps a second list.
"""

import contextlib
import functools
import inspect
import time
import traceback
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

import torch
from torch.autograd.profiler import profile, record_function
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves

from kernelmill.errors import KernelFault
from kernelmill.execution.devices.base import Device
from kernelmill.execution.devices.patching import Hook, around
from kernelmill.execution.worker import shape_tensors
from kernelmill.execution.worker.allocations import Allocations, make_resizable
from kernelmill.execution.worker.backward import is_custom

_ALLOCATES = {"empty", "empty_like", "empty_strided", "empty_permuted", "new_empty", "new_empty_strided"}
_FILLS = {
    "arange", "fill", "fill_", "full", "full_like", "new_full", "new_ones", "new_zeros", "ones", "ones_like",
    "randint", "scalar_tensor", "zero_", "zeros", "zeros_like",
}  # fmt: skip
_COPIES = {"_to_copy", "cat", "clone", "constant_pad_nd", "copy_", "flip", "lift_fresh_copy", "repeat", "stack"}
_HOUSEKEEPING = {
    "_local_scalar_dense", "_pin_memory", "_unsafe_view", "is_pinned", "is_same_size", "record_stream", "resize_",
    "set_",
}  # fmt: skip
_PERMITTED = _ALLOCATES | _FILLS | _COPIES | _HOUSEKEEPING

_TO_PYTHON = {"numpy", "__array__", "tolist", "item", "__float__"}
_LEAKS = _TO_PYTHON | {"__int__", "__index__", "__dlpack__", "tensor"}  # torch.tensor([x[0]]) reads x
_MOST_PARAMETERS = 8  # a few scales or seeds; more than that is the data
_EXCUSED, _HARMLESS = "kernelmill.excused", "kernelmill.harmless"
_COMPOSITE = torch._C.DispatchKey.CompositeImplicitAutograd
_BACKENDS = {"meta": torch._C.DispatchKey.Meta, "cuda": torch._C.DispatchKey.CUDA, "cpu": torch._C.DispatchKey.CPU}

Taken = TypeVar("Taken")

_watching: list["Watch"] = []


class Watch:
    """One judged call. `moved_bytes` and `launches` are those of the torch operators in it."""

    def __init__(self, device: Device, allow_torch: Sequence[str], previous: "Watch | None", *, lenient: bool) -> None:
        self.device, self.allocations = device, Allocations()
        self.host_s = 0.0
        # Without the modes, the profiler's list cannot tell what was excused from what was not.
        self.uses_excuses: bool = bool(allow_torch) or bool(previous and previous.uses_excuses)
        self.allowed = {name.rpartition(".")[2] for name in allow_torch}
        self.moved_bytes = self.launches = self.floats_to_python = self.excused = 0
        self.offence: KernelFault | None = None
        self.is_lenient, self.arithmetic = lenient, set[str]()
        self.harmless: set[str] = previous.harmless if previous else set()  # seen with no data, or as autograd's
        self.has_leaked = False  # Python has seen data, so any of its numbers may derive from that
        self.asks_for_gpu = False  # in the present function; the interpreter's tensors do not show it

    def call(self, solve: Callable[[], Any], take: Callable[[Any], Taken], *, modes: bool) -> Taken:
        """`take` gets the result at once, since stopping the profiler would give other streams time to finish."""
        with profile() as profiler:
            with contextlib.ExitStack() as stack:
                for mode in (_Operators(self), _Functions(self)) if modes else ():
                    stack.enter_context(mode)
                if modes:
                    _watching.append(self)
                    stack.callback(_watching.pop)
                started = time.perf_counter()
                result = solve()
                self.host_s = time.perf_counter() - started
            with record_function(_EXCUSED):
                taken = take(result)
        if self.offence and not self.is_lenient:  # the kernel caught it
            raise self.offence
        if modes or not self.uses_excuses:
            for name in self._unseen_arithmetic(profiler.kineto_results.events()):
                if name not in self.arithmetic and (modes or name not in self.harmless):
                    self.object(f"calls aten.{name}, and hides it from the check", name)
        return taken

    def object(self, message: str, name: str, code: str = "torch-arithmetic") -> None:
        """`name` is what `allow_torch` would have to list."""
        self.offence = KernelFault(code, message)
        self.arithmetic.add(name)
        if not self.is_lenient:
            raise self.offence

    def has_no_data(self, operator: Any, operands: Any) -> bool:
        """Whether nothing that the operator is given can derive from an input's values."""
        is_random = torch.Tag.nondeterministic_seeded in operator.tags
        return not (is_random or self.has_leaked or self.asks_for_gpu) and shape_tensors.are_known(operands)

    def _unseen_arithmetic(self, events: list[Any]) -> Iterator[str]:
        marks = [event.start_ns() for event in events if event.name() == _HARMLESS]
        excused_until = 0  # what a permitted operator does inside is its own business
        for event in sorted(events, key=lambda event: (event.start_ns(), -event.end_ns())):
            namespace, _, name = event.name().partition("::")
            if event.start_ns() < excused_until:
                continue
            if event.name() == _EXCUSED or (namespace == "aten" and name in _PERMITTED | self.allowed):
                excused_until = event.end_ns()
            elif namespace == "aten" and _computes(name):
                excused_until = event.end_ns()
                if not any(event.start_ns() <= mark <= excused_until for mark in marks):
                    yield name


@functools.cache
def torch_namespaces() -> set[str]:
    """To be called before the kernel file is imported."""
    return {name.partition("::")[0] for name in torch._C._dispatch_get_all_op_names()}


@contextlib.contextmanager
def aside() -> Iterator[None]:
    """For the judge's own work in the middle of a call."""
    with _disable_current_modes(), torch._C.DisableTorchFunction(), record_function(_EXCUSED):
        yield


def watch_backward_passes() -> None:
    """Torch leaves a function mode before it runs one, or an operator that is written in terms of others."""

    def resumed(function: Hook, /, *args: Any, **kwargs: Any) -> Any:
        with _Functions(_watching[-1]) if _watching else contextlib.nullcontext():
            return function(*args, **kwargs)

    around(torch.autograd, "_engine_run_backward")(resumed)

    @around(torch.library.Library, "impl")
    def _register(original: Hook, library: Any, op_name: Any, fn: Hook, dispatch_key: str = "", **options: Any) -> None:
        is_users = dispatch_key == "CompositeImplicitAutograd" and library.ns not in torch_namespaces()
        original(library, op_name, functools.partial(resumed, fn) if is_users else fn, dispatch_key, **options)


def _is_autograds_own(name: str) -> bool:
    """Whether autograd is adding up gradients, or differentiating a torch op that the forward pass was allowed.

    A sum over a broadcast is neither: that would reduce a weight's gradient for the kernel.
    """
    if (node := torch._C._current_autograd_node()) is None:
        return False
    modules = (
        (frame, str(frame.f_globals.get("__name__"))) for frame, _ in traceback.walk_stack(inspect.currentframe())
    )
    caller = next(frame for frame, module in modules if not module.startswith((__name__, "torch._")))
    if caller.f_code.co_name != "_engine_run_backward":
        return False
    return name in ("add", "add_") or not (is_custom(node) or node.name().startswith(("Expand", "Repeat")))


def unwrap_launches() -> None:
    """Makes `wrap_triton(kernel)` the kernel itself, as it is within a `triton_op`.

    Otherwise the launch is an operator that no dispatch mode can follow, and may get an autotuner of its own.
    """

    @around(torch._library.triton, "is_wrap_triton_enabled")
    def _only_to_compile(original: Hook) -> bool:
        return torch.compiler.is_compiling() and original()


def _is_view(operator: Any) -> bool:
    return bool(operator.is_view or torch.Tag.inplace_view in operator.tags)


@functools.cache
def _computes(name: str) -> bool:
    """False for a view, and for an operator that only calls others, which are listed in their turn."""
    packet = getattr(torch.ops.aten, name, None)
    overloads = [getattr(packet, overload) for overload in packet.overloads()] if packet else []
    real = [operator for operator in overloads if torch._C._dispatch_has_kernel(operator.name())]
    return any(not _is_view(op) and not op.has_kernel_for_dispatch_key(_COMPOSITE) for op in real) and not any(
        _is_view(op) for op in real
    )


class _Operators(TorchDispatchMode):
    def __init__(self, watch: Watch) -> None:
        super().__init__()
        self._watch = watch

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        watch, name, kwargs = self._watch, func.overloadpacket.__name__, kwargs or {}
        if name == "resize_":
            make_resizable(args[0])
        if func.namespace not in torch_namespaces():  # the kernel file's own custom operator
            with _Functions(watch):
                return self._step_into(func, _backend_of(args, kwargs, watch.device), args, kwargs)
        is_free = name in _PERMITTED or name in watch.allowed or watch.excused
        if not (is_free or _is_view(func)) and _is_autograds_own(name):
            watch.harmless.add(name)
            with record_function(_HARMLESS):
                is_free = True
        if not is_free and _only_calls_others(func):  # outside a custom operator, autograd has taken it apart
            return self._step_into(func, _COMPOSITE, args, kwargs)
        if name == "lift_fresh" and watch.has_no_data(func, ()):  # torch.tensor has made it
            shape_tensors.note(args)
        if _is_view(func) or name in _HOUSEKEEPING or func.namespace == "profiler":
            return func(*args, **kwargs)
        has_no_data = name not in _ALLOCATES and watch.has_no_data(func, (args, kwargs))
        if not (is_free or has_no_data):
            watch.object(f"calls {func.overloadpacket}", name)
        result = func(*args, **kwargs)
        if has_no_data and not is_free:
            if shape_tensors.note(result):
                watch.harmless.add(name)
                with record_function(_HARMLESS):
                    return result
            watch.object(f"calls {func.overloadpacket}", name)
        if name == "randint" and result.numel() > _MOST_PARAMETERS and not (watch.excused or name in watch.allowed):
            watch.object("calls aten.randint for more than a seed", name)
        if name not in _ALLOCATES:
            read = [] if name in _FILLS else args[1:] if name == "copy_" else args
            watch.moved_bytes += sum(t.nbytes for t in tree_leaves((read, result)) if isinstance(t, torch.Tensor))
            watch.launches += 1
        is_fresh = name in _PERMITTED and not func._schema.is_mutable
        if is_fresh and result.device.type == watch.device.torch_device and not watch.device.is_recording():
            result = watch.allocations.adopt(result, has_values=name not in _ALLOCATES)
        if has_no_data:
            shape_tensors.note(result)
        return result

    def _step_into(self, operator: Any, key: Any, args: Any, kwargs: Any) -> Any:
        """Runs its body for that key, and watches what the body calls."""
        with self:
            if key == _COMPOSITE:
                return operator._op_dk(key, *args, **kwargs)
            return operator.redispatch(torch._C.DispatchKeySet(key), *args, **kwargs)


@functools.cache
def _only_calls_others(operator: Any) -> bool:
    has_kernel = functools.partial(torch._C._dispatch_has_kernel_for_dispatch_key, operator.name())
    is_dispatched = operator.namespace == "aten" and torch._C._dispatch_has_kernel(operator.name())
    return is_dispatched and has_kernel(_COMPOSITE) and not any(map(has_kernel, _BACKENDS.values()))


def _backend_of(args: Any, kwargs: Any, device: Device) -> Any:
    kinds = {tensor.device.type for tensor in shape_tensors.tensors_in((args, kwargs))} or {device.torch_device}
    return next(key for kind, key in _BACKENDS.items() if kind in kinds)


def _names_gpu(values: Any) -> bool:
    return any(isinstance(value, str | torch.device) and str(value).startswith("cuda") for value in values)


class _Functions(TorchFunctionMode):
    """Sees what operators do not show: values that leave for Python, and the function that `allow_torch` names."""

    def __init__(self, watch: Watch) -> None:
        super().__init__()
        self._watch = watch

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        watch, name, kwargs = self._watch, getattr(func, "__name__", ""), kwargs or {}
        if name in _LEAKS and not shape_tensors.are_known(args[:1]):
            self._note_leak(name, args[0])
        is_excused = name.strip("_") in watch.allowed or name in ("__repr__", "__format__")
        outer, watch.asks_for_gpu = watch.asks_for_gpu, name == "cuda" or _names_gpu((*args, *kwargs.values()))
        try:
            with self._excusing() if is_excused else contextlib.nullcontext():
                result = func(*args, **kwargs)  # from this very frame, which the stand-in for a GPU looks past
            if watch.asks_for_gpu and args and result is args[0]:  # the interpreter has moved nothing
                shape_tensors.forget(result)
        finally:
            watch.asks_for_gpu = outer
        return result

    def _note_leak(self, name: str, tensor: Any) -> None:
        watch = self._watch
        watch.has_leaked = True
        if name in _TO_PYTHON and tensor.is_floating_point() and name.strip("_") not in watch.allowed:
            watch.floats_to_python += tensor.numel()
            if watch.floats_to_python > _MOST_PARAMETERS:
                watch.object(name, name.strip("_"), "host-arithmetic")

    @contextlib.contextmanager
    def _excusing(self) -> Iterator[None]:
        self._watch.excused += 1
        self._watch.uses_excuses = True
        try:
            with record_function(_EXCUSED):
                yield
        finally:
            self._watch.excused -= 1


class NoRecordedArithmetic(TorchDispatchMode):
    """For the import, where torch may work out tables, but may not be captured into a graph to replay later."""

    def __init__(self, device: Device) -> None:
        super().__init__()
        self._device = device

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if self._device.is_recording() and not (_is_view(func) or func.overloadpacket.__name__ in _PERMITTED):
            raise KernelFault("torch-arithmetic", f"captures {func.overloadpacket} in a graph")
        if func.overloadpacket.__name__ == "lift_fresh":  # a constant, such as the sizes that it supports
            shape_tensors.note(args)
        return func(*args, **(kwargs or {}))
