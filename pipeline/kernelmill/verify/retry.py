"""Tells a kernel's fault from the machine's, by trying again."""

import shutil
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

from triton import knobs

from kernelmill.errors import KernelFault, MachineFault
from kernelmill.execution.process.address import private_folder
from kernelmill.verify.harness import Harness

Value = TypeVar("Value")

_LEAST_FREE = 2**24


def retrying_alone(harness: Harness, work: Callable[[], Value]) -> Value:
    """Repeats, with the device to itself, work that failed in a way that a busy machine could explain."""
    try:
        return work()
    except KernelFault as fault:
        with harness.device.lock.shared():
            harness.device.synchronize()  # raises if the device itself is gone, and then there is no verdict
        if fault.verdict == "crashed":
            _demand_room()
        if not fault.transient:
            raise
        print(f"{fault.reason}; trying once more, alone")
    with harness.device.lock.exclusive():
        return work()


def _demand_room() -> None:
    """A compiler that runs out of disk fails in words of its own, like one that refuses the kernel."""
    for folder in Path(knobs.cache.dir), Path(tempfile.gettempdir()), private_folder():
        if folder.exists() and shutil.disk_usage(folder).free < _LEAST_FREE:
            raise MachineFault(f"No space left on the disk of {folder}")
