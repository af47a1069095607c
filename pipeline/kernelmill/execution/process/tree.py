"""Limits on a process and all that it starts, wherever those move."""

import contextlib
import ctypes
import re
import resource
import signal
import time
from collections.abc import Container
from pathlib import Path

import psutil

from kernelmill.execution.process.supervisor import SERVER

_PR_SET_PDEATHSIG, _PR_SET_CHILD_SUBREAPER = 1, 36
_LARGEST_FILE = 2**30
_CENSUS_S = 0.5  # finding descendants means reading about every process of the host
_ASLEEP_S, _STIRRING_S = 2.0, 0.05  # so long with less CPU time than this
_OWN_MEMORY = re.compile(rb"^(?:RssAnon|RssShmem):\s+(\d+) kB", re.MULTILINE)


def die_with_parent() -> None:
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)


def adopt_orphans() -> None:
    """A descendant whose parent has ended becomes this process's child, even from a session of its own."""
    ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1)


def children() -> list[psutil.Process]:
    return psutil.Process().children()


def kill_strays(known: Container[int]) -> None:
    """Kills the adopted children. Any of theirs that slip through are adopted in turn."""
    for child in children():
        with contextlib.suppress(psutil.Error):
            # A judge may have started a server that is meant to stay.
            if child.pid not in known and SERVER not in child.cmdline():
                for process in child, *child.children(recursive=True):
                    process.kill()


def confine() -> None:
    """Keeps this process from filling a disk, and makes it the first to go when the host runs out of memory."""
    for kind, most in (resource.RLIMIT_CORE, 0), (resource.RLIMIT_FSIZE, _LARGEST_FILE):
        present = resource.getrlimit(kind)[0]
        limit = most if present == resource.RLIM_INFINITY else min(most, present)
        resource.setrlimit(kind, (limit, limit))
    with contextlib.suppress(OSError):
        Path("/proc/self/oom_score_adj").write_text("1000")


class MemoryGauge:
    """A limit on address space would not do: CUDA reserves terabytes of it."""

    def __init__(self, pid: int) -> None:
        self._pid = pid
        self._descendants: list[int] = []
        self._counted = time.monotonic()

    def read(self) -> int:
        """The bytes that the process and its descendants hold, less the files that they have mapped."""
        if time.monotonic() - self._counted > _CENSUS_S:
            with contextlib.suppress(psutil.Error):
                self._descendants = [child.pid for child in psutil.Process(self._pid).children(recursive=True)]
            self._counted = time.monotonic()
        total = 0
        for pid in self._pid, *self._descendants:
            with contextlib.suppress(OSError):
                total += sum(map(int, _OWN_MEMORY.findall(Path(f"/proc/{pid}/status").read_bytes())))
        return total * 1024


class SleepGauge:
    """A process that waits for a GPU spins, so one that uses no CPU time has nothing running there."""

    def __init__(self, pid: int) -> None:
        self._pid, self._used, self._since = pid, 0.0, time.monotonic()

    def is_asleep(self) -> bool:
        with contextlib.suppress(psutil.Error):
            if (used := sum(psutil.Process(self._pid).cpu_times()[:2])) > self._used + _STIRRING_S:
                self._used, self._since = used, time.monotonic()
        return time.monotonic() - self._since > _ASLEEP_S
