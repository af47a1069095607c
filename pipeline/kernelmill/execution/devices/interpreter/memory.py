"""Counts every load and store that the interpreter makes, and refuses those outside the launch's tensors."""

import inspect
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
import triton
from triton.runtime import interpreter
from triton.runtime.interpreter import InterpreterBuilder

from kernelmill.execution.devices.interpreter.accesses import Access, Kind, Line
from kernelmill.execution.devices.patching import Hook, around

_WILD_BYTES = 2**28  # this far from its tensor, an access would meet unmapped memory on a GPU
_VERBS = {"read": "reads", "peek": "reads", "write": "writes", "update": "updates"}
_LAUNCH = inspect.unwrap(interpreter.GridExecutor.__call__).__code__
_MACHINERY = tuple(f"{Path(file).parent}/" for file in (triton.__file__, inspect.getfile(around)))


class OutOfBounds(Exception):
    def __init__(self, message: str, index: int, *, is_wild: bool) -> None:
        super().__init__(message)
        self.index, self.is_wild = index, is_wild


@dataclass(frozen=True)
class _Allocation:
    name: str
    start: int
    end: int
    width: int = 1

    def distance_to(self, place: int) -> int:
        return max(self.start - place, place - self.end + 1)


_NOTHING, _ANYWHERE = _Allocation("nothing", 0, 0), _Allocation("memory", 4096, 2**63)

moved_bytes = 0
observers: list[Callable[[Access], None]] = []  # told of each access once it is made, in a grid of several programs
span_observers: list[Callable[[str, int, int, bool], None]] = []  # told of every access: whose, where, if it writes
_allocations: list[_Allocation] = []
# A kernel's first grid shows which arguments it writes. Describing its reads of the others would only cost time.
_written_by: dict[Any, set[str]] = {}
_written: set[str] = set()  # by the kernel that is running
_only_read: set[int] = set()  # where those others start


def install() -> None:
    # The tensors are on the CPU already, so a launch has nothing to copy there and back.
    interpreter.GridExecutor._restore_args_dev = lambda *_: None

    @around(interpreter.GridExecutor, "_init_args_hst")
    def _launch(_: Hook, launch: Any, args: Any, kwargs: Any) -> Any:
        global _written
        named = [*zip(launch.arg_names, args, strict=False), *kwargs.items()]
        _allocations[:] = [found for name, value in named for found in _allocations_of(name, value)]
        _only_read.clear()
        if _written := _written_by.setdefault(launch.fn.__code__, set()):
            _only_read.update(each.start for each in _allocations)
            _only_read.difference_update(each.start for each in _allocations if each.name in _written)
        return args, kwargs

    is_atomic = False

    @around(InterpreterBuilder, "create_masked_load")
    def _load(original: Hook, builder: Any, pointers: Any, mask: Any, *rest: Any, **options: Any) -> Any:
        is_volatile = options["is_volatile"] if "is_volatile" in options else rest[-1]
        access = _checked("peek" if is_volatile else "read", pointers, mask.data)
        return _observed(access, original(builder, pointers, mask, *rest, **options))

    @around(InterpreterBuilder, "create_masked_store")
    def _store(original: Hook, builder: Any, pointers: Any, value: Any, mask: Any, *rest: Any) -> Any:
        access = _checked("update" if is_atomic else "write", pointers, mask.data)
        return _observed(access, original(builder, pointers, value, mask, *rest))

    @around(InterpreterBuilder, *{"create_atomic_store"} & vars(InterpreterBuilder).keys())  # not in Triton 3.6
    def _atomic_store(original: Hook, *args: Any) -> Any:
        nonlocal is_atomic
        is_atomic = True
        try:
            return original(*args)
        finally:
            is_atomic = False

    @around(InterpreterBuilder, "create_atomic_rmw")
    def _update(original: Hook, builder: Any, operation: Any, pointers: Any, value: Any, mask: Any, *rest: Any) -> Any:
        access = _checked("update", pointers, mask.data, trips=2)
        return _observed(access, original(builder, operation, pointers, value, mask, *rest))

    @around(InterpreterBuilder, "create_atomic_cas")
    def _swap(original: Hook, builder: Any, pointers: Any, *rest: Any) -> Any:
        access = _checked("update", pointers, np.True_, trips=2)
        return _observed(access, original(builder, pointers, *rest))

    @around(InterpreterBuilder, "create_int_to_ptr")
    def _any_address(original: Hook, *args: Any) -> Any:
        """A kernel that follows a table of addresses may reach tensors that are not among its arguments."""
        _allocations.append(_ANYWHERE)
        return original(*args)


