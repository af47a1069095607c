"""Answers for an H100 when a launcher asks about its GPU, and gives it CPU tensors when it asks for CUDA ones."""

import contextlib
import dis
import functools
import inspect
import itertools
from collections.abc import Callable
from types import CodeType, SimpleNamespace
from typing import Any

import torch
import triton
from torch.overrides import TorchFunctionMode
from triton.backends.compiler import GPUTarget

CAPABILITY = 90
SHARED_BYTES = 232448

_PROPERTIES = SimpleNamespace(
    name="stand-in for sm_90",
    major=CAPABILITY // 10,
    minor=CAPABILITY % 10,
    multi_processor_count=132,
    max_threads_per_multi_processor=2048,
    regs_per_multiprocessor=65536,
    shared_memory_per_block_optin=SHARED_BYTES,
    shared_memory_per_multiprocessor=SHARED_BYTES + 1024,
    total_memory=80 * 2**30,
    L2_cache_size=50 * 2**20,
    warp_size=32,
)


class _Driver:
    """As much of a Triton driver as compiling needs."""

    utils = SimpleNamespace(
        get_device_properties=lambda _: {
            "max_shared_mem": _PROPERTIES.shared_memory_per_block_optin,
            "max_num_regs": _PROPERTIES.regs_per_multiprocessor,
            "multiprocessor_count": _PROPERTIES.multi_processor_count,
            "warpSize": _PROPERTIES.warp_size,
        }
    )

    def __init__(self, architecture: int | str) -> None:
        self._architecture = architecture

    def get_current_target(self) -> Any:
        return GPUTarget(
            "cuda" if isinstance(self._architecture, int) else "hip", self._architecture, _PROPERTIES.warp_size
        )

    def get_current_device(self) -> int:
        return 0

    def get_current_stream(self, _: int) -> int:
        return 0

    def get_active_torch_device(self) -> torch.device:
        return torch.device("cpu")

    def __getattr__(self, name: str) -> Any:
        raise NotImplementedError(f"the driver's {name} is not supported in interpreter mode")


class _CpuForCuda(TorchFunctionMode):
    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func == torch.Tensor.is_cuda.__get__:  # type: ignore[attr-defined]
            return True
        if func == torch.Tensor.device.__get__ and _launcher_wants_the_type():
            return SimpleNamespace(type="cuda")
        if func is torch.Tensor.cuda:
            return args[0]
        return func(*map(_on_cpu, args), **{name: _on_cpu(value) for name, value in (kwargs or {}).items()})


def _launcher_wants_the_type() -> bool:
    """Whether the user's code is reading `x.device.type`. All others, and other uses of `x.device`, need the truth."""
    frame = inspect.currentframe()
    while frame and frame.f_code.co_name in ("_launcher_wants_the_type", "__torch_function__"):
        frame = frame.f_back
    is_users = frame and str(frame.f_globals.get("__name__")).partition(".")[0] not in ("torch", "triton", "kernelmill")
    return bool(frame and is_users and frame.f_lasti in _reads_before_type(frame.f_code))


@functools.cache
def _reads_before_type(code: CodeType) -> set[int]:
    """In an assert, pytest keeps each intermediate value in a variable of its own."""
    own = (step for step in dis.get_instructions(code) if step.opname != "EXTENDED_ARG" and "@py_" not in step.argrepr)
    steps = itertools.pairwise(own)
    return {read.offset for read, then in steps if (then.opname, then.argval) == ("LOAD_ATTR", "type")}


def _count_devices() -> int:
    """One, but 0 if torch itself asks, which would go on to use it."""
    caller = inspect.currentframe().f_back  # type: ignore[union-attr]
    return int(bool(caller and caller.f_globals.get("__name__", "").partition(".")[0] != "torch"))


def _on_cpu(value: Any) -> Any:
    return "cpu" if isinstance(value, str | torch.device) and str(value).startswith("cuda") else value


def install(capability: int = CAPABILITY) -> None:
    """`capability` is what Triton compiles for."""
    triton.runtime.driver.set_active(_Driver(capability))
    answers = {
        "current_device": 0,
        "get_device_capability": (_PROPERTIES.major, _PROPERTIES.minor),
        "get_device_name": _PROPERTIES.name,
        "get_device_properties": _PROPERTIES,
        "is_available": True,
        "set_device": None,
        "synchronize": None,
        "device": contextlib.nullcontext(),
        "_DeviceGuard": contextlib.nullcontext(),
    }
    for name, answer in answers.items():
        setattr(torch.cuda, name, lambda *_, answer=answer, **__: answer)
    setattr(torch.cuda, "device_count", _count_devices)  # noqa: B010
    for name in "Stream", "stream", "current_stream", "CUDAGraph":
        setattr(torch.cuda, name, functools.partial(_refuse, name))
    _CpuForCuda().__enter__()


def become(target: str, processors: int, shared_bytes: int, threads: int, warp_size: int, **_: Any) -> None:
    """After `install`, answers for another GPU: sm_80, gfx942 and the like."""
    is_nvidia = target.startswith("sm_")
    capability = int(target.removeprefix("sm_") if is_nvidia else target.removeprefix("gfx")[:-1])
    triton.runtime.driver.set_active(_Driver(capability if is_nvidia else target))
    vars(_PROPERTIES).update(
        name=f"stand-in for {target}",
        major=capability // 10,
        minor=capability % 10,
        multi_processor_count=processors,
        max_threads_per_multi_processor=threads,
        shared_memory_per_block_optin=shared_bytes,
        shared_memory_per_multiprocessor=shared_bytes + 1024 * is_nvidia,
        warp_size=warp_size,
    )
    setattr(torch.cuda, "get_device_capability", lambda *_, **__: divmod(capability, 10))  # noqa: B010


def _refuse(name: str, *_: Any, **__: Any) -> None:
    raise NotImplementedError(f"torch.cuda.{name} is not supported in interpreter mode")
