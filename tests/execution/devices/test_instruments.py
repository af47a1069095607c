import subprocess
import sys
from types import SimpleNamespace

import pynvml
import pytest
import torch

from kernelmill.execution.devices.cuda import CudaDevice, instruments
from kernelmill.execution.devices.cuda.instruments import CudaInstruments
from kernelmill.execution.devices.instruments import Lap
from kernelmill.records.measurement import Sensors

NEIGHBOUR = """
import time, torch
x, end = torch.ones(2**28, device="cuda").neg_(), time.monotonic() + 60
print(flush=True)
while time.monotonic() < end:
    for _ in range(50):
        x.neg_()
    torch.cuda.synchronize()
"""


def unsupported(*_):
    raise pynvml.NVMLError(pynvml.NVML_ERROR_NOT_SUPPORTED)


@pytest.fixture
def nvml(monkeypatch):
    def answer(**functions):
        for name, function in functions.items():
            monkeypatch.setattr(pynvml, f"nvml{name}", function)
        return CudaInstruments("GPU-0")

    monkeypatch.setattr(instruments, "_UTILISATION_S", 0.5)
    answer(Init=lambda: None, DeviceGetHandleByUUID=lambda uuid: uuid)
    return answer


def test_what_the_driver_does_not_know_is_left_out(nvml):
    card = nvml(
        DeviceGetPowerUsage=lambda _: 698_700,
        DeviceGetCurrentClocksEventReasons=lambda _: (
            pynvml.nvmlClocksEventReasonSwPowerCap
            | pynvml.nvmlClocksEventReasonHwThermalSlowdown
            | pynvml.nvmlClocksEventReasonGpuIdle
        ),
        DeviceGetClockInfo=lambda _, clock: {pynvml.NVML_CLOCK_MEM: 2619}[clock],
        DeviceGetMaxClockInfo=lambda _, clock: {pynvml.NVML_CLOCK_SM: 1980}[clock],
        DeviceGetTemperature=unsupported,
    )
    assert card.sensors() == Sensors(highest_mhz=1980, memory_mhz=2619, power_w=699, throttling=["heat", "power cap"])
    assert nvml(Init=unsupported).sensors() == Sensors()


@pytest.mark.parametrize(("percents", "busy"), [([90, 40, 0], False), ([90] * 99, True)])
def test_our_own_work_is_given_time_to_fade_from_the_utilisation(nvml, percents, busy):
    readings = iter(percents)
    assert nvml(DeviceGetUtilizationRates=lambda _: SimpleNamespace(gpu=next(readings))).stays_busy() == busy


@pytest.mark.parametrize(("ping_s", "busy"), [(2e-5, False), (2e-3, True)])
def test_without_nvml_the_pings_decide(nvml, monkeypatch, ping_s, busy):
    monkeypatch.setattr(instruments, "_ping_s", lambda: ping_s)
    assert nvml(Init=unsupported).stays_busy() == busy


@pytest.fixture
def card():
    device = CudaDevice()
    with device.lock.exclusive():
        yield device.instruments


@pytest.mark.gpu
def test_another_program_on_the_card_is_noticed(card):
    assert not (card.seems_busy() and card.stays_busy())
    with subprocess.Popen([sys.executable, "-c", NEIGHBOUR], stdout=subprocess.PIPE) as neighbour:
        try:
            neighbour.stdout.readline()
            assert card.seems_busy() and card.stays_busy()
        finally:
            neighbour.kill()


@pytest.mark.gpu
def test_scratch_memory_counts_and_the_result_does_not(card):
    x = torch.ones(2**20, device="cuda")
    assert (card.extra_bytes(x.neg), card.extra_bytes(lambda: x.neg().neg())) == (0, x.nbytes)


@pytest.mark.gpu
def test_the_clock_from_the_spin_is_one_that_the_card_has(card):
    call = torch.ones(1, device="cuda").neg_
    highest = card.sensors().highest_mhz
    assert 0.1 * highest < card.time("cupti", [Lap(call)] * 9).clock_mhz < 1.02 * highest
    assert card.sensors().power_w > 0