def element_at(address: int) -> str:
    """In words. Like an offset in a kernel, it counts the gaps of a strided tensor."""
    own = next((each for each in _allocations if each.start <= address < each.end), _ANYWHERE)
    if own is _ANYWHERE:
        return "memory that a table of addresses leads to"
    return f"element {(address - own.start) // own.width} of {own.name}"


def _allocations_of(name: str, value: Any) -> Iterator[_Allocation]:
    if isinstance(value, tuple):
        for item in value:
            yield from _allocations_of(name, item)
    elif isinstance(value, torch.Tensor):
        storage = value.untyped_storage()
        yield _Allocation(name, storage.data_ptr(), storage.data_ptr() + storage.nbytes(), value.itemsize)
    elif hasattr(value, "base"):  # a tensor descriptor, or triton.reinterpret's wrapper
        yield from _allocations_of(name, value.base)


def _checked(kind: Kind, pointers: Any, mask: Any, trips: int = 1) -> Access | None:
    """Comes before the access, and describes it if there is someone to tell."""
    global moved_bytes
    mask = np.asarray(mask)  # Triton 3.6 masks a descriptor's access with a bare array, whose `data` is a memoryview
    if mask.shape != pointers.data.shape:
        mask = np.broadcast_to(mask, pointers.data.shape)
    places = pointers.data[mask.astype(bool, copy=False)]
    if not places.size:
        return None
    width = max(pointers.get_element_ty().primitive_bitwidth // 8, 1)
    low, high = int(places.min()), int(places.max()) + width
    moved_bytes += trips * min(places.size * width, high - low)  # lanes that share an address count once
    own = next((each for each in _allocations if each.start <= low and high <= each.end), _NOTHING)
    if own is _NOTHING:
        _refuse_strays(_VERBS[kind], places, width, low)
    for observer in span_observers:
        observer(own.name, low, high, kind in ("write", "update"))
    builder = interpreter.interpreter_builder
    if (kind == "read" and own.start in _only_read) or not observers or builder.grid_dim == (1, 1, 1):
        return None
    access = Access(kind, places, width, low, high, builder.grid_idx, _kernel_stack())
    if kind in ("write", "update"):
        access.before = access.bits()
        _written.add(own.name)
        _only_read.discard(own.start)
    return access


def _observed(access: Access | None, result: Any) -> Any:
    if access:
        if access.before is not None:
            access.after = access.bits()
        for observer in observers:
            observer(access)
    return result


def _kernel_stack() -> list[Line]:
    stack, frame = [], inspect.currentframe()
    while frame and (code := frame.f_code) is not _LAUNCH:
        if not code.co_filename.startswith(_MACHINERY):
            stack.append((code.co_filename, frame.f_lineno))
        frame = frame.f_back
    return stack


def _refuse_strays(verb: str, places: Any, width: int, low: int) -> None:
    for allocation in _allocations:
        places = places[(places < allocation.start) | (places + width > allocation.end)]
    if places.size:
        stray = int(places[0])
        # Its tensor is the nearest one, or the one that it misses by a 32-bit wrap-around.
        own = min(
            _allocations, key=lambda at: min(at.distance_to(low), abs(low + 2**31 * width - at.start)), default=_NOTHING
        )
        is_wild = own.distance_to(stray) > _WILD_BYTES
        what = "makes an illegal access" if is_wild else f"{verb} memory that is not its own"
        index, count = (stray - own.start) // width, (own.end - own.start) // width
        raise OutOfBounds(f"{what}: element {index} of {own.name}, which has {count}", index, is_wild=is_wild)
