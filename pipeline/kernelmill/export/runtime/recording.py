"""Notes what a launcher does for one signature, with nothing run on the GPU: what it allocates, copies and launches.

That can be done again without the launcher only if it depends on nothing but the signature. So a launcher may ask for
an address only to test its alignment, and it is run twice, which has to give the same steps.
"""

import copy
import inspect
import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NoReturn
from weakref import WeakKeyDictionary

import torch
import triton
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_map_only
from triton.runtime.autotuner import Autotuner
from triton.runtime.jit import JITFunction

from kernelmill.export.runtime.arguments import tensors_in

ALIGNMENT = 16  # the most that Triton specialises on

_ALLOCATES = {"empty", "empty_like", "empty_permuted", "empty_strided", "new_empty", "new_empty_strided"}
_MAKES = {"_to_copy", "clone", "full", "full_like", "new_full", "new_ones", "new_zeros", "ones", "zeros", "zeros_like"}
_CHANGES = {"copy_", "fill_", "zero_"}
_TELLS_PLACE = {"__dlpack__", "const_data_ptr", "storage", "storage_offset", "untyped_storage", "as_strided"}

_one_at_a_time = threading.Lock()


class _Unrepeatable(BaseException):
    """No Exception, so that no launcher catches it."""


@dataclass(frozen=True)
class View:
    """A tensor, by the number of the buffer that it lies in. The first buffers are the arguments."""

    buffer: int
    offset: int  # in bytes
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: torch.dtype


@dataclass(frozen=True)
class Descriptor:
    """For TMA."""

    blank: Any
    base: View


@dataclass(frozen=True)
class Step:
    """A torch operator, a compiled kernel or an interpreted one; with no function, an allocation."""

    function: Any = None
    args: tuple[Any, ...] = ()
    kwargs: dict[str, Any] = field(default_factory=dict)
    grid: tuple[int, ...] | None = None  # of a compiled kernel
    result: View | None = None  # a new buffer


@dataclass
class Recording:
    arguments: dict[int, View]
    steps: list[Step] = field(default_factory=list)
    result: Any = None
    keeps_tensors: bool = field(default=False, compare=False)  # after it has returned, as with `ctx.x = x`


def record(launcher: Callable[..., Any], values: Sequence[Any]) -> Recording | None:
    """None if it cannot be repeated."""
    try:
        on_its_gpu = torch.cuda.device_of(tensors_in(values)[0])
        with _one_at_a_time, on_its_gpu, _disable_current_modes(), torch.inference_mode(False), torch.no_grad():
            first, second = (_Recorder(values).run(launcher) for _ in range(2))
    except (_Unrepeatable, Exception):  # a call of the launcher itself will say what is wrong, if anything is
        return None
    return second if first == second else None


def _refuse(*_: Any, **__: Any) -> NoReturn:
    raise _Unrepeatable


class _Address:
    def __init__(self, value: int) -> None:
        self._value = value

    def __mod__(self, by: int) -> int:
        return _refuse() if ALIGNMENT % by else self._value % by

    def __and__(self, mask: int) -> int:
        return self._value & mask if 0 <= mask < ALIGNMENT else _refuse()

    __eq__ = __hash__ = __bool__ = __index__ = __repr__ = _refuse


class _HiddenAddresses(TorchFunctionMode):
    def __init__(self, is_argument: Callable[[torch.Tensor], bool]) -> None:
        super().__init__()
        self._is_argument = is_argument

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = getattr(func, "__name__", "")
        if name in _TELLS_PLACE and self._is_argument(args[0]):
            _refuse()
        result = func(*args, **(kwargs or {}))
        return _Address(result) if name == "data_ptr" else result


