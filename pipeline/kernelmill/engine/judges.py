"""The engine's end of a request: takes an idle judge or starts one, waits for its answer, and leaves it idle again.

An idle judge listens on a socket of its own. Whoever holds its connection to the fork server decides how long it
lives, so that connection is handed to the judge while it waits, and from there to its next client.
"""

import contextlib
import os
import pickle
import re
import tempfile
from collections.abc import Callable, Mapping
from multiprocessing.connection import wait
from pathlib import Path
from typing import Any

from kernelmill.engine.values import Answer, Request
from kernelmill.errors import KernelmillError, MachineFault, ReferenceTimeout
from kernelmill.execution.process import watchdog
from kernelmill.execution.process.address import private_folder
from kernelmill.execution.process.client import Child, environment_for, server_for
from kernelmill.spec.loader import SPECS, spec_path
from kernelmill.spec.model import REFERENCE_FILE

_TICK_S = 0.2


def ask_judge(
    request: Request, variables: Mapping[str, str], log: Path | None, tick: Callable[[], None]
) -> Answer[Any]:
    server, kind = server_for(variables), "stocked" if request.keeps_spares else "idle"
    with contextlib.ExitStack() as stack:
        output = stack.enter_context(log.open("ab") if log else tempfile.NamedTemporaryFile(dir=private_folder()))  # noqa: SIM115
        judge = _idle_judge(server, kind) or Child(
            "kernelmill.engine.judge:serve", output.fileno(), variables=variables
        )
        stack.enter_context(judge)
        idle = server.with_suffix(f".{os.urandom(4).hex()}.{kind}")
        place = os.getcwd(), environment_for(variables), os.path.abspath(output.name), str(idle)  # noqa: PTH100, PTH109
        try:
            judge.channel.send_bytes(pickle.dumps((place, request)))
            while not wait([judge.channel], _TICK_S):
                tick()
            answer, stays = pickle.loads(judge.channel.recv_bytes())
        except (EOFError, ConnectionError):
            tick()  # if the run has ended, that is the cause
            raise _cause_of_death(request, judge.wait(10), Path(output.name).read_text(errors="replace")) from None
        if stays:
            judge.hand_over()
    if isinstance(answer, KernelmillError):
        raise answer
    assert isinstance(answer, Answer)
    return answer


def _idle_judge(server: Path, kind: str) -> Child | None:
    for path in server.parent.glob(f"{server.stem}.*.{kind}"):
        with contextlib.suppress(OSError, ValueError):  # another client was quicker, or the judge has left
            taken = path.rename(path.with_suffix(".taken"))
            try:
                return Child.take_over(taken)
            finally:
                taken.unlink()
    return None


def _cause_of_death(request: Request, status: int | None, printed: str) -> KernelmillError:
    if status != -watchdog.SIGNAL or not request.op:
        return MachineFault(f"the judge's process ended with status {status}. {printed.strip()[-500:]}".strip())
    snapshot, limit_s = request.op.snapshot, request.settings.reference_timeout_s
    file = SPECS / snapshot.spec.op / REFERENCE_FILE if snapshot.reference_source else spec_path(snapshot.spec.op)
    line = re.search(rf'{REFERENCE_FILE}", line (\d+)', printed.rpartition("Stack (")[2])  # the innermost comes first
    return ReferenceTimeout(
        f"{file}{f':{line[1]}' if line else ''}: the reference did not return in {limit_s:g} s. "
        "If it is only slow, give a larger --config timeout"
    )
