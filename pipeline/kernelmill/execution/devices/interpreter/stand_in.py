"""Answers for an H100 when a launcher asks about its GPU, and gives it CPU tensors when it asks for CUDA ones."""

import contextlib
import functools
import inspect
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import torch
import triton
from torch.overrides import TorchFunctionMode
from torch.utils._device import DeviceContext
from triton.backends.compiler import GPUTarget

from kernelmill.execution.devices.interpreter.custom_ops import bridge_callbacks
from kernelmill.execution.devices.interpreter.gpu_only import CAPABILITY, PROPERTIES, add_wide_matmuls
from kernelmill.execution.devices.patching import around

_GPU = torch.device("cuda", 0)
_ATTRIBUTES: dict[Any, Any] = {
    vars(torch._C.TensorBase)["device"].__get__: _GPU,
    vars(torch._C.TensorBase)["is_cuda"].__get__: True,
    vars(torch._C.TensorBase)["is_cpu"].__get__: False,
    torch.Tensor.get_device: _GPU.index,
}
# Torch itself is not given these answers, since it would go on to use the GPU.
_ONLY_FOR_LAUNCHERS: dict[Any, dict[str, Any]] = {
    torch.cuda: {
        "device_count": 1,
        "init": None,
        "is_bf16_supported": True,
        "is_current_stream_capturing": False,
        "is_initialized": True,
        "mem_get_info": (PROPERTIES.total_memory, PROPERTIES.total_memory),
    },
    torch.accelerator: {
        "current_accelerator": torch.device("cuda"),
        "current_device_idx": 0,
        "current_device_index": 0,
        "device_count": 1,
        "device_index": contextlib.nullcontext(),
        "is_available": True,
        "set_device_idx": None,
        "set_device_index": None,
        "synchronize": None,
    },
}
_OWN_PACKAGES = ("torch", "triton", "kernelmill", __name__.partition(".")[0])  # the last differs in a repro script


class _Driver:
    """As much of a Triton driver as compiling needs."""

    utils = SimpleNamespace(
        get_device_properties=lambda _: {
            "max_shared_mem": PROPERTIES.shared_memory_per_block_optin,
            "max_num_regs": PROPERTIES.regs_per_multiprocessor,
            "multiprocessor_count": PROPERTIES.multi_processor_count,
            "warpSize": PROPERTIES.warp_size,
        }
    )

    def __init__(self, architecture: int | str) -> None:
        self._architecture = architecture

    def get_current_target(self) -> Any:
        return GPUTarget(
            "cuda" if isinstance(self._architecture, int) else "hip", self._architecture, PROPERTIES.warp_size
        )

    def get_current_device(self) -> int:
        return 0

    def get_current_stream(self, _: int) -> int:
        return 0

    def get_active_torch_device(self) -> torch.device:
        return _GPU

    def __getattr__(self, name: str) -> Any:
        raise NotImplementedError(f"the driver's {name} is not supported in interpreter mode")


class _CpuForCuda(TorchFunctionMode):
    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in _ATTRIBUTES and _launcher_asks() and not args[0].is_meta:
            return _ATTRIBUTES[func]
        if func in (torch.Tensor.cuda, torch.Tensor.pin_memory):
            return args[0]
        if func is torch.device:
            return func(*args, **(kwargs or {}))
        named = {name: _on_cpu(value) for name, value in (kwargs or {}).items() if name != "pin_memory"}
        if isinstance(named.get("device"), int):
            named["device"] = "cpu"
        return func(*map(_on_cpu, args), **named)


class _AnyGenerator(type(torch.Generator)):  # type: ignore[misc]
    def __instancecheck__(cls, value: Any) -> bool:
        return isinstance(value, torch._C.Generator)


class _Generator(torch.Generator, metaclass=_AnyGenerator):
    """No function mode sees a generator being made."""

    def __new__(cls, device: Any = "cpu") -> Any:
        return torch._C.Generator(_on_cpu(device))


def _launcher_asks() -> bool:
    """Whether the user's code has called this file. Torch, Triton and the judge need the truth."""
    frame = inspect.currentframe()
    while frame and (frame.f_globals is globals() or frame.f_code.co_name == "__torch_function__"):
        frame = frame.f_back
    return bool(frame and str(frame.f_globals.get("__name__")).partition(".")[0] not in _OWN_PACKAGES)


def _answer(truth: Callable[..., Any], pretence: Any, /, *args: Any, **kwargs: Any) -> Any:
    return pretence if _launcher_asks() else truth(*args, **kwargs)


def _on_cpu(value: Any) -> Any:
    return "cpu" if isinstance(value, str | torch.device) and str(value).startswith("cuda") else value


def install(capability: int = CAPABILITY) -> None:
    """`capability` is what Triton compiles for."""
    triton.runtime.driver.set_active(_Driver(capability))
    answers = {
        "current_device": 0,
        "get_device_capability": (PROPERTIES.major, PROPERTIES.minor),
        "get_device_name": PROPERTIES.name,
        "get_device_properties": PROPERTIES,
        "is_available": True,
        "set_device": None,
        "synchronize": None,
        "device": contextlib.nullcontext(),
        "device_of": contextlib.nullcontext(),
        "_DeviceGuard": contextlib.nullcontext(),
    }
    for name, answer in answers.items():
        setattr(torch.cuda, name, lambda *_, answer=answer, **__: answer)
    for module, told in _ONLY_FOR_LAUNCHERS.items():
        for name in told.keys() & vars(module).keys():
            setattr(module, name, functools.partial(_answer, getattr(module, name), told[name]))
    setattr(torch, "Generator", _Generator)  # noqa: B010
    for name in "Stream", "stream", "current_stream", "CUDAGraph":
        setattr(torch.cuda, name, functools.partial(_refuse, name))
    around(DeviceContext, "__init__")(lambda original, mode, device: original(mode, _on_cpu(device)))  # it acts last
    add_wide_matmuls()
    bridge_callbacks(_CpuForCuda)
    _CpuForCuda().__enter__()


def become(target: str, processors: int, shared_bytes: int, threads: int, warp_size: int, **_: Any) -> None:
    """After `install`, answers for another GPU: sm_80, gfx942 and the like."""
    is_nvidia = target.startswith("sm_")
    capability = int(target.removeprefix("sm_") if is_nvidia else target.removeprefix("gfx")[:-1])
    triton.runtime.driver.set_active(_Driver(capability if is_nvidia else target))
    vars(PROPERTIES).update(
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
