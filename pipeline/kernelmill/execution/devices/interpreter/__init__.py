"""Triton's interpreter on the CPU, standing in for an sm_90 GPU."""

import contextlib
import inspect
import mmap
import os
import traceback
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import ClassVar

import torch
from triton.runtime.interpreter import GridExecutor, InterpretedFunction

from kernelmill.errors import KernelFault, OutOfTime
from kernelmill.execution.devices.base import Budget, Condition, Device, Tensors
from kernelmill.execution.devices.interpreter import (
    gpu_only,
    language,
    masks,
    memory,
    overlap,
    pace,
    races,
    shortcuts,
    stand_in,
    waits,
)
from kernelmill.records.environment import Platform

# What torch and Triton say when code needs a real GPU.
_NEEDS_GPU = (
    "not supported in interpreter",
    "Torch not compiled with CUDA",
    "Found no NVIDIA driver",
    "No CUDA GPUs are available",
    "Tried to instantiate dummy base class",
    "requires CUDA support",
    "active drivers",
    "NVTX functions not installed",
)
# A launch or a warmup gives the compiled kernel, which has these. The interpreter gives None.
_OF_COMPILED_KERNELS = ("_init_handles", "asm", "metadata", "n_regs", "n_spills")

_descriptors: dict[int, int] = {}  # of shared memory, by its address


class InterpreterDevice(Device):
    kind = "interpreter"
    torch_device = "cpu"
    has_clock = False
    worker_variables: ClassVar[Mapping[str, str]] = {"TRITON_INTERPRET": "1"}

    repeats = ("plain",)
    repeat_budget = Budget(elements=2**13, volume=2**18, rows=17)
    blind_spots = (
        "races within a program or from too weak a `sem`, the order of streams and what the compiled code does: "
        "only a GPU shows them",
        "code that only large cases reach, such as a path for large tiles or split sums",
    )

    identity = "cpu"
    model = "Triton's interpreter"
    capability = gpu_only.CAPABILITY
    budget = Budget(elements=2**18 + 2**12, volume=2**23, rows=130)

    def platform(self) -> Platform:
        return self._platform()

    def share(self, size: int) -> tuple[torch.Tensor, str]:
        descriptor = os.memfd_create("kernelmill")
        os.ftruncate(descriptor, size)
        handle = f"/proc/{os.getpid()}/fd/{descriptor}"
        shared = self.attach(handle, size)
        _descriptors[shared.data_ptr()] = descriptor
        return shared, handle

    def unshare(self, memory: torch.Tensor) -> None:
        os.close(_descriptors.pop(memory.data_ptr()))

    def attach(self, handle: str, size: int) -> torch.Tensor:
        with Path(handle).open("r+b") as file:
            return torch.frombuffer(mmap.mmap(file.fileno(), size), dtype=torch.uint8)

    def synchronize(self) -> None:
        pass

    def release_memory(self) -> None:
        pass

    def host_kernels(self, timeout_s: float) -> None:
        # Its ml_dtypes takes a second, which a judge can save.
        from kernelmill.execution.devices.interpreter import numerics

        shortcuts.install()
        stand_in.install()
        numerics.install()
        language.install()
        masks.install()
        memory.install()
        overlap.install()
        pace.install(timeout_s / 3)

    @contextlib.contextmanager
    def under(self, condition: Condition, tensors: Tensors, host_s: float) -> Iterator[Tensors]:
        with overlap.watching():
            yield tensors

    def watch_for_races(self) -> None:
        races.install()
        waits.install()

    def let_writes_collide(self, may: bool) -> None:
        races.writes_may_collide = may

    @property
    def kernel_class(self) -> type:
        return InterpretedFunction  # type: ignore[no-any-return]

    def moved_bytes(self) -> int:
        return memory.moved_bytes

    def explain(self, error: BaseException) -> KernelFault | OutOfTime | None:
        if isinstance(error, memory.OutOfBounds):
            return KernelFault("illegal-access" if error.is_wild else "out-of-bounds", str(error))
        if isinstance(error, races.Race):
            return KernelFault("race", str(error))
        if isinstance(error, overlap.TooEarly):
            return KernelFault("early-launch", str(error))
        if isinstance(error, OutOfTime):
            return error
        if any(sign in str(error) for sign in _NEEDS_GPU):
            return KernelFault("needs-gpu", str(error).strip().splitlines()[0])
        if isinstance(error, AttributeError) and error.obj is None and error.name in _OF_COMPILED_KERNELS:
            return KernelFault("needs-gpu", f"the interpreter has no compiled kernel with {error.name}")
        if "argument must be provided outside of JIT functions" in str(error) and _arose_in_a_kernel(error):
            return KernelFault("needs-gpu", "the interpreter knows a builtin only as tl.NAME")
        return None


def _arose_in_a_kernel(error: BaseException) -> bool:
    file = inspect.getfile(GridExecutor)
    return any(frame.f_code.co_filename == file for frame, _ in traceback.walk_tb(error.__traceback__))
