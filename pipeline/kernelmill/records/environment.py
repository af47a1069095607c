"""Where the jobs run."""

from typing import Literal

from kernelmill.model import Model
from kernelmill.records.base import Record
from kernelmill.records.measurement import Timer

DeviceKind = Literal["cuda", "interpreter"]

MEMORY_GB = 8.0  # of the host, for one worker


class Platform(Model):
    kind: DeviceKind
    name: str
    capability: str | None = None
    driver: str | None = None
    cuda: str | None = None
    python: str
    torch: str
    triton: str
    container: str | None = None


class Ceilings(Model):
    """The measured rates that floors are worked out from."""

    bytes_per_s: float  # of a copy, counting both ways
    read_bytes_per_s: float | None = None
    flops_per_s: dict[str, float]  # by dtype, and "tf32"
    launch_us: float = 0.0  # a kernel that does next to nothing


class EnvironmentRecord(Record):
    timeout_s: float
    memory_gb: float = MEMORY_GB
    platform: Platform
    ceilings: Ceilings | None = None
    timer: Timer = "cupti"
    without_cupti: str | None = None  # why the timer is another
    without_sanitizer: str | None = None  # why compute-sanitizer is not used; None if it is
