"""Probes the device where the jobs run, proves that Triton works there, and measures its ceilings."""

import contextlib
from collections.abc import Callable, Iterator

import torch

from kernelmill.benchmark.ceilings import measure_ceilings
from kernelmill.engine.settings import Settings
from kernelmill.engine.tasks.hooks import check_hooks
from kernelmill.errors import KernelFault, MachineFault, UsageError
from kernelmill.execution.devices import open_device
from kernelmill.execution.devices.base import Condition, Device
from kernelmill.execution.devices.instruments import Lap
from kernelmill.execution.host import NEWEST_TRITON, find_gpu, label_of, release_of, why_not_shared
from kernelmill.execution.worker.handle import Worker
from kernelmill.execution.worker.messages import Action, Argument, Invoke, Load, Mode, Shared, Slot
from kernelmill.execution.worker.sanitizer import find_sanitizer
from kernelmill.records.environment import EnvironmentRecord
from kernelmill.records.measurement import Timer

_PROBE_TIMEOUT_S = 300
_PROBE = b"""
import triton
import triton.language as tl

@triton.jit
def probe(x_ptr, index):
    tl.store(x_ptr, tl.load(x_ptr + index))

def solve(x, index):
    probe[(1,)](x, index)
"""
_INSIDE, _OUTSIDE = 3, 5


def probe_environment(settings: Settings) -> EnvironmentRecord:
    if settings.kind == "cuda" and (gpu := find_gpu()) and (why := why_not_shared(gpu)):
        raise UsageError(why)
    device, label = open_device(settings.kind), settings.device
    platform = device.platform()
    if label.startswith("nvidia") and not f"{label_of(platform.name)}-".startswith(f"{label}-"):
        raise UsageError(
            f"device={label}, but the job runs on an {platform.name}: use device={label_of(platform.name)}"
        )
    # A missing C compiler or a broken driver must fail here, not pass for a crash of every kernel.
    modes: list[Mode] = ["launch"] if device.has_clock else ["launch", "compile"]
    for mode in modes:
        try:
            with _probe(device, mode) as read:
                read(_INSIDE)
        except KernelFault as fault:
            raise MachineFault(f"Triton cannot {mode} a trivial kernel here: {fault.reason}") from None
    ceilings, without_cupti = None, None
    timer: Timer = "cupti"
    if device.has_clock:
        with device.lock.exclusive():
            without_cupti = "timer=events" if settings.timer == "events" else _cupti_trouble(device)
            if without_cupti and settings.timer == "cupti":
                raise MachineFault(f"timer=cupti, but {without_cupti}")
            timer = "events" if without_cupti else "cupti"
            ceilings = measure_ceilings(device, timer)
    record = EnvironmentRecord(
        timeout_s=settings.timeout_s,
        memory_gb=settings.memory_gb,
        platform=platform,
        ceilings=ceilings,
        timer=timer,
        without_cupti=without_cupti,
        without_sanitizer=_sanitizer_trouble(device) if device.has_clock else "it needs a GPU",
    )
    if release_of(platform.triton) > NEWEST_TRITON:
        check_hooks(record)
    return record


def _cupti_trouble(device: Device) -> str | None:
    call = torch.ones(1, device=device.torch_device).neg_
    call()
    try:
        device.instruments.start_up("cupti")
        device.instruments.time("cupti", [Lap(call)])
    except (MachineFault, RuntimeError) as error:
        device.synchronize()  # raises if the device itself is at fault
        return str(error).splitlines()[0]
    return None


def _sanitizer_trouble(device: Device) -> str | None:
    """It is trusted only if it passes a good read and finds a bad one."""
    if not find_sanitizer():
        return "it is not installed"
    try:
        with _probe(device, "sanitize") as read:
            read(_INSIDE)
            try:
                read(_OUTSIDE)
            except KernelFault as fault:
                if fault.verdict == "wrong":
                    return None
    except (KernelFault, MachineFault) as error:
        return f"it does not work here: {str(error).splitlines()[0]}"
    return "it missed a planted fault here"


@contextlib.contextmanager
def _probe(device: Device, mode: Mode) -> Iterator[Callable[[int], object]]:
    """Gives a function that has a kernel read one element of a tensor of four."""
    with device.lock.shared():
        shared = Shared(handle=device.share(4096)[1], size=4096)
    x = Argument(name="x", slot=Slot(start=0, size=16, dtype="float32", shape=[4], strides=[1]))
    do: Action = "compile" if mode == "compile" else "launch"
    condition: Condition = "exact" if mode == "sanitize" else "plain"
    load = Load(device=device.kind, timeout_s=_PROBE_TIMEOUT_S, file="probe.py", source=_PROBE, mode=mode)
    with Worker(device, load) as worker:
        yield lambda index: worker.ask(
            Invoke(do=do, memory=shared, arguments=[x, Argument(name="index", value=index)], condition=condition)
        )
