"""A GPU for the tests of timing that have no GPU: Triton's interpreter, with a clock that counts bytes.

Everything above `Instruments` is the real thing. The JSON file that STAND_IN names says how the GPU behaves.
"""

import fcntl
import functools
import json
import os
import random
import sys
from dataclasses import replace
from pathlib import Path

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from kernelmill.benchmark import ceilings, sampling
from kernelmill.errors import MachineFault
from kernelmill.execution import devices
from kernelmill.execution.devices.instruments import Instruments, Round
from kernelmill.execution.devices.interpreter import InterpreterDevice, memory
from kernelmill.execution.worker import timed_calls
from kernelmill.records.measurement import Sensors

BYTES_PER_US, LAUNCH_US, EVENTS_US, USUAL_MHZ = 500, 1, 3, 1980


def setting(name, default):
    """A list gives one entry to each who asks, and then the default."""
    with Path(os.environ["STAND_IN"]).open("r+") as file:
        fcntl.flock(file, fcntl.LOCK_EX)
        settings = json.load(file)
        found = settings.get(name, default)
        if isinstance(found, list):
            found = found.pop(0) if found else default
            file.seek(0)
            json.dump(settings, file)
            file.truncate()
        return found


def note(**event):
    with Path(os.environ["STAND_IN"]).with_suffix(".jsonl").open("a") as file:
        file.write(json.dumps(event) + "\n")


class TorchBytes(TorchDispatchMode):
    moved = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        self.moved += sum(
            t.nbytes for t in tree_leaves((args[func._schema.is_mutable :], result)) if torch.is_tensor(t)
        )
        return result


class Counters(Instruments):
    def start_up(self, timer):
        pass

    def time(self, timer, laps, host_us=0):
        if timer == "cupti" and not setting("cupti", True):
            raise MachineFault("CUPTI gave 0 GPU records")
        file = Path(getattr(sys.modules.get("kernel"), "__file__", "reference.py")).stem
        mhz, noise, samples = setting("mhz", USUAL_MHZ), setting("noise", 0.002), []
        for lap in laps:
            lap.prepare()
            before = memory.moved_bytes
            if file == "reference":
                with TorchBytes() as counted, torch.compiler.set_stance("force_eager"):
                    result = lap.call()
                moved = counted.moved
            else:
                result = lap.call()
                moved = memory.moved_bytes - before
            lap.take(result)
            us = LAUNCH_US + EVENTS_US * (timer == "events") + moved / BYTES_PER_US * USUAL_MHZ / mhz
            samples.append(us * random.SystemRandom().lognormvariate(0, noise))
        note(timed=file, calls=len(laps), process=os.getpid(), card=StandInGpu().identity)
        return Round(samples_us=samples, clock_mhz=mhz)

    def extra_bytes(self, call):
        call()
        return 0

    def sensors(self):
        power_w, throttling = setting("power_w", 100), setting("throttling", "").split()
        return Sensors(highest_mhz=USUAL_MHZ, memory_mhz=2619, power_w=power_w, throttling=throttling)

    def seems_busy(self):
        return setting("busy", False)

    stays_busy = seems_busy


class StandInGpu(InterpreterDevice):
    kind, has_clock, model = "cuda", True, "NVIDIA Stand-in"
    instruments = Counters()

    @property
    def budget(self):
        elements = setting("elements", InterpreterDevice.budget.elements)  # that its memory has room for
        return replace(InterpreterDevice.budget, elements=elements, chunked_bytes=2**20, timed_bytes=2**22)

    @property
    def identity(self):
        visible = os.environ.get("CUDA_VISIBLE_DEVICES", "0")
        return f"GPU-{visible.removeprefix('GPU-')}"

    def host_kernels(self, timeout_s):
        super().host_kernels(timeout_s)
        note(hosted=self.identity)


def install(assign):
    assign(devices, "CudaDevice", StandInGpu)
    assign(ceilings, "_MATMULS", dict.fromkeys(ceilings._MATMULS, 32))
    assign(ceilings, "_NARROW_MATMULS", dict.fromkeys(ceilings._NARROW_MATMULS, 32))
    assign(sampling, "SAMPLING_S", 600)  # the interpreter's pace is not the GPU's
    assign(timed_calls, "_WARM_UP_S", 600)
    assign(torch, "compile", functools.partial(trace_only, torch.compile))


def trace_only(compile, function, **options):
    """Dynamo without Inductor, which would take minutes on a CPU."""
    torch.cuda.is_available = lambda: False
    return compile(function, backend="eager", **options)
