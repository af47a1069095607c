"""A GPU's timers, and what NVML knows of its state."""

import time
from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any

import pynvml
import torch

from kernelmill.execution.devices.cuda import timers
from kernelmill.execution.devices.cuda.conditions import CYCLES_PER_S
from kernelmill.execution.devices.instruments import Instruments, Lap, Round
from kernelmill.records.measurement import Sensors, Timer

_THROTTLES = {0x04: "power cap", 0x08: "hardware slowdown", 0x20: "heat", 0x40: "heat", 0x80: "power brake"}
# Programs take turns on a GPU in slices of a millisecond or more. An idle one answers in tens of microseconds.
_PINGS, _SLOW_PINGS, _SLOW_PING_S = 12, 4, 500e-6
_UTILISATION_S = 1.2  # NVML averages over up to a second, in which our own work still counts


class CudaInstruments(Instruments):
    def __init__(self, uuid: str) -> None:
        self._uuid = uuid

    def start_up(self, timer: Timer) -> None:
        if timer == "cupti":
            timers.start_profiler()

    def time(self, timer: Timer, laps: Sequence[Lap], host_us: float = 0) -> Round:
        lead_cycles = int((300 + 4 * min(host_us, 5000)) / 1e6 * CYCLES_PER_S)
        return (timers.by_cupti if timer == "cupti" else timers.by_events)(laps, lead_cycles)

    def extra_bytes(self, call: Callable[[], object]) -> int:
        torch.cuda.reset_peak_memory_stats()
        _held = call()
        return torch.cuda.max_memory_allocated() - torch.cuda.memory_allocated()

    def sensors(self) -> Sensors:
        milliwatts = self._ask(pynvml.nvmlDeviceGetPowerUsage)
        reasons = self._ask(pynvml.nvmlDeviceGetCurrentClocksEventReasons) or 0
        return Sensors(
            highest_mhz=self._ask(pynvml.nvmlDeviceGetMaxClockInfo, pynvml.NVML_CLOCK_SM),
            memory_mhz=self._ask(pynvml.nvmlDeviceGetClockInfo, pynvml.NVML_CLOCK_MEM),
            power_w=milliwatts and round(milliwatts / 1000),
            temperature_c=self._ask(pynvml.nvmlDeviceGetTemperature, pynvml.NVML_TEMPERATURE_GPU),
            throttling=sorted({name for bit, name in _THROTTLES.items() if reasons & bit}),
        )

    def seems_busy(self) -> bool:
        return sum(_ping_s() > _SLOW_PING_S for _ in range(_PINGS)) >= _SLOW_PINGS

    def stays_busy(self) -> bool:
        deadline = time.monotonic() + _UTILISATION_S
        while time.monotonic() < deadline:
            rates = self._ask(pynvml.nvmlDeviceGetUtilizationRates)
            if (rates.gpu == 0) if rates is not None else not self.seems_busy():
                return False
            time.sleep(0.05)
        return True

    @cached_property
    def _handle(self) -> Any:
        try:
            pynvml.nvmlInit()
            return pynvml.nvmlDeviceGetHandleByUUID(self._uuid)
        except pynvml.NVMLError:
            return None

    def _ask(self, query: Callable[..., Any], *arguments: int) -> Any:
        """None where there is no NVML, or it does not know."""
        try:
            return None if self._handle is None else query(self._handle, *arguments)
        except pynvml.NVMLError:
            return None


def _ping_s() -> float:
    time.sleep(0.0003)  # gives the turn away, if anyone wants it
    started = time.perf_counter()
    torch.cuda._sleep(1)
    torch.cuda.synchronize()
    return time.perf_counter() - started
