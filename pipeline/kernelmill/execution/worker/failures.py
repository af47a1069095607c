"""Reduces an exception in a worker to a verdict, one line of cause, and the frames that its author wrote."""

import errno
import itertools
import linecache
import re
import signal
import subprocess
import traceback
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import triton
from triton.compiler.errors import CompilationError
from triton.runtime.errors import OutOfResources

from kernelmill.bundle import PACKAGE
from kernelmill.errors import KernelFault, MachineFault, OutOfTime
from kernelmill.execution.devices.base import Device
from kernelmill.execution.host import NEWEST_TRITON, release_of
from kernelmill.execution.process.imports import is_built_in
from kernelmill.execution.worker.messages import Error
from kernelmill.failures import Failure

# How Linux frees memory that a neighbour wanted, and how a scheduler or a user ends a job.
FROM_OUTSIDE = (signal.SIGKILL, signal.SIGTERM, signal.SIGINT, signal.SIGHUP)

_MACHINE_ERRORS = (errno.ENOSPC, errno.EDQUOT, errno.EIO, errno.EROFS)
_SIGNS = {
    "block-size": ("power of 2", "arange", "numel"),
    "out-of-resources": ("OutOfResources", "shared memory", "invalid argument"),
}
_LONGEST_REASON, _LONGEST_DETAIL = 400, 4000


def error_from(error: BaseException, file: Path, device: Device) -> Error:
    chain = list(_causes(error))
    root = chain[-1]
    stacks = [traceback.extract_tb(link.__traceback__) for link in chain]
    frames = [frame for stack in stacks for frame in stack if not is_built_in(frame.filename)]
    frames = [frame for frame in frames if (frame.filename, frame.name) != ("<string>", "__init__")]  # a dataclass's
    files = list(dict.fromkeys([*(Path(frame.filename) for frame in reversed(frames)), file]))
    source = _compiler_line(chain, files) or (f"{files[0].name}:{frames[-1].lineno}" if frames else None)
    trail = "".join(traceback.format_list(frames)).replace(f"{file.parent}/", "")[-_LONGEST_DETAIL:]

    for link in chain:
        full = isinstance(link, OSError) and link.errno in _MACHINE_ERRORS
        if full or isinstance(link, MachineFault) or device.is_crowded(link):
            return Error(detail=_headline(link))
    if _is_a_broken_hook(root):
        return Error(detail=f"a hook of kernelmill does not fit Triton {triton.__version__}: {_headline(root)}")
    known = root if isinstance(root, KernelFault) else device.explain(root)
    if isinstance(known, OutOfTime):
        return Error(detail=str(known), out_of_time=True)
    if known:
        return Error(failure=replace(known.failure, source=source), detail=trail)
    told = next((link for link in chain if isinstance(link, CompilationError) and link.src), root)
    # A TensorDescriptor checks its strides and its alignment on the host, as the launcher would.
    is_descriptors = any(frame.name == "__post_init__" and "triton" in frame.filename for frame in stacks[0][-1:])
    is_launchers_own = not chain[1:] and (is_descriptors or frames[-1:] == stacks[0][-1:])
    code = "refused" if is_launchers_own and isinstance(root, AssertionError | ValueError) else _code_of(root)
    facts: dict[str, Any] = {"input": root.name} if isinstance(root, ImportError) else {}
    facts |= {"got": root.required, "expected": root.limit} if isinstance(root, OutOfResources) else {}
    return Error(
        failure=Failure(code, _headline(root), source=source, **facts),
        detail=(trail + "".join(traceback.format_exception_only(told)))[-_LONGEST_DETAIL:],
        transient=_was_killed(root) or _was_killed(root.__context__),
    )


def _is_a_broken_hook(error: BaseException) -> bool:
    """Whether kernelmill's own code has looked for something that a new Triton no longer has."""
    if not isinstance(error, AttributeError) or release_of(triton.__version__) <= NEWEST_TRITON:
        return False
    owner = getattr(error.obj, "__module__", None) or getattr(error.obj, "__name__", "")
    is_ours = Path(traceback.extract_tb(error.__traceback__)[-1].filename).is_relative_to(PACKAGE)
    return is_ours and str(owner).startswith("triton")


def _code_of(error: BaseException) -> str:
    """Triton and CUDA raise the same few types for everything, so their words have to tell."""
    if isinstance(error, ModuleNotFoundError):
        return "missing-module"
    said = _headline(error)
    return next((code for code, signs in _SIGNS.items() if any(sign in said for sign in signs)), "crashed")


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


def _compiler_line(chain: list[BaseException], files: list[Path]) -> str | None:
    """Triton counts lines from the `def` of the function that it is compiling."""
    for link, file in itertools.product(reversed(chain), files):
        if isinstance(link, CompilationError) and link.src and hasattr(link.node, "lineno"):
            head, source = re.escape(link.src.splitlines()[0]), "".join(linecache.getlines(str(file)))
            if found := re.search(rf"^[ \t]*{head}", source, re.MULTILINE):
                return f"{file.name}:{source.count(chr(10), 0, found.start()) + int(link.node.lineno)}"
    return None
