"""Compiles the kernels that a launcher would launch, with no GPU and without running them."""

import contextlib
import inspect
import re
import subprocess
import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
import triton
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only
from triton.runtime.errors import OutOfResources
from triton.runtime.jit import JITFunction

from kernelmill.execution.devices.interpreter import gpu_only, stand_in
from kernelmill.execution.devices.patching import Hook, around
from kernelmill.records.measurement import Chip, CompiledKernel

_MATMULS = {"_scaled_mm", "addmm", "baddbmm", "bmm", "convolution", "convolution_backward", "linear", "matmul", "mm"}
_TENSOR_MEMORY = 512  # columns, on Blackwell
_GRID_LIMITS = (2**31 - 1, 65535, 65535)


@dataclass(frozen=True)
class Launch:
    function: Any  # what triton.jit made
    kernel: Any  # what that was compiled to
    grid: tuple[int, ...]
    arguments: dict[str, Any]


class _NoMatmuls(TorchDispatchMode):
    """A launcher may leave its matmuls to torch. At a workload's size they would take the CPU minutes, for nothing."""

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if torch._library.custom_ops._maybe_get_opdef(func):  # its body may have some
            with self:
                return func.redispatch(torch._C.DispatchKeySet(torch._C.DispatchKey.CPU), *args, **kwargs)
        if func.overloadpacket.__name__.removesuffix("_") not in _MATMULS:
            return func(*args, **kwargs)
        if func._schema.is_mutable:
            return kwargs.get("out", args[0])
        args, kwargs = tree_map_only(torch.Tensor, lambda tensor: tensor.to("meta"), (args, kwargs))
        return tree_map_only(torch.Tensor, lambda blank: torch.empty_like(blank, device="cpu"), func(*args, **kwargs))


class Compiler:
    """Takes over Triton's launches for the rest of the process, which must not be an interpreting one."""

    def __init__(self, capability: int = gpu_only.CAPABILITY, chip: Chip | None = None) -> None:
        self._launches: list[Launch] = []
        stand_in.install(capability)
        if chip:
            stand_in.become(**dict(chip))

        @around(JITFunction, "run")
        def _compile_only(original: Hook, function: Any, /, *args: Any, **kwargs: Any) -> Any:
            kernel = original(function, *args, **{**kwargs, "warmup": True})
            if kernel.metadata.shared > (room := chip.shared_bytes if chip else gpu_only.SHARED_BYTES):
                raise OutOfResources(kernel.metadata.shared, room, "shared memory")
            if (columns := getattr(kernel.metadata, "tmem_size", None) or 0) > _TENSOR_MEMORY:
                raise OutOfResources(columns, _TENSOR_MEMORY, "tensor memory")
            launch = _launch_of(function, kernel, args, kwargs)
            for dimension, (size, limit) in enumerate(zip(launch.grid, _GRID_LIMITS, strict=False)):
                if size > limit:
                    raise OutOfResources(size, limit, f"programs in dimension {dimension} of the grid")
            self._launches.append(launch)
            return kernel

    def launches_of(self, call: Callable[[], object], *, has_values: bool = False) -> list[Launch]:
        self._launches = []
        try:
            with contextlib.nullcontext() if has_values else _NoMatmuls():
                call()
        except triton.TritonError:
            raise
        except Exception as error:
            # No kernel ran, so a launcher that reads a result may fail through no fault of its own.
            if _arose_in_compiler(error) or (has_values and not self._launches):
                raise
        launches, self._launches = self._launches, []
        return launches

    def kernels_of(self, call: Callable[[], object], *, has_values: bool = False) -> list[CompiledKernel]:
        kernels = {launch.kernel.hash: launch.kernel for launch in self.launches_of(call, has_values=has_values)}
        return list(map(resources_of, kernels.values()))


def resources_of(kernel: Any) -> CompiledKernel:
    if "amdgcn" in kernel.asm:
        usage = dict(re.findall(r"\.(vgpr_count|private_segment_fixed_size):\s+(\d+)", kernel.asm["amdgcn"]))
        registers, spilled = int(usage["vgpr_count"]), int(usage["private_segment_fixed_size"])
    else:
        with tempfile.NamedTemporaryFile(suffix=".cubin") as cubin:
            cubin.write(kernel.asm["cubin"])
            cubin.flush()
            command = [triton.knobs.nvidia.cuobjdump.path, "--dump-resource-usage", cubin.name]
            listing = subprocess.run(command, capture_output=True, text=True, check=True).stdout
        usage = dict(re.findall(r"\b(REG|STACK|LOCAL):(\d+)", listing))
        registers, spilled = int(usage["REG"]), int(usage["STACK"]) + int(usage["LOCAL"])
    return CompiledKernel(
        name=kernel.name, registers=registers, spilled_bytes=spilled, shared_bytes=kernel.metadata.shared
    )


def _launch_of(function: Any, kernel: Any, args: Any, kwargs: Any) -> Launch:
    bound = function.signature.bind(*args, **{name: kwargs[name] for name in kwargs if name in function.arg_names})
    bound.apply_defaults()
    grid = kwargs["grid"](bound.arguments) if callable(kwargs["grid"]) else kwargs["grid"]
    return Launch(function, kernel, tuple(map(int, grid or ())), dict(bound.arguments))


def _arose_in_compiler(error: Exception) -> bool:
    frame = error.__traceback__
    while frame and frame.tb_frame.f_code is not inspect.unwrap(JITFunction.run).__code__:
        frame = frame.tb_next
    return frame is not None