class _Recorder(TorchDispatchMode):
    def __init__(self, values: Sequence[Any]) -> None:
        super().__init__()
        self._buffers: WeakKeyDictionary[torch.UntypedStorage, int] = WeakKeyDictionary()
        self._values = [_with_own_storage(value) if torch.is_tensor(value) else value for value in values]
        tensors = {at: value for at, value in enumerate(self._values) if torch.is_tensor(value)}
        self._buffers.update({tensor.untyped_storage(): at for at, tensor in tensors.items()})
        self._recording = Recording({at: self._view(tensor) for at, tensor in tensors.items()})
        self._like, self._thread = next(iter(tensors.values())), threading.get_ident()

    def run(self, launcher: Callable[..., Any]) -> Recording:
        if is_interpreted := triton.knobs.runtime.interpret:
            from triton.runtime.interpreter import InterpretedFunction
        else:
            self._stream = _current_stream()
        kernels = InterpretedFunction if is_interpreted else JITFunction
        hooks = [(kernels, "run", self._interpret if is_interpreted else self._launch), (Autotuner, "_bench", _refuse)]
        originals = [self._hook(*hook) for hook in hooks]
        try:
            with self, _HiddenAddresses(lambda tensor: self._view(tensor).buffer < len(self._values)):
                result = launcher(*self._values)
        finally:
            for (owner, name, _), original in zip(hooks, originals, strict=True):
                setattr(owner, name, original)
        self._recording.result = self._noted(result)
        del result, self._values, self._like
        self._recording.keeps_tensors = bool(self._buffers)
        return self._recording

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = func.overloadpacket.__name__ if func.namespace == "aten" else "", kwargs or {}
        if (name and func.is_view and name != "lift_fresh") or name == "_unsafe_view":
            return func(*args, **kwargs)
        if name in _CHANGES:
            self._recording.steps.append(Step(func, self._noted(args), self._noted(kwargs)))
            return args[0]
        if name not in _ALLOCATES | _MAKES or func._schema.is_mutable or kwargs.get("pin_memory"):
            _refuse()
        with torch._C.DisableTorchFunction():
            if (kwargs.get("device") or (args[0].device if torch.is_tensor(args[0]) else "cpu")) != self._like.device:
                _refuse()
            blanks, named = tree_map_only(torch.Tensor, _blank_like, (args, kwargs))
            form = func(*blanks, **named | ({} if name == "clone" else {"device": "meta"}))
            result = self._like.new_empty_strided(form.shape, form.stride(), dtype=form.dtype)
            self._buffers[result.untyped_storage()] = len(self._values) + len(self._recording.steps)
        step = Step(func, self._noted(args), self._noted(kwargs)) if name in _MAKES else Step()
        self._recording.steps.append(replace(step, result=self._view(result)))
        return result

    def _hook(self, owner: type, name: str, own: Callable[..., Any]) -> Any:
        original = getattr(owner, name)

        def hooked(*args: Any, **kwargs: Any) -> Any:
            if threading.get_ident() != self._thread:
                return original(*args, **kwargs)
            with torch._C.DisableTorchFunction():
                return own(original, *args, **kwargs)

        setattr(owner, name, hooked)
        return original

    def _launch(self, run: Any, function: Any, /, *args: Any, grid: Any, warmup: bool, **kwargs: Any) -> Any:
        kernel = run(function, *args, grid=grid, warmup=True, **kwargs)
        needs_scratch = kernel.metadata.global_scratch_size or kernel.metadata.profile_scratch_size
        if function.pre_run_hooks or needs_scratch or _current_stream() != self._stream:
            _refuse()
        if not warmup:
            bound = _bound(function, args, kwargs)
            sizes = (*(grid(bound) if callable(grid) else grid), 1, 1)[:3]
            self._recording.steps.append(Step(kernel, self._noted(tuple(bound.values())), grid=sizes))
        return kernel

    def _interpret(self, _: Any, function: Any, /, *args: Any, grid: Any, **kwargs: Any) -> None:
        grid = tuple(grid(_bound(function, args, kwargs)) if callable(grid) else grid)
        self._recording.steps.append(Step(function, self._noted(args), self._noted(kwargs | {"grid": grid})))

    def _view(self, tensor: torch.Tensor) -> View:
        with torch._C.DisableTorchFunction():
            if (buffer := self._buffers.get(tensor.untyped_storage())) is None:  # the launcher has kept it
                _refuse()
            offset = int(tensor.storage_offset()) * tensor.itemsize
            return View(buffer, offset, tuple(tensor.shape), tensor.stride(), tensor.dtype)

    def _noted(self, value: Any) -> Any:
        if torch.is_tensor(value):
            return self._view(value)
        if type(value) in (tuple, list, torch.Size):
            return tuple(map(self._noted, value))
        if isinstance(value, dict):
            return {name: self._noted(each) for name, each in value.items()}
        if hasattr(value, "block_shape") and torch.is_tensor(getattr(value, "base", None)):
            blank = copy.deepcopy(value, {id(value.base): False})
            return Descriptor(blank, self._view(value.base))
        return _refuse() if isinstance(value, tuple | _Address) or hasattr(value, "data_ptr") else value


def _with_own_storage(tensor: torch.Tensor) -> torch.Tensor:
    """The same memory. Arguments that are parts of one fused tensor can then be told apart."""
    storage = tensor.untyped_storage()[int(tensor.storage_offset()) * tensor.itemsize :]
    return tensor.new_empty(0).set_(storage, 0, tensor.shape, tensor.stride())


def _blank_like(tensor: torch.Tensor) -> torch.Tensor:
    return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device="meta")


def _bound(function: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> dict[str, Any]:
    named = {name: value for name, value in kwargs.items() if name in function.arg_names}
    bound = inspect.signature(function.fn).bind(*args, **named)
    bound.apply_defaults()
    return dict(bound.arguments)


def _current_stream() -> tuple[int, int]:
    device = triton.runtime.driver.active.get_current_device()
    return device, triton.runtime.driver.active.get_current_stream(device)
