"""Asks the fork server for a child, and starts the server when it is missing.

Every rule goes through this module, so it imports the standard library alone.
"""

import contextlib
import json
import os
import signal
import socket
import subprocess
import sys
from collections.abc import Mapping
from multiprocessing.connection import Connection
from multiprocessing.connection import wait as wait_for
from pathlib import Path
from typing import Self

from kernelmill.bundle import module_command
from kernelmill.errors import MachineFault
from kernelmill.execution.process.address import address_for, door, supervisor_of
from kernelmill.execution.process.supervisor import SERVER, call_supervisor, start_server

_FIXED = {
    "OMP_NUM_THREADS": "1",  # a fork does not survive a thread pool, and Snakemake gives each job one core
    "OPENBLAS_NUM_THREADS": "1",
    "TORCHINDUCTOR_COMPILE_THREADS": "1",
    "PYTORCH_NVML_BASED_CUDA_CHECK": "1",  # nor does it survive CUDA, which is_available() would start
    "KINETO_LOG_LEVEL": "6",  # the profiler would announce each start and stop
    "TRITON_INTERPRET": "0",
}
_EXIT_WAIT_S = 60

lifeline: int | None = None  # in a child of a server that has a supervisor: the pipe from that supervisor


class Child:
    """Runs `module:function` with one end of `channel`. It and all that it starts die when this object closes."""

    def __init__(self, target: str, output: int, *, cwd: Path | None = None, variables: Mapping[str, str] = {}) -> None:
        """Without `cwd` the child works in an empty folder that is removed after it."""
        environment = {**os.environ, **_FIXED, **variables}
        address = address_for(environment)
        self._control = _connect(address, {**_FIXED, **variables})
        self._replies = self._control.makefile("rb", buffering=0)
        self._status: int | None = None
        ours, theirs = socket.socketpair()
        request = {"target": target, "cwd": cwd and str(cwd), "environment": environment}
        try:
            with theirs:
                socket.send_fds(self._control, [b"!"], [theirs.fileno(), output])
            self._control.sendall(json.dumps(request).encode() + b"\n")
            self.pid = int(self._replies.readline())
        except (OSError, ValueError):
            log = address.with_suffix(".log")
            said = log.read_text(errors="replace").strip().splitlines() if log.exists() else []
            raise MachineFault(f"the fork server did not start: {said[-1] if said else 'it was killed'}") from None
        self.channel = Connection(ours.detach())

    def send_signal(self, number: signal.Signals) -> None:
        if self._status is None:  # or its id may be another's by now
            with contextlib.suppress(ProcessLookupError):
                os.kill(self.pid, number)

    def wait(self, seconds: float) -> int | None:
        """The exit status, negative for a signal. Ends the child if it has not ended by itself after `seconds`.

        None means that the server is gone, or that the child cannot be killed.
        """
        if self._status is None:
            with contextlib.suppress(OSError, ValueError):
                if not wait_for([self._control], seconds):
                    self._control.shutdown(socket.SHUT_WR)
                self._control.settimeout(_EXIT_WAIT_S)
                self._status = int(self._replies.readline())
        return self._status

    def close(self) -> None:
        self.wait(0)
        for end in self.channel, self._replies, self._control:
            end.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def _connect(address: Path, variables: Mapping[str, str]) -> socket.socket:
    control = socket.socket(socket.AF_UNIX)
    with door(address):
        if control.connect_ex(str(address)):
            address.unlink(missing_ok=True)
            # The socket listens before the server exists, so clients simply queue while it imports torch.
            with socket.socket(socket.AF_UNIX) as listener, address.with_suffix(".log").open("w") as log:
                listener.bind(str(address))
                listener.listen(1024)
                _have_server_started(variables, listener.fileno(), log.fileno())
                control.connect(str(address))
    return control


def _have_server_started(variables: Mapping[str, str], listener: int, log: int) -> None:
    """A judge starts one itself: a second container could be in another user namespace, and not share its memory."""
    environment = {**os.environ, **variables}
    if lifeline is None and (supervisor := supervisor_of(environment)):
        with call_supervisor(supervisor) as line:
            socket.send_fds(line, [json.dumps(variables).encode()], [listener, log])
    else:
        stdin = subprocess.DEVNULL if lifeline is None else lifeline
        start_server(module_command(sys.executable, SERVER), environment, listener, log, stdin)
