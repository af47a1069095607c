"""Has a child process run the user's code, within limits. Imports no torch."""

import contextlib
import os
import signal
import subprocess
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path

from kernelmill.authoring.derive.messages import Answer, AsWorkload, Derived, FromExamples, FromProblem, Request
from kernelmill.bundle import module_command
from kernelmill.errors import UsageError
from kernelmill.execution.process.tree import die_with_parent

SECONDS = 180


def derive(job: FromExamples | FromProblem | AsWorkload, tick: Callable[[None], None] = lambda _: None) -> Derived:
    """Raises UsageError with the cause if the code fails, or cannot be put as a spec. `tick` is called each second."""
    with tempfile.TemporaryDirectory() as scratch, Path(scratch, "printed").open("w+", errors="replace") as printed:
        request, answer = Path(scratch, "request.json"), Path(scratch, "answer.json")
        request.write_text(Request(job=job).model_dump_json(by_alias=True))
        command = [*module_command(sys.executable, "kernelmill.authoring.derive.child"), str(request), str(answer)]
        with subprocess.Popen(
            command,
            cwd=scratch,
            env=os.environ | {"CUDA_VISIBLE_DEVICES": ""},
            stdin=subprocess.DEVNULL,
            stdout=printed,
            stderr=printed,
            start_new_session=True,
            preexec_fn=die_with_parent,
        ) as child:
            try:
                status = _wait(child, tick)
            finally:
                with contextlib.suppress(ProcessLookupError):
                    os.killpg(child.pid, signal.SIGKILL)
        if not answer.exists():
            printed.seek(0)
            ending = f"was killed by {signal.Signals(-status).name}" if status < 0 else f"exited with status {status}"
            raise UsageError(f"the code's process {ending}. {printed.read(2**20).strip()[-500:]}".strip())
        found = Answer.model_validate_json(answer.read_bytes())
    if not found.derived:
        raise UsageError(found.refusal)
    return found.derived


def _wait(child: subprocess.Popen[bytes], tick: Callable[[None], None]) -> int:
    for _ in range(SECONDS):
        with contextlib.suppress(subprocess.TimeoutExpired):
            return child.wait(1)
        tick(None)
    raise UsageError(f"the code did not finish in {SECONDS} s")
