"""The fork server: imports torch once, computes nothing, and forks a child for each connection.

It never reads a request; the child does, after the fork. So no child inherits a seed, a path or a value that was
meant for another. The server tells the client the child's id and, later, its exit status; when the client hangs
up, the child is killed with all that it has started. If a supervisor started the server, its standard input is a pipe,
and it ends when that closes.
"""

import contextlib
import gc
import importlib
import json
import os
import pkgutil
import select
import shutil
import signal
import socket
import stat
import sys
import tempfile
import time
import traceback
from dataclasses import dataclass
from multiprocessing.connection import Connection
from pathlib import Path
from typing import NoReturn

from kernelmill.execution.process import client
from kernelmill.execution.process.address import door
from kernelmill.execution.process.tree import adopt_orphans, children, die_with_parent, kill_strays

_PRELOADED = (
    "torch",
    "triton",
    "triton.experimental.gluon",  # Triton imports it at a process's first launch
    "torch._dynamo",
    "kernelmill.engine.judge",
    "kernelmill.execution.worker.main",
)
_STDIN = 0
_LAST_RITES_S = 10


@dataclass
class _Served:
    control: socket.socket
    scratch: str


class Server:
    def __init__(self, listener: socket.socket) -> None:
        self._listener = listener
        self._address = client.home = Path(listener.getsockname())
        self._children: dict[int, _Served] = {}
        self._woken, self._waker = socket.socketpair()
        self._waker.setblocking(False)
        signal.set_wakeup_fd(self._waker.fileno())
        signal.signal(signal.SIGCHLD, lambda *_: None)
        self._poll = select.poll()
        self._poll.register(listener, select.POLLIN)
        self._poll.register(self._woken, select.POLLIN)
        if stat.S_ISFIFO(os.fstat(_STDIN).st_mode):
            self._poll.register(_STDIN, select.POLLIN)
            client.lifeline = os.dup(_STDIN)
        adopt_orphans()

    def serve(self) -> None:
        while True:
            ready = {fd for fd, _ in self._poll.poll(None if self._children else client.IDLE_S * 1000)}
            if _STDIN in ready:
                self._end_all()
                return
            if not ready and self._retire():
                return
            for pid, served in self._children.items():
                if served.control.fileno() in ready:
                    self._poll.unregister(served.control)
                    _kill_group(pid)
            if self._woken.fileno() in ready:
                self._woken.recv(4096)
                self._reap()
            if self._listener.fileno() in ready:
                self._fork()

    def _retire(self) -> bool:
        with door(self._address):
            if self._poll.poll(0):
                return False
            self._leave()
            return True

    def _end_all(self) -> None:
        self._leave()
        for pid in self._children:
            _kill_group(pid)
        deadline = time.monotonic() + _LAST_RITES_S
        while children() and time.monotonic() < deadline:  # among them, the servers that judges have started
            self._reap()
            time.sleep(0.01)

    def _leave(self) -> None:
        for path in self._address.parent.glob(f"{self._address.stem}.*"):  # its log, and its idle children's sockets
            path.unlink(missing_ok=True)

    def _fork(self) -> None:
        control, _ = self._listener.accept()
        served = _Served(control, tempfile.mkdtemp(dir=self._address.parent))
        pid = os.fork()
        if pid == 0:
            signal.set_wakeup_fd(-1)
            signal.signal(signal.SIGCHLD, signal.SIG_DFL)
            for inherited in self._listener, self._woken, self._waker, *(s.control for s in self._children.values()):
                inherited.close()
            _live(served)
        self._children[pid] = served
        self._poll.register(control, select.POLLRDHUP)
        with contextlib.suppress(OSError):
            os.setpgid(pid, pid)
        _tell(control, pid)

    def _reap(self) -> None:
        ended = {}
        with contextlib.suppress(ChildProcessError):
            while (child := os.waitpid(-1, os.WNOHANG))[0]:
                ended[child[0]] = child[1]
        kill_strays(self._children)
        for pid in ended.keys() & self._children.keys():
            served, status = self._children.pop(pid), ended[pid]
            _kill_group(pid)
            shutil.rmtree(served.scratch, ignore_errors=True)
            with contextlib.suppress(KeyError):
                self._poll.unregister(served.control)
            _tell(served.control, os.waitstatus_to_exitcode(status))
            served.control.close()


def _tell(control: socket.socket, number: int) -> None:
    with contextlib.suppress(OSError):
        control.sendall(b"%d\n" % number)


def _kill_group(pid: int) -> None:
    with contextlib.suppress(ProcessLookupError):
        os.killpg(pid, signal.SIGKILL)


def _live(served: _Served) -> NoReturn:
    """The whole life of a child."""
    status = 1
    try:
        os.setpgid(0, 0)
        die_with_parent()
        adopt_orphans()
        with Path(os.devnull).open("rb") as nothing:
            os.dup2(nothing.fileno(), _STDIN)
        with served.control, served.control.makefile("rb") as lines:
            _, (channel, output), _, _ = socket.recv_fds(served.control, 1, 2)
            request = json.loads(lines.readline())
        sys.stdout.reconfigure(line_buffering=True, errors="backslashreplace")  # type: ignore[union-attr]
        os.dup2(output, 1)
        os.dup2(output, 2)
        os.close(output)
        os.set_inheritable(channel, False)
        os.chdir(served.scratch)
        client.adopt_environment(request["environment"])
        pkgutil.resolve_name(request["target"])(Connection(channel))
        status = 0
    except BaseException:
        traceback.print_exc()
    finally:
        os._exit(status)


def hash_triton() -> None:
    """Triton hashes its own library at a process's first launch, which takes 0.4 s."""
    with contextlib.suppress(ImportError, AttributeError):
        pkgutil.resolve_name("triton.runtime.cache:triton_key")()


def main() -> None:
    listener = socket.socket(fileno=int(sys.argv[1]))
    gc.disable()  # collecting would slow the imports, and make every child copy the pages that it walks
    for module in _PRELOADED:
        importlib.import_module(module)
    if os.environ.get("TRITON_INTERPRET") == "1":
        importlib.import_module("kernelmill.execution.devices.interpreter.numerics")
    else:
        hash_triton()
    gc.freeze()
    gc.enable()
    os.chdir("/")
    Server(listener).serve()
    os._exit(0)  # tearing torch down would keep the run waiting


if __name__ == "__main__":
    main()
