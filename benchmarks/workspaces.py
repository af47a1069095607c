"""Scratch workspaces for the benchmarks, and runs in them."""

import os
import shutil
import subprocess
import sys
import time
from collections.abc import Container, Iterable
from pathlib import Path

from kernelmill.bundle import module_command
from kernelmill.records.summary import Summary
from kernelmill.spec.loader import SPECS

_PROGRAM = module_command(sys.executable, "kernelmill.__main__")
COMMAND = [*_PROGRAM, "run"]


def with_ops(folder: Path, ops: Iterable[str]) -> Path:
    """A workspace with those ops of the one that is the working directory."""
    for op in ops:
        shutil.copytree(SPECS / op, folder / SPECS / op)
    return folder


def run(workspace: Path, *flags: str) -> tuple[float, float]:
    return kernelmill(workspace, "run", *flags)


def kernelmill(workspace: Path, *words: str, statuses: Container[int] = (0,)) -> tuple[float, float]:
    """The seconds that it took, and the most megabytes that one of its processes held."""
    started = time.monotonic()
    with (workspace / "output.txt").open("w") as output:
        process = subprocess.Popen([*_PROGRAM, *words], cwd=workspace, stdout=output, stderr=output)
        _, status, usage = os.wait4(process.pid, 0)
    if os.waitstatus_to_exitcode(status) not in statuses:
        sys.exit((workspace / "output.txt").read_text())
    return time.monotonic() - started, usage.ru_maxrss / 1024


def summary_of(workspace: Path) -> Summary:
    (path,) = workspace.glob("reports/*/summary.json")
    return Summary.read(path)


def platform_of(summary: Summary) -> str:
    assert summary.platform
    platform = summary.platform
    return f"{platform.name}, torch {platform.torch}, Triton {platform.triton}, {len(os.sched_getaffinity(0))} cores"
