"""Ties processes to the run or the engine that they serve, so that they end with it, however it ends.

The supervisor is a thread of that process. Each job holds a connection to it, and each fork server a pipe from it;
Linux closes both when it dies. Jobs have the supervisor start their server, because one that a job had started would
lose its files with that job's container.
"""

import atexit
import contextlib
import json
import os
import signal
import socket
import subprocess
import sys
import threading
from collections.abc import Mapping, Sequence
from pathlib import Path

from kernelmill.bundle import module_command
from kernelmill.errors import MachineFault
from kernelmill.execution.process.address import private_folder

SERVER = "kernelmill.execution.process.server"
_EXIT_WAIT_S = 15  # a server that is still importing torch does not see its pipe close


class Supervisor:
    def __init__(self, python: str = sys.executable, container: Sequence[str] = ()) -> None:
        """`container` is what stands before a command to run it where the jobs run."""
        self._command = [*container, *module_command(python, SERVER)]
        self._servers: list[subprocess.Popen[bytes]] = []
        self._lines: set[socket.socket] = set()
        self._guard = threading.RLock()
        self._closed = False
        self._address = private_folder() / f"{os.urandom(8).hex()}.supervisor"
        self._listener = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        self._listener.bind(str(self._address))
        self._listener.listen(1024)
        self.address = str(self._address)  # for the variable SUPERVISOR
        atexit.register(self.close)
        threading.Thread(target=self._accept, daemon=True).start()

    def dismiss(self) -> None:
        """Tells every job and server to end."""
        with self._guard:
            self._closed = True
            self._address.unlink(missing_ok=True)
            for line in list(self._lines):
                with contextlib.suppress(OSError):
                    line.shutdown(socket.SHUT_RDWR)
            for server in self._servers:
                assert server.stdin
                server.stdin.close()

    def close(self) -> None:
        self.dismiss()
        for server in self._servers:
            try:
                server.wait(_EXIT_WAIT_S)
            except subprocess.TimeoutExpired:
                os.killpg(server.pid, signal.SIGKILL)

    def _accept(self) -> None:
        while True:
            threading.Thread(target=self._attend, args=[self._listener.accept()[0]], daemon=True).start()

    def _attend(self, line: socket.socket) -> None:
        with line, contextlib.suppress(OSError):
            with self._guard:
                if self._closed:
                    return
                self._lines.add(line)
            try:
                message, descriptors, _, _ = socket.recv_fds(line, 2**16, 2, socket.MSG_CMSG_CLOEXEC)
                if message:
                    self._start(json.loads(message), *descriptors)
            finally:
                self._lines.discard(line)

    def _start(self, variables: Mapping[str, str], listener: int, log: int) -> None:
        try:
            with self._guard:
                if not self._closed:
                    environment = {**os.environ, **variables}
                    self._servers.append(start_server(self._command, environment, listener, log, subprocess.PIPE))
        except OSError as error:
            os.write(log, f"{error}\n".encode())
        finally:
            os.close(listener)
            os.close(log)


def start_server(
    command: Sequence[str], environment: Mapping[str, str], listener: int, log: int, stdin: int
) -> subprocess.Popen[bytes]:
    """In a session of its own: it has to outlast a Ctrl-C for as long as it takes to end its children."""
    return subprocess.Popen(
        [*command, str(listener)],
        env=environment,
        stdin=stdin,
        stdout=log,
        stderr=log,
        pass_fds=[listener],
        start_new_session=True,
    )


def call_supervisor(address: str | Path) -> socket.socket:
    """The line becomes readable when the run is over."""
    line = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
    if line.connect_ex(str(address)):
        line.close()
        raise MachineFault("the run that this job belongs to has ended")
    return line
