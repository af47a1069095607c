"""What a device with a clock can measure."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from pydantic import PositiveFloat

from kernelmill.model import Model
from kernelmill.records.measurement import Sensors, Timer


@dataclass(frozen=True)
class Lap:
    """One timed call, with what comes before and after it off the clock."""

    call: Callable[[], Any]
    prepare: Callable[[], object] = lambda: None
    take: Callable[[Any], object] = lambda result: None


class Round(Model):
    """The times of some laps, taken in one go."""

    samples_us: list[PositiveFloat]
    clock_mhz: PositiveFloat


class Instruments(ABC):
    """Their user holds the device's lock exclusively, except for `start_up`."""

    @abstractmethod
    def start_up(self, timer: Timer) -> None:
        """Pays what a timer's first use in a process costs."""

    @abstractmethod
    def time(self, timer: Timer, laps: Sequence[Lap], host_us: float = 0) -> Round:
        """Each with a cold cache. `host_us` is how long the host takes to queue one."""

    @abstractmethod
    def extra_bytes(self, call: Callable[[], object]) -> int:
        """The most memory that a call holds at once, beyond what is still held when it has returned."""

    @abstractmethod
    def sensors(self) -> Sensors: ...

    @abstractmethod
    def seems_busy(self) -> bool:
        """Whether another program may be at work on the device. Takes milliseconds."""

    @abstractmethod
    def stays_busy(self) -> bool:
        """Waits a moment for the device to fall idle."""
