"""Reduces an exception in a worker to a verdict, one line of cause, and the frames that its author wrote."""

import errno
import re
import signal
import subprocess
import traceback
from collections.abc import Iterator
from pathlib import Path

from triton.compiler.errors import CompilationError

from kernelmill.errors import KernelFault, MachineFault, OutOfTime
from kernelmill.execution.devices.base import Device
from kernelmill.execution.worker.messages import Failure

# How Linux frees memory that a neighbour wanted, and how a scheduler or a user ends a job.
FROM_OUTSIDE = (signal.SIGKILL, signal.SIGTERM, signal.SIGINT, signal.SIGHUP)

_MACHINE_ERRORS = (errno.ENOSPC, errno.EDQUOT, errno.EIO, errno.EROFS)
_LONGEST_REASON, _LONGEST_DETAIL = 400, 4000


def failure_from(error: BaseException, file: Path, device: Device) -> Failure:
    chain = list(_causes(error))
    root = chain[-1]
    frames = [
        frame for link in chain for frame in traceback.extract_tb(link.__traceback__) if frame.filename == str(file)
    ]
    line = _compiler_line(chain, file) or (frames[-1].lineno if frames else None)
    where = f" ({file.name}:{line})" if line else ""
    trail = "".join(traceback.format_list(frames)).replace(f"{file.parent}/", "")[-_LONGEST_DETAIL:]

    for link in chain:
        full = isinstance(link, OSError) and link.errno in _MACHINE_ERRORS
        if full or isinstance(link, MachineFault) or device.is_crowded(link):
            return Failure(verdict="machine", reason=_headline(link))
    known = root if isinstance(root, KernelFault) else device.explain(root)
    if isinstance(known, OutOfTime):
        return Failure(verdict="out of time", reason=str(known))
    if known:
        return Failure(verdict=known.verdict, reason=known.reason + where, detail=trail, symptom=known.symptom)
    told = next((link for link in chain if isinstance(link, CompilationError) and link.src), root)
    detail = trail + "".join(traceback.format_exception_only(told))
    transient = _was_killed(root) or _was_killed(root.__context__)
    return Failure(
        verdict="crashed", reason=_headline(root) + where, detail=detail[-_LONGEST_DETAIL:], transient=transient
    )


def _was_killed(error: BaseException | None) -> bool:
    """Whether it tells of a program, such as ptxas, that was ended from outside."""
    return isinstance(error, subprocess.CalledProcessError) and -error.returncode in FROM_OUTSIDE


def _causes(error: BaseException | None) -> Iterator[BaseException]:
    while error:
        yield error
        error = error.__cause__


def _headline(error: BaseException) -> str:
    if isinstance(error, SystemExit):
        return f"called sys.exit({error.code!r})"
    text = (error.error_message or "") if isinstance(error, CompilationError) else str(error)
    first = next((line.strip() for line in text.splitlines() if line.strip()), "")
    return f"{type(error).__name__}: {first}".removesuffix(": ")[:_LONGEST_REASON]


def _compiler_line(chain: list[BaseException], file: Path) -> int | None:
    """Triton counts lines from the `def` of the function that it is compiling."""
    for link in reversed(chain):
        if isinstance(link, CompilationError) and link.src and hasattr(link.node, "lineno"):
            head = re.escape(link.src.splitlines()[0])
            source = file.read_text(errors="replace")
            if found := re.search(rf"^[ \t]*{head}", source, re.MULTILINE):
                return source.count("\n", 0, found.start()) + int(link.node.lineno)
    return None
