"""The worker's side of timing: each call gets new values at the same addresses, and its result is put by."""

import functools
import statistics
import time
from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import Any

import torch

from kernelmill.execution.devices.base import Device, Tensors
from kernelmill.execution.devices.instruments import Lap, Round
from kernelmill.execution.worker.messages import Pace, unpack
from kernelmill.execution.worker.results import copy_of
from kernelmill.records.measurement import Timer
from kernelmill.records.survey import Glance

_WARM_UP_CALLS, _WARM_UP_S = 9, 0.1
_GLANCE_S, _GLANCE_CALLS, _GLANCES = 0.001, 40, 3
_SLOW_S = 0.003


@dataclass(frozen=True)
class TimedCall:
    number: int
    call: Callable[[], Any]
    inputs: Tensors  # those that the call is bound to
    values: Tensors  # to be copied into them
    mutated: Collection[str]


class Prepared:
    """A baseline that takes its inputs in a form of its own, such as packed weights. Making that form is not timed."""

    def __init__(self, function: Callable[..., Any], prepare: Callable[[], Any]) -> None:
        self._function, self._prepare = function, prepare
        self._arguments: Any = None

    def prepare(self) -> None:
        self._arguments = self._prepare()

    def drop(self) -> None:
        self._arguments = None

    def __call__(self) -> Any:
        if self._arguments is None:
            self.prepare()
        return self._function(*self._arguments)


class TimedCalls:
    def __init__(self, device: Device, timer: Timer) -> None:
        self._device, self._timer = device, timer
        self._host_us = 0.0
        self._result_bytes: list[int] = []
        self._room: list[Any] = []
        self._put_by: dict[int, tuple[Any, Tensors]] = {}

    def rehearse(self, call: Callable[[], Any], mutated: Tensors) -> Pace:
        """Begins a workload. Calls back to back, as a model would."""
        restore = functools.partial(_fill, mutated, {name: torch.clone(tensor) for name, tensor in mutated.items()})
        self._put_by.clear()
        self._device.release_memory()
        self._result_bytes = [t.nbytes for t in (*unpack(call())[1], *mutated.values()) if type(t) is torch.Tensor]
        restore()
        extra_bytes = self._device.instruments.extra_bytes(call)
        self._device.synchronize()
        began, host_s = time.perf_counter(), list[float]()
        while len(host_s) < _WARM_UP_CALLS and sum(host_s) < _WARM_UP_S:
            restore()
            before = time.perf_counter()
            call()
            host_s.append(time.perf_counter() - before)
        restore()
        self._device.synchronize()
        self._host_us = round(statistics.median(host_s) * 1e6, 1)
        return Pace(host_us=self._host_us, wall_s=(time.perf_counter() - began) / len(host_s), extra_bytes=extra_bytes)

    def glance(self, call: Callable[[], Any]) -> Glance:
        """In a few milliseconds, and with nothing judged. A disturbance only adds time, so the least of each counts."""

        def each_of(count: int) -> float:
            self._device.synchronize()
            began = time.perf_counter()
            for _ in range(count):
                call()
            self._device.synchronize()
            return (time.perf_counter() - began) / count

        each_of(2)  # an exported op has settled by its third call
        if (once := each_of(1)) > _SLOW_S:
            once = min(once, each_of(1))
        count = max(min(int(_GLANCE_S / once), _GLANCE_CALLS), 2)
        wall_us = 1e6 * (once if once > _SLOW_S else min(each_of(count) for _ in range(_GLANCES)))
        laps = [Lap(call)] * (1 if once > _SLOW_S else _GLANCES)
        gpu_us = min(self._device.instruments.time("events", laps, min(wall_us, 250)).samples_us)
        return Glance(wall_us=round(wall_us, 2), gpu_us=round(gpu_us, 2))

    def time(self, calls: list[TimedCall], keep: Collection[int]) -> Round:
        """Of earlier calls' results, only those in `keep` remain."""
        self._put_by = {number: found for number, found in self._put_by.items() if number in keep}
        # Else a copy would take a block that the next call needs, which would wait for cudaMalloc between its launches.
        where = self._device.torch_device
        self._room = [[torch.empty(n, dtype=torch.uint8, device=where) for n in self._result_bytes] for _ in calls]
        laps = [Lap(call.call, functools.partial(_ready, call), functools.partial(self._take, call)) for call in calls]
        return self._device.instruments.time(self._timer, laps, self._host_us)

    def result_of(self, number: int, inputs: Tensors) -> Any:
        """Also leaves in `inputs` what that call left in those that the op changes."""
        result, changed = self._put_by[number]
        _fill({name: inputs[name] for name in changed}, changed)
        return result

    def _take(self, call: TimedCall, result: Any) -> None:
        del self._room[-1:]
        self._put_by[call.number] = copy_of(result), {name: torch.clone(call.inputs[name]) for name in call.mutated}
        if isinstance(call.call, Prepared):
            call.call.drop()


def _ready(call: TimedCall) -> None:
    _fill(call.inputs, call.values)
    if isinstance(call.call, Prepared):
        call.call.prepare()


def _fill(inputs: Tensors, values: Tensors) -> None:
    for name, tensor in inputs.items():
        tensor.copy_(values[name])
