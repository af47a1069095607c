"""The most that the GPU delivers, and from that the least time that a workload can take."""

import contextlib
import functools
import statistics
from collections.abc import Callable

import torch

from kernelmill.benchmark.sampling import FEWEST_SAMPLES
from kernelmill.execution.devices.base import Device
from kernelmill.execution.devices.instruments import Lap
from kernelmill.records.environment import Ceilings
from kernelmill.records.measurement import Timer, Work

_COPY_BYTES = 2**30
_MATMULS = {"bfloat16": 8192, "float16": 8192, "tf32": 4096, "float32": 4096, "float64": 2048}
_NARROW_MATMULS = {"float8_e4m3fn": 8192, "int8": 8192}  # which not every GPU has
_WARM_UP_CALLS = 3


def measure_ceilings(device: Device, timer: Timer) -> Ceilings:
    def samples_us(call: Callable[[], object]) -> list[float]:
        for _ in range(_WARM_UP_CALLS):
            call()
        return device.instruments.time(timer, [Lap(call)] * FEWEST_SAMPLES).samples_us

    def matrix_rate(arithmetic: str, size: int) -> float:
        return 2 * size**3 / min(samples_us(_matmul(arithmetic, size, device.torch_device))) * 1e6

    source = torch.rand(int(min(_COPY_BYTES, device.budget.chunked_bytes / 4)) // 4, device=device.torch_device)
    copy_us = statistics.median(samples_us(functools.partial(torch.empty_like(source).copy_, source)))
    read_us = statistics.median(samples_us(source.sum))
    rates = {}
    for name, size in _MATMULS.items():
        torch.set_float32_matmul_precision("high" if name == "tf32" else "highest")
        rates[name] = matrix_rate(name, size)
    torch.set_float32_matmul_precision("highest")
    for name, size in _NARROW_MATMULS.items():
        with contextlib.suppress(RuntimeError, ValueError):
            rates[name] = matrix_rate(name, size)
    return Ceilings(
        bytes_per_s=2 * source.nbytes / copy_us * 1e6,
        read_bytes_per_s=source.nbytes / read_us * 1e6,
        flops_per_s=rates,
        launch_us=statistics.median(samples_us(source[:1].neg_)),
    )


def work_of(moved_bytes: int, flops: int, arithmetic: str, ceilings: Ceilings) -> Work:
    """`arithmetic` is a dtype's name or "tf32". One with no measured rate is not bounded by it."""
    rate = ceilings.flops_per_s.get(arithmetic)
    return Work(
        bytes=moved_bytes,
        flops=flops,
        memory_us=moved_bytes / ceilings.bytes_per_s * 1e6,
        arithmetic_us=flops / rate * 1e6 if rate else 0.0,
        launch_us=ceilings.launch_us,
    )


def _matmul(arithmetic: str, size: int, device: str) -> Callable[[], object]:
    dtype = torch.float32 if arithmetic == "tf32" else getattr(torch, arithmetic)
    a, b = torch.randn(2, size, size, device=device)  # zeros would draw less power, and run faster
    if dtype == torch.int8:
        return functools.partial(torch._int_mm, (30 * a).to(dtype), (30 * b).to(dtype).T)
    a, b = a.to(dtype), b.to(dtype)
    if dtype.itemsize == 1:
        one = torch.ones((), device=device)
        return functools.partial(torch._scaled_mm, a, b.T, one, one, out_dtype=torch.bfloat16)
    return functools.partial(torch.matmul, a, b)
