"""What judge and worker say to each other. All of it is JSON: nothing is ever unpickled."""

from typing import Annotated, Any, Literal

import torch
from pydantic import Field, JsonValue, NonNegativeInt, PositiveFloat, TypeAdapter

from kernelmill.execution.devices.base import Condition
from kernelmill.execution.devices.instruments import Round
from kernelmill.execution.devices.storage import laid_over
from kernelmill.failures import Failure
from kernelmill.model import Model, Printable
from kernelmill.records.environment import MEMORY_GB, DeviceKind
from kernelmill.records.listing import Listing
from kernelmill.records.measurement import Chip, CompiledKernel, Precision, Timer
from kernelmill.records.survey import Glance
from kernelmill.records.tuning import Config

# Only a "call" is watched. It returns its results, as "reveal" does a timed call's; a "launch" just has to survive.
Action = Literal[
    "launch", "call", "warm", "rehearse", "glance", "reveal", "compile", "describe", "far_end", "find_backward"
]
Mode = Literal["launch", "compile", "sanitize", "far_end", "time"]  # only in "time" does triton.autotune use a clock
Container = Literal["single", "sequence", "none"]


def unpack(result: Any) -> tuple[Container, list[Any]]:
    for kind in tuple, list:
        if issubclass(type(result), kind):  # a subclass's own __iter__ could work after the clock has stopped
            return "sequence", list(kind.__iter__(result))
    return ("none", []) if result is None else ("single", [result])


class Slot(Model):
    """A tensor in shared memory. Its storage is the `size` bytes from `start`."""

    start: int
    size: int
    dtype: str
    shape: list[int]
    strides: list[int]
    offset: int = 0

    def shifted(self, by: int) -> "Slot":
        return self.model_copy(update={"start": self.start + by})

    def tensor_in(self, memory: torch.Tensor) -> torch.Tensor:
        own = memory[self.start : self.start + self.size]
        return laid_over(own, getattr(torch, self.dtype), self.offset, self.shape, self.strides)


class Argument(Model):
    name: str
    keyword: bool = False
    mutated: bool = False
    slot: Slot | None = None
    value: JsonValue = None  # with a slot that has no memory behind it: what to fill the tensor with


class Shared(Model):
    handle: str
    size: int


class Load(Model):
    do: Literal["prepare", "load", "offer", "finish_trace", "scratch", "warm_up"] = "load"
    device: DeviceKind
    timeout_s: float
    memory_gb: float = MEMORY_GB
    file: str
    source: bytes | None = None
    function: str = "solve"  # in `source`, or a dotted name
    torch_compile: bool = False
    tf32: bool = False
    mode: Mode = "launch"
    capability: int = 90  # that "compile" compiles for
    chip: Chip | None = None  # the same in full, or another GPU
    traced: bool = False
    timer: Timer = "cupti"
    allow_torch: list[str] | None = None  # None: torch may do the arithmetic, as it does in a baseline
    lenient: bool = False  # torch's arithmetic is reported, and is no fault
    environment: dict[str, str] = {}  # with "prepare", since a spare was started in an earlier one

    model_config = Model.model_config | {"ser_json_bytes": "base64", "val_json_bytes": "base64"}


class Invoke(Model):
    do: Action
    memory: Shared | None = None  # None: the tensors are left unwritten, for compiling
    arguments: list[Argument]
    condition: Condition = "plain"
    writes_may_collide: bool = False  # the reference's do, so that any order of them is right
    results: list[Slot] = []  # where to put what it returns
    number: int | None = None  # of the timed call to reveal
    config: int | None = None  # a place in the file's CONFIGS


class Values(Model):
    """One timed call's arguments. Each tensor's values wait `shift` bytes after its slot."""

    arguments: list[Argument]
    shift: int


class Series(Model):
    do: Literal["time"] = "time"
    memory: Shared
    calls: dict[int, Values]  # by number
    keep: list[int] = []  # the earlier calls that may still have to be revealed
    config: int | None = None


Order = Load | Invoke | Series
Request = TypeAdapter[Order](Annotated[Order, Field(discriminator="do")])


class Error(Model):
    """Why a request failed. With no `failure`, the kernel is not to blame."""

    failure: Failure | None = None
    detail: Printable = ""
    transient: bool = False
    out_of_time: bool = False


class Returned(Model):
    type: Printable
    dtype: str | None = None
    shape: list[NonNegativeInt] = []
    device: str | None = None


class Pace(Model):
    """Of calls made back to back."""

    host_us: float
    wall_s: PositiveFloat
    extra_bytes: int


class Reply(Model):
    notice: Literal["compiling", "compiled"] | None = None  # not the answer yet; the judge acknowledges "compiled"
    error: Error | None = None
    container: Container = "none"
    returned: list[Returned] = []
    moved_bytes: NonNegativeInt = 0
    launches: NonNegativeInt = 0
    kernels: list[str] = []  # the Triton kernels among them, each once
    turns: Annotated[int, Field(ge=1, le=4096)] = 1  # the calls that it takes for every autotune config to win once
    configs: Printable = ""  # those of a "next_config" call
    offered: list[Config] = []  # the file's CONFIGS
    untuned: Printable | None = None  # why it offers none
    arithmetic: list[str] = []  # what torch has done for it, where that is only reported
    scratch: list[str] = []  # the tensors that it keeps
    has_backward: bool = False
    precision: Precision = {}
    pace: Pace | None = None
    glance: Glance | None = None
    round: Round | None = None
    compiled: list[CompiledKernel] = []
    listings: dict[Annotated[str, Field(pattern=r"^[0-9a-f]+$")], Listing] = {}  # by the kernels' keys
    trace: bytes = b""

    model_config = Load.model_config
