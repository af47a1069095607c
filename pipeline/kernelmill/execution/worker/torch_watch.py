"""Watches what a kernel file asks of torch: it may allocate, fill, view, cast and copy, and no more.

A dispatch mode sees each operator and can name the line. Code can step out of such a mode, so the profiler, which
it cannot step out of unnoticed, keeps a second list.
"""

import contextlib
import functools
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

import torch
from torch.autograd.profiler import profile, record_function
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from kernelmill.errors import KernelFault
from kernelmill.execution.devices.base import Device
from kernelmill.execution.worker.allocations import Allocations, make_resizable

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
_MOST_PARAMETERS = 8  # a few scales or seeds; more than that is the data
_EXCUSED = "kernelmill.excused"

Taken = TypeVar("Taken")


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

    def call(self, solve: Callable[[], Any], take: Callable[[Any], Taken], *, modes: bool) -> Taken:
        """`take` gets the result at once, since stopping the profiler would give other streams time to finish."""
        with profile() as profiler:
            with contextlib.ExitStack() as stack:
                for mode in (_Operators(self), _Functions(self)) if modes else ():
                    stack.enter_context(mode)
                started = time.perf_counter()
                result = solve()
                self.host_s = time.perf_counter() - started
            with record_function(_EXCUSED):
                taken = take(result)
        if self.offence and not self.is_lenient:  # the kernel caught it
            raise self.offence
        if modes or not self.uses_excuses:
            for name in self._unseen_arithmetic(profiler.kineto_results.events()):
                if name not in self.arithmetic:
                    self.object(f"calls aten.{name}, and hides it from the check", name)
        return taken

    def object(self, message: str, name: str, code: str = "torch-arithmetic") -> None:
        """`name` is what `allow_torch` would have to list."""
        self.offence = KernelFault(code, message)
        self.arithmetic.add(name)
        if not self.is_lenient:
            raise self.offence

    def _unseen_arithmetic(self, events: list[Any]) -> Iterator[str]:
        excused_until = 0  # what a permitted operator does inside is its own business
        for event in sorted(events, key=lambda event: (event.start_ns(), -event.end_ns())):
            namespace, _, name = event.name().partition("::")
            if event.start_ns() < excused_until:
                continue
            if event.name() == _EXCUSED or (namespace == "aten" and name in _PERMITTED | self.allowed):
                excused_until = event.end_ns()
            elif namespace == "aten" and _computes(name):
                excused_until = event.end_ns()
                yield name


@functools.cache
def torch_namespaces() -> set[str]:
    """To be called before the kernel file is imported."""
    return {name.partition("::")[0] for name in torch._C._dispatch_get_all_op_names()}


def _is_view(operator: Any) -> bool:
    return bool(operator.is_view or torch.Tag.inplace_view in operator.tags)


@functools.cache
def _computes(name: str) -> bool:
    """False for a view, and for an operator that only calls others, which are listed in their turn."""
    packet = getattr(torch.ops.aten, name, None)
    overloads = [getattr(packet, overload) for overload in packet.overloads()] if packet else []
    real = [operator for operator in overloads if torch._C._dispatch_has_kernel(operator.name())]
    composite = torch._C.DispatchKey.CompositeImplicitAutograd
    return any(not _is_view(op) and not op.has_kernel_for_dispatch_key(composite) for op in real) and not any(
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
        # The kernel file's own custom operator is a wrapper; the profiler lists what it calls.
        is_its_own = func.namespace not in torch_namespaces()
        if _is_view(func) or name in _HOUSEKEEPING or func.namespace == "profiler" or is_its_own:
            return func(*args, **kwargs)
        if not (name in _PERMITTED or name in watch.allowed or watch.excused):
            watch.object(f"calls {func.overloadpacket}", name)
        result = func(*args, **kwargs)
        if name == "randint" and result.numel() > _MOST_PARAMETERS and not (watch.excused or name in watch.allowed):
            watch.object("calls aten.randint for more than a seed", name)
        if name not in _ALLOCATES:
            read = [] if name in _FILLS else args[1:] if name == "copy_" else args
            watch.moved_bytes += sum(t.nbytes for t in tree_leaves((read, result)) if isinstance(t, torch.Tensor))
            watch.launches += 1
        is_fresh = name in _PERMITTED and not func._schema.is_mutable
        if is_fresh and result.device.type == watch.device.torch_device and not watch.device.is_recording():
            return watch.allocations.adopt(result, has_values=name not in _ALLOCATES)
        return result


class _Functions(TorchFunctionMode):
    """Sees what operators do not show: values that leave for Python, and the function that `allow_torch` names."""

    def __init__(self, watch: Watch) -> None:
        super().__init__()
        self._watch = watch

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        watch, name, kwargs = self._watch, getattr(func, "__name__", ""), kwargs or {}
        if name in _TO_PYTHON and args[0].is_floating_point() and name.strip("_") not in watch.allowed:
            watch.floats_to_python += args[0].numel()
            if watch.floats_to_python > _MOST_PARAMETERS:
                watch.object(name, name.strip("_"), "host-arithmetic")
        if name.strip("_") not in watch.allowed and name not in ("__repr__", "__format__"):
            return func(*args, **kwargs)
        watch.excused += 1
        watch.uses_excuses = True
        try:
            with record_function(_EXCUSED):
                return func(*args, **kwargs)
        finally:
            watch.excused -= 1


class NoRecordedArithmetic(TorchDispatchMode):
    """For the import, where torch may work out tables, but may not be captured into a graph to replay later."""

    def __init__(self, device: Device) -> None:
        super().__init__()
        self._device = device

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if self._device.is_recording() and not (_is_view(func) or func.overloadpacket.__name__ in _PERMITTED):
            raise KernelFault("torch-arithmetic", f"captures {func.overloadpacket} in a graph")
        return func(*args, **(kwargs or {}))
