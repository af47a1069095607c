"""Asks the fork server for a child, and starts the server when it is missing."""

import contextlib
import json
import os
import signal
import socket
import subprocess
import sys
from collections.abc import Callable, Mapping
from multiprocessing.connection import Connection
from multiprocessing.connection import wait as wait_for
from pathlib import Path
from typing import Self

from kernelmill.bundle import module_command
from kernelmill.errors import MachineFault
from kernelmill.execution.import_path import HOST_PATH
from kernelmill.execution.process.address import SUPERVISOR, address_for, door, supervisor_of
from kernelmill.execution.process.supervisor import SERVER, call_supervisor, start_server
from kernelmill.files import digest

_FIXED = {
    "OMP_NUM_THREADS": "1",  # a fork does not survive a thread pool, and Snakemake gives each job one core
    "OPENBLAS_NUM_THREADS": "1",
    "TORCHINDUCTOR_COMPILE_THREADS": "1",
    "PYTORCH_NVML_BASED_CUDA_CHECK": "1",  # nor does it survive CUDA, which is_available() would start
    "KINETO_LOG_LEVEL": "6",  # the profiler would announce each start and stop
    "TRITON_INTERPRET": "0",
}
_EXIT_WAIT_S = 60

IDLE_S = float(os.environ.get("KERNELMILL_IDLE_S", "300" if SUPERVISOR in os.environ else "30"))

home: Path | None = None  # in a child: the address of its server
lifeline: int | None = None  # in a child of a server that has a supervisor: the pipe from that supervisor


class Child:
    """Runs `module:function` with one end of `channel`. It and all that it starts die when this object closes."""

    _status: int | None = None

    def __init__(self, target: str, output: int, *, variables: Mapping[str, str] = {}) -> None:
        """The child works in an empty folder that is removed after it."""
        address = server_for(variables)
        self._hold(_connect(address, {**_FIXED, **variables}))
        ours, theirs = socket.socketpair()
        request = {"target": target, "environment": environment_for(variables)}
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

    @classmethod
    def take_over(cls, door: Path) -> Self:
        """A child that waits there in `await_next_client`."""
        child = cls.__new__(cls)
        with socket.socket(socket.AF_UNIX) as line:
            line.connect(str(door))
            pid, (control,), _, _ = socket.recv_fds(line, 32, 1, socket.MSG_CMSG_CLOEXEC)
            child._hold(socket.socket(fileno=control))
            child.pid, child.channel = int(pid), Connection(line.detach())
        return child

    def hand_over(self) -> None:
        """Lets the child outlive this object. It has to be in `await_next_client`."""
        with contextlib.suppress(OSError), socket.socket(fileno=os.dup(self.channel.fileno())) as line:
            socket.send_fds(line, [b"!"], [self._control.fileno()])
            self._status = 0

    def _hold(self, control: socket.socket) -> None:
        self._control, self._replies = control, control.makefile("rb", buffering=0)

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


def await_next_client(channel: Connection, door: socket.socket, meanwhile: Callable[[], object]) -> Connection | None:
    """For a child whose client hands it over. None once it has been idle for too long."""
    with socket.socket(fileno=os.dup(channel.fileno())) as line, channel:
        _, controls, _, _ = socket.recv_fds(line, 1, 1, socket.MSG_CMSG_CLOEXEC)
    meanwhile()
    if not (controls and wait_for([door], IDLE_S)):
        return None
    with door.accept()[0] as line, socket.socket(fileno=controls[0]) as control:
        socket.send_fds(line, [b"%d" % os.getpid()], [control.fileno()])
        return Connection(line.detach())


def server_for(variables: Mapping[str, str]) -> Path:
    """A child's own children come from its server, or from one that differs only by `variables`."""
    if home:
        return home.with_stem(digest(home.stem, repr(variables))) if variables else home
    return address_for({**os.environ, **_FIXED, **variables})


def environment_for(variables: Mapping[str, str]) -> dict[str, str] | None:
    """None for a child in a container that this process is outside of: it keeps its server's."""
    return None if HOST_PATH in variables else {**os.environ, **_FIXED, **variables}


def adopt_environment(environment: Mapping[str, str] | None) -> None:
    if environment is not None:
        os.environ.clear()
        os.environ.update(environment)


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
    if not home and (supervisor := supervisor_of(environment)):
        with call_supervisor(supervisor) as line:
            socket.send_fds(line, [json.dumps(variables).encode()], [listener, log])
    else:
        stdin = subprocess.DEVNULL if lifeline is None else lifeline
        start_server(module_command(sys.executable, SERVER), environment, listener, log, stdin)
