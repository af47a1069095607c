"""What an engine is set up for."""

from typing import Literal

from kernelmill.model import Model
from kernelmill.records.environment import MEMORY_GB, DeviceKind
from kernelmill.records.measurement import Timer

TimerChoice = Literal["auto", Timer]
THRESHOLD_PERCENT = 5.0


class Settings(Model):
    device: str
    kind: DeviceKind
    timeout_s: float
    memory_gb: float = MEMORY_GB
    seed: int | None = None
    timer: TimerChoice = "auto"
    night: str | None = None
    threshold_percent: float = THRESHOLD_PERCENT
    in_image: bool = False
    machine: str = ""  # a hash of the hardware and the software
    key: str  # of all that results depend on outside specs/

    @property
    def reference_timeout_s(self) -> float:
        """For one import or call of the spec's own code, which also has to run in float64."""
        return max(4 * self.timeout_s, 20)
