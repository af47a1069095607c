"""An NVIDIA GPU."""

import math
import re
from contextlib import AbstractContextManager
from functools import cached_property
from typing import Any

import torch
import triton
from triton.runtime.jit import JITFunction

from kernelmill.errors import KernelFault, MachineFault
from kernelmill.execution.devices.base import Budget, Condition, Device, Tensors
from kernelmill.execution.devices.chips import CHIPS
from kernelmill.execution.devices.cuda import conditions, driver
from kernelmill.execution.devices.cuda.instruments import CudaInstruments
from kernelmill.execution.gpus import LARGEST_CASE_SHARE
from kernelmill.execution.host import find_gpu
from kernelmill.records.environment import Platform
from kernelmill.records.measurement import Chip

# Judging an input element takes about this much: copies in three precisions, the oracle and its temporaries.
_BYTES_PER_ELEMENT = 96
_MOST_CACHED = 2**30
_BAD_ACCESSES = ("illegal memory access", "misaligned address")


class CudaDevice(Device):
    kind = "cuda"
    torch_device = "cuda"
    has_clock = compiles = True

    repeats = ("fenced_after", "fenced_before")
    stresses = ("late", "loaded", "loaded", "loaded")

    @cached_property
    def _properties(self) -> Any:
        if torch.version.cuda is None:
            raise MachineFault(
                f"torch {torch.__version__} was built without CUDA: install a CUDA build, "
                "or use the interpreter with --config device=cpu-interpreter"
            )
        try:
            return torch.cuda.get_device_properties(0)
        except RuntimeError as error:
            raise MachineFault(f"CUDA finds no usable GPU where the job runs: {error}") from None

    @property
    def identity(self) -> str:
        return f"GPU-{self._properties.uuid}"

    @property
    def model(self) -> str:
        return str(self._properties.name)

    @property
    def capability(self) -> int:
        return int(self._properties.major * 10 + self._properties.minor)

    @property
    def chip(self) -> Chip:
        like = CHIPS.get({87: "sm_86"}.get(self.capability, f"sm_{self.capability}"), CHIPS["sm_90"])
        return Chip(
            target=f"sm_{self.capability}",
            processors=self._properties.multi_processor_count,
            shared_bytes=self._properties.shared_memory_per_block_optin,
            threads=self._properties.max_threads_per_multi_processor,
            registers=self._properties.regs_per_multiprocessor,
            programs=like.programs,  # torch does not tell
        )

    @property
    def budget(self) -> Budget:
        memory = self._properties.total_memory
        elements, chunked = memory / _BYTES_PER_ELEMENT, LARGEST_CASE_SHARE * memory
        return Budget(elements, volume=math.inf, rows=math.inf, chunked_bytes=chunked, timed_bytes=memory / 24)

    @cached_property
    def instruments(self) -> CudaInstruments:
        return CudaInstruments(self.identity)

    @property
    def kernel_class(self) -> type:
        return JITFunction  # type: ignore[no-any-return]

    def platform(self) -> Platform:
        gpu = find_gpu()
        return self._platform(
            capability=f"sm_{self.capability}", driver=gpu.driver if gpu else None, cuda=torch.version.cuda
        )

    def share(self, size: int) -> tuple[torch.Tensor, str]:
        return driver.share(size)

    def unshare(self, memory: torch.Tensor) -> None:
        driver.unshare(memory)

    def attach(self, handle: str, size: int) -> torch.Tensor:
        return driver.attach(handle, size)

    def synchronize(self) -> None:
        torch.cuda.synchronize()

    def release_memory(self) -> None:
        torch.cuda.empty_cache()

    def trim_memory(self) -> None:
        stats = torch.cuda.memory_stats_as_nested_dict()
        if stats["reserved_bytes"]["all"]["current"] - stats["allocated_bytes"]["all"]["current"] > _MOST_CACHED:
            self.release_memory()

    def host_kernels(self, timeout_s: float) -> None:
        torch.cuda.synchronize()

    def under(self, condition: Condition, tensors: Tensors, host_s: float) -> AbstractContextManager[Tensors]:
        if condition in ("late", "loaded"):
            return conditions.arriving_late(tensors, host_s, loaded=condition == "loaded")
        if condition in ("fenced_after", "fenced_before", "exact"):
            return conditions.relocated(tensors, condition)
        return super().under(condition, tensors, host_s)

    def warm_up(self) -> None:
        poisoned = torch.empty(1024, dtype=torch.uint8, device="cuda").fill_(255)  # CUDA loads kernels at first use
        torch.cat([poisoned, poisoned.clone()]).min().item()
        poisoned.float().bfloat16()[::2].contiguous().equal(poisoned[::2].bfloat16())
        triton.runtime.driver.active.get_current_target()

    def drop_fixtures(self) -> None:
        conditions.drop_fixtures()

    def is_recording(self) -> bool:
        return torch.cuda.is_current_stream_capturing()

    def explain(self, error: BaseException) -> KernelFault | None:
        if access := next((sign for sign in _BAD_ACCESSES if sign in str(error)), None):
            return KernelFault("illegal-access", f"the GPU reports: {access}")
        if "CUDA driver version is insufficient" in str(error):  # torch has started, so it is the kernel's own runtime
            return KernelFault("unsupported", "needs a newer driver for the CUDA that it was built with")
        return None

    def is_crowded(self, error: BaseException) -> bool:
        if not isinstance(error, RuntimeError) or "out of memory" not in str(error):
            return False
        asked = re.search(r"Tried to allocate ([\d.]+) GiB", str(error))
        wanted = torch.cuda.memory_reserved() + (float(asked[1]) * 2**30 if asked else 0)
        return bool(wanted < 0.8 * self._properties.total_memory) and "more than 1EB" not in str(error)
