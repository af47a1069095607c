"""Runs a worker under compute-sanitizer, and reads what that finds."""

import os
import re
import sys
from multiprocessing.connection import Connection

from kernelmill.bundle import module_command
from kernelmill.errors import KernelFault
from kernelmill.execution.cuda_cpp import find_in_toolkit

_FINDING = re.compile(r"Invalid __\w+__ (read|write|atomic) of size \d+ bytes\s+=+\s+at (.*)")


def find_sanitizer() -> str | None:
    return find_in_toolkit("compute-sanitizer")


def become_sanitized(channel: Connection) -> None:
    """Replaces a child of the fork server, since the tool has to start the process that it checks."""
    os.dup2(channel.fileno(), 0)
    tool = [str(find_sanitizer()), "--print-limit=1", "--show-backtrace=no", "--report-api-errors=no", "--padding=4096"]
    tool.append("--launch-timeout=0")  # it may be started long before its first use of the GPU
    # With torch's cache, every tensor would lie inside one large allocation.
    environment = os.environ | {"PYTORCH_NO_CUDA_MEMORY_CACHING": "1"}
    os.execve(tool[0], [*tool, *module_command(sys.executable, "kernelmill.execution.worker.main")], environment)


def finding_in(printed: str) -> KernelFault | None:
    found = _FINDING.search(printed)
    if not found:
        return None
    line = re.search(r" in (?:.*/)?([^/]+:\d+)\s*$", found[2])
    verb = {"read": "reads", "write": "writes", "atomic": "updates"}[found[1]]
    report = "\n".join(text for text in printed.splitlines() if text.startswith("=========") and text.strip("= "))
    return KernelFault(
        "out-of-bounds", f"{verb} memory that is not its own, says compute-sanitizer", report, source=line and line[1]
    )
