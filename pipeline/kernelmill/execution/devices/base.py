"""The device interface."""

import math
import os
import platform
import re
import shutil
from abc import ABC, abstractmethod
from collections.abc import Mapping
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from functools import cached_property
from typing import ClassVar, Literal

import torch
import triton

from kernelmill.errors import KernelFault, OutOfTime
from kernelmill.execution.cuda_cpp import NINJA, NVCC, find_nvcc
from kernelmill.execution.devices.chips import CHIPS
from kernelmill.execution.devices.instruments import Instruments
from kernelmill.execution.devices.lock import DeviceLock
from kernelmill.records.environment import DeviceKind, Platform
from kernelmill.records.measurement import Chip

# How a call's circumstances differ from a plain call's:
#   fenced_after, fenced_before  unmapped memory borders on each input
#   late                         the inputs arrive on the caller's stream, long after the launcher has returned
#   loaded                       as late, while another stream keeps the device busy
#   next_config                  each autotuned kernel uses the config after its last
#   unwatched                    torch runs as it does for the timer, which a kernel could otherwise tell apart
#   exact                        each input is an allocation of its own, for compute-sanitizer
Condition = Literal["plain", "fenced_after", "fenced_before", "late", "loaded", "next_config", "unwatched", "exact"]
Tensors = dict[str, torch.Tensor]


@dataclass(frozen=True)
class Budget:
    """The largest case that a device has room and time for."""

    elements: float  # in the largest input
    volume: float  # the product of the axes
    rows: float  # the product of the axes that are no input's last: about the number of programs
    chunked_bytes: float = 0  # for a case beyond those, whose oracle can be computed in chunks
    timed_bytes: float = 0  # for the inputs and outputs of one round of timed calls


def misfit(requires: str, target: str) -> bool:
    """`sm_90` asks for that or a later one, and `sm_90a` for just that."""
    wanted, present = (re.fullmatch(r"sm_(\d+)(a?)", name) for name in (requires, target))
    if not (wanted and present):
        return requires != target
    return int(wanted[1]) != int(present[1]) if wanted[2] else int(wanted[1]) > int(present[1])


class Device(ABC):
    kind: ClassVar[DeviceKind]
    torch_device: ClassVar[str]
    has_clock: ClassVar[bool]  # if not, versions are compared by counted traffic
    compiles: ClassVar[bool] = False  # whether a launch needs the kernel compiled
    worker_variables: ClassVar[Mapping[str, str]] = {}  # for the environment of a worker's process

    repeats: ClassVar[tuple[Condition, ...]]  # how a case is called again, with the same values
    stresses: ClassVar[tuple[Condition, ...]] = ()  # likewise, but slow: for the workloads and some other cases
    repeat_budget: ClassVar[Budget] = Budget(math.inf, math.inf, math.inf)  # a larger case is called only once
    blind_spots: ClassVar[tuple[str, ...]] = ()  # what it cannot show, for the report

    @property
    @abstractmethod
    def identity(self) -> str:
        """Names the hardware to every process on the host."""

    @property
    @abstractmethod
    def model(self) -> str:
        """Such as "NVIDIA H200"."""

    @property
    @abstractmethod
    def capability(self) -> int:
        """90 for sm_90."""

    @property
    def chip(self) -> Chip:
        return CHIPS[f"sm_{self.capability}"]

    @property
    @abstractmethod
    def budget(self) -> Budget: ...

    @abstractmethod
    def platform(self) -> Platform: ...

    @abstractmethod
    def share(self, size: int) -> tuple[torch.Tensor, str]:
        """`size` bytes, and a handle with which another process can attach them."""

    def unshare(self, memory: torch.Tensor) -> None:
        """Frees shared bytes before this process ends. No other may have them attached."""
        return

    @abstractmethod
    def attach(self, handle: str, size: int) -> torch.Tensor: ...

    @abstractmethod
    def synchronize(self) -> None: ...

    @abstractmethod
    def release_memory(self) -> None:
        """Hand cached memory back, for the jobs that run beside this one."""

    def trim_memory(self) -> None:
        """The same, but only if there is much of it."""
        return

    @abstractmethod
    def host_kernels(self, timeout_s: float) -> None:
        """Ready this process to import and call a kernel file."""

    @property
    @abstractmethod
    def kernel_class(self) -> type:
        """What triton.jit makes here. Each launch goes through its `run`."""

    @abstractmethod
    def explain(self, error: BaseException) -> KernelFault | OutOfTime | None:
        """What an error in a kernel means, if it is one that this device knows."""

    def under(self, condition: Condition, tensors: Tensors, host_s: float) -> AbstractContextManager[Tensors]:
        """Surrounds a call, and gives it its inputs. `host_s` is how long the launcher took the last time."""
        return nullcontext(tensors)

    def watch_for_races(self) -> None:
        """After `host_kernels`: follows how programs share memory, where the device can, and fails a race."""
        return

    def let_writes_collide(self, may: bool) -> None:
        """Whether, from now on, programs may write different values to an address that none of them reads."""
        return

    def warm_up(self) -> None:
        """Does ahead what would make a worker's first call slow."""
        return

    def drop_fixtures(self) -> None:
        """Lets go of the tensors that `under` keeps for its next use."""
        return

    def moved_bytes(self) -> int:
        """By all launches so far, where the device can count them."""
        return 0

    def is_recording(self) -> bool:
        """Whether work is being captured into a graph, and not run."""
        return False

    def is_crowded(self, error: BaseException) -> bool:
        """Whether the error comes from memory that other processes hold."""
        return False

    @cached_property
    def instruments(self) -> Instruments:
        raise NotImplementedError(f"{self.model} has no clock")

    @cached_property
    def lock(self) -> DeviceLock:
        return DeviceLock(self.identity)

    def lacks(self, requires: str) -> str | None:
        """Why this word of REQUIRES keeps a kernel from running here."""
        if requires == NINJA:
            return None if shutil.which(NINJA) else "needs ninja, which is not on PATH where the jobs run"
        if requires == NVCC:
            if not self.compiles:
                return "needs a GPU: what nvcc builds cannot be interpreted"
            return None if find_nvcc() else "needs nvcc, which is not on PATH or in CUDA_HOME where the jobs run"
        target = f"sm_{self.capability}"
        return f"needs {requires}; {self.model} runs code for {target}" if misfit(requires, target) else None

    def _platform(self, **hardware: str | None) -> Platform:
        image = os.environ.get("APPTAINER_CONTAINER")
        return Platform(
            kind=self.kind,
            name=self.model,
            python=platform.python_version(),
            torch=str(torch.__version__),
            triton=triton.__version__,
            container=image.rpartition("/")[2] if image else os.environ.get("KERNELMILL_IMAGE"),
            **hardware,
        )
