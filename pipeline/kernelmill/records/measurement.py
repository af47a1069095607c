"""What is measured on a workload: times on a GPU, traffic and compiler facts without one."""

import statistics
from typing import Literal

from pydantic import Field, PositiveFloat

from kernelmill.model import Model
from kernelmill.spec.case import Case

Timer = Literal["cupti", "events"]
TimingWarning = Literal["busy", "unsettled", "throttled", "under_floor"]  # why a time may not hold: see docs/timing.md
Bound = Literal["memory", "arithmetic", "launch"]
Precision = dict[str, str | bool]  # torch's flags, by their names
Direction = Literal["load", "store", "atomic"]

SECTOR_BYTES = 32  # the least that a GPU fetches at a time


class Sensors(Model):
    """Read between rounds of samples. None where the driver does not say."""

    highest_mhz: int | None = None  # that the multiprocessors can run at
    memory_mhz: int | None = None
    power_w: int | None = None
    temperature_c: int | None = None
    throttling: list[str] = []

    def worst_with(self, other: "Sensors") -> "Sensors":
        return Sensors(
            highest_mhz=self.highest_mhz or other.highest_mhz,
            memory_mhz=min(filter(None, (self.memory_mhz, other.memory_mhz)), default=None),
            power_w=max(filter(None, (self.power_w, other.power_w)), default=None),
            temperature_c=max(filter(None, (self.temperature_c, other.temperature_c)), default=None),
            throttling=sorted({*self.throttling, *other.throttling}),
        )


class Spread(Model):
    """What samples come to. `low_us` and `high_us` are the median's 99% confidence interval."""

    samples: int
    median_us: float
    low_us: float
    high_us: float
    mean_us: float
    min_us: float
    max_us: float
    deviation_us: float


class Timing(Model):
    timer: Timer = "cupti"
    gpu: str  # the GPU's UUID
    samples_us: list[PositiveFloat] = Field(min_length=1)
    host_us: float  # what a call costs the CPU; not part of the samples
    extra_bytes: int | None = None  # the most that a call holds beyond its inputs and outputs
    clocks_mhz: list[int] = []  # of the multiprocessors, in each round of samples
    sensors: Sensors = Sensors()
    doubts: list[TimingWarning] = []

    @property
    def median_us(self) -> float:
        return statistics.median(self.samples_us)

    @property
    def is_disturbed(self) -> bool:
        """Whether the GPU, and not the kernel, may have made it slow."""
        return "busy" in self.doubts or "throttled" in self.doubts


class Chip(Model):
    """As much of a GPU as compiling for it and counting its waves takes."""

    target: str  # such as sm_90 or gfx942
    processors: int  # multiprocessors; the rest is for one of them
    shared_bytes: int  # the most that a program can have
    threads: int = 2048
    registers: int = 65536
    programs: int = 32
    warp_size: int = 32


class Access(Model):
    """The instructions of one width by which one line of the kernel file reads or writes the GPU's memory."""

    kind: Direction
    bytes: int  # for each thread and instruction
    count: int  # in the code, not in a run: a loop's body counts once
    line: int | None


class Transfer(Model):
    """What one load or store of the kernel asks of one tensor in a whole call, estimated from a few programs."""

    kind: Direction
    line: int | None
    argument: str  # the kernel's name for the tensor
    tensor: int  # its storage's number, the same in all kernels of the call
    tensor_bytes: int
    origin: Literal["input", "earlier launch", "new"]  # new: the launcher made it, and no launch has had it yet
    bytes: int  # whether a cache serves them or not
    fetched_bytes: int  # the same in whole sectors
    block: int  # the elements that it takes at a time
    element_bytes: int
    sweep: int  # the same for all in one innermost loop of one launch, or outside its loops
    loop_line: int | None = None
    tma: bool = False


class Product(Model):
    line: int | None
    instruction: str | None  # mma, wgmma or tcgen05; None: it misses the tensor cores
    flops: int = 0  # in a whole call, estimated like a Transfer
    by_hand: bool = False  # no tl.dot, but a product of two broadcast blocks


class CompiledKernel(Model):
    """The fields after the first four are there for a workload that `benchmark` has described."""

    name: str
    registers: int
    spilled_bytes: int
    shared_bytes: int
    key: str | None = None  # of its Listing
    line: int | None = None  # where it begins in the kernel file
    launch_line: int | None = None  # where the file launches it, if that is one place
    grid: list[int] = []  # of its largest launch
    cluster: int = 1  # the thread blocks that make up a program: its num_ctas
    launches: int = 1  # in one call
    warps: int | None = None
    stages: int | None = None
    resident: int | None = None  # programs that fit on one multiprocessor at a time
    occupancy: float | None = None  # the share of its threads that those have
    accesses: list[Access] = []  # other than by TMA
    argument_bytes: int = 0  # of the largest tensor that its largest launch is given
    transfers: list[Transfer] = []  # empty if its addresses could not be followed
    products: list[Product] = []
    tma: bool = False
    compile_s: float | None = None  # when it entered Triton's cache
    autotuned: bool = False  # then another config may be the one that runs


class Traffic(Model):
    case: Case  # the workload, scaled down for the interpreter
    moved_bytes: int
    least_bytes: int
    launches: int
    compiled: list[CompiledKernel] = []  # for sm_90, at the workload's full size

    @property
    def ratio(self) -> float:
        return max(self.moved_bytes, 1) / max(self.least_bytes, 1)


class Work(Model):
    """The least that a workload asks of the hardware."""

    bytes: int
    flops: int
    memory_us: float
    arithmetic_us: float
    launch_us: float = 0.0
    result_bytes: int = 0  # of its outputs and gradients

    @property
    def floor_us(self) -> float:
        return max(self.memory_us, self.arithmetic_us, self.launch_us)

    @property
    def bound(self) -> Bound:
        floor_us = self.floor_us
        return "memory" if floor_us == self.memory_us else "arithmetic" if floor_us == self.arithmetic_us else "launch"
