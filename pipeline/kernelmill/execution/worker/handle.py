"""The judge's end: starts a worker, holds it to its limits of time and memory, and explains its death."""

import contextlib
import os
import re
import signal
import time
from multiprocessing.connection import wait
from pathlib import Path
from typing import Self

from pydantic import ValidationError

from kernelmill.errors import KernelFault, MachineFault, OutOfTime
from kernelmill.execution.devices.base import Device
from kernelmill.execution.devices.instruments import Round
from kernelmill.execution.process.imports import is_built_in
from kernelmill.execution.process.tree import MemoryGauge, SleepGauge
from kernelmill.execution.worker import spares
from kernelmill.execution.worker.failures import FROM_OUTSIDE
from kernelmill.execution.worker.main import SHOW_STACK
from kernelmill.execution.worker.messages import Load, Order, Reply, Series
from kernelmill.execution.worker.sanitizer import finding_in
from kernelmill.records.tuning import Config

_KEPT_OUTPUT = 16384
_LONGEST_REPLY = 2**24
_START_S = 300
_PATIENCE = 10  # how many times the time limit one compilation may take
_GAUGE_S = 0.1
_FRAME = re.compile(rb'  File "(/[^"]+)", line (\d+) in')
_SIGNALS = {known.value: known.name for known in signal.Signals}


class Worker:
    """Raises KernelFault, OutOfTime or MachineFault when a request fails."""

    def __init__(self, device: Device, load: Load) -> None:
        self._device, self._load = device, load
        self.config: int | None = None  # the place in CONFIGS of the one that calls get; None: the default
        self._printed = b""
        self._place: str | None = None  # where its stack ended
        self._ready = self._closed = False
        target = spares.SANITIZED if load.mode == "sanitize" else spares.PLAIN
        self._variables = device.worker_variables if load.mode != "compile" else {}
        spare = spares.take(target, self._variables) if load.mode != "compile" else None
        process = spare or spares.start(target, self._variables)
        self._child, self._output = process.child, process.output
        self._memory = MemoryGauge(self._child.pid)

    def __enter__(self) -> Self:
        try:
            self.get_ready()
            self.reload()
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def get_ready(self) -> None:
        """All of its start that comes before the file is imported."""
        if self._ready:
            return
        if not (self._await(_START_S) and self._greeted()):
            raise MachineFault(f"a worker's process did not start: {self._text().strip()[-500:]}")
        self._ready = True
        self._prepare()

    def close(self) -> None:
        if self._closed:
            return
        self._closed = True
        self._child.close()
        self._collect()
        os.close(self._output)
        if self._printed:
            print(f"--- {self._load.file} printed:\n{self._text()}")

    def kill(self) -> None:
        """Does not wait for it to end."""
        self._child.send_signal(signal.SIGKILL)

    def reload(self) -> None:
        """Imports the file afresh."""
        self.ask(self._load)

    def offered_configs(self) -> tuple[list[Config], str | None]:
        """The file's CONFIGS; or none, and why."""
        reply = self.ask(self._load.model_copy(update={"do": "offer"}))
        return reply.offered, reply.untuned

    def scratch(self) -> list[str]:
        """The tensors that the file keeps between calls. It then forgets its earlier results."""
        return self.ask(self._load.model_copy(update={"do": "scratch"})).scratch

    def finish_trace(self) -> bytes:
        return self.ask(self._load.model_copy(update={"do": "finish_trace"})).trace

    def time(self, series: Series) -> Round:
        found = self.ask(series).round
        if not found or len(found.samples_us) != len(series.calls):
            raise KernelFault("disqualified", "interferes with the timer")
        return found

    def ask(self, request: Order) -> Reply:
        """The time limit runs only while the device's lock is held, and the lock is not held while Triton compiles."""
        if not isinstance(request, Load):
            request = request.model_copy(update={"config": self.config})
        with contextlib.nullcontext() if self._load.mode == "compile" else self._device.lock.shared():
            try:
                reply = self._exchange(request)
            except BaseException:
                self._child.wait(0)  # whatever it left running on the device ends before the lock is let go
                raise
        if error := reply.error:
            if not error.failure:
                raise (OutOfTime if error.out_of_time else MachineFault)(error.detail)
            fault = KernelFault(**vars(error.failure), detail=error.detail, transient=error.transient)
            raise self._sanitizer_finding() or fault
        return reply

    def _prepare(self) -> None:
        try:
            self.ask(self._load.model_copy(update={"do": "prepare", "environment": {**os.environ, **self._variables}}))
        except KernelFault as fault:
            raise MachineFault(f"a worker's process could not get ready: {fault.reason}") from None

    def _greeted(self) -> bool:
        with contextlib.suppress(EOFError, OSError):
            return bool(self._child.channel.recv_bytes())
        self._collect()
        return False

    def _exchange(self, request: Order) -> Reply:
        limit = left = _START_S if request.do == "prepare" else self._load.timeout_s
        what = "its import" if isinstance(request, Load) else "a call"
        is_timed = self._load.mode == "time" and not isinstance(request, Load)
        try:
            self._child.channel.send_bytes(request.model_dump_json().encode())
            while True:
                started = time.monotonic()
                reply = self._receive(left, what, limit)
                if not reply.notice:
                    return reply
                left -= time.monotonic() - started
                with self._device.lock.lent(even_exclusive=not is_timed):
                    self._receive(_PATIENCE * limit, "a compilation", _PATIENCE * limit)
                self._child.channel.send_bytes(b"go on")
        except (EOFError, OSError):
            raise self._sanitizer_finding() or self._died() from None
        except ValidationError:
            raise KernelFault("disqualified", "wrote to the channel between its process and the judge") from None

    def _receive(self, seconds: float, what: str, limit: float) -> Reply:
        if not self._await(seconds):
            self._child.send_signal(SHOW_STACK)
            self._await(0.2)
            raise KernelFault("timeout", what, expected=limit, source=self._place, transient=True)
        return Reply.model_validate_json(self._child.channel.recv_bytes(_LONGEST_REPLY))

    def _sanitizer_finding(self) -> KernelFault | None:
        if self._load.mode != "sanitize":
            return None
        self._child.channel.close()  # the tool may hold its report back until the process has ended
        self._child.wait(10)
        self._collect()
        return finding_in(self._text())

    def _await(self, seconds: float) -> bool:
        """Lets go of the device while the worker sleeps, so that a hang on the host holds up nobody else."""
        lock, sleep = self._device.lock, SleepGauge(self._child.pid)
        deadline, may_lend = lock.clock() + seconds, self._load.mode in ("launch", "far_end")
        watched: list[int] = [self._child.channel.fileno(), self._output]
        with contextlib.ExitStack() as loan:
            is_lent = False
            while (left := deadline - lock.clock()) > 0:
                ready = wait(watched, min(left, _GAUGE_S))
                if self._ready and self._memory.read() > self._load.memory_gb * 1e9:
                    raise KernelFault("host-memory", expected=self._load.memory_gb)
                if watched[0] in ready:
                    return True
                if ready and not self._collect():
                    watched.pop()
                if may_lend and sleep.is_asleep() != is_lent:
                    if is_lent := not is_lent:
                        loan.callback(self._child.send_signal, signal.SIGCONT)
                        loan.enter_context(lock.lent(even_exclusive=True))
                        loan.callback(self._child.send_signal, signal.SIGSTOP)  # until it has the device again
                    else:
                        loan.close()
        return False

    def _collect(self) -> bool:
        """Keeps the end of what it has printed. False once it can print no more."""
        try:
            chunk = os.read(self._output, 2**20)
        except BlockingIOError:
            return True
        printed = self._printed + chunk
        # faulthandler prints the innermost frame first.
        frames = [(os.fsdecode(file), int(line)) for file, line in _FRAME.findall(printed)]
        places = (f"{Path(file).name}:{line}" for file, line in frames if not is_built_in(file))
        self._place = self._place or next(places, None)
        self._printed = printed[-_KEPT_OUTPUT:]
        return bool(chunk)

    def _died(self) -> Exception:
        status = self._child.wait(10)
        self._collect()
        if status is None:
            return MachineFault("the fork server went away")
        ending = (
            f"was killed by {_SIGNALS.get(-status, f'signal {-status}')}"
            if status < 0
            else f"exited with status {status}"
        )
        printed = re.split(r"^(?:Current thread|Thread 0x|Stack )", self._text(), flags=re.MULTILINE)[0].strip()
        transient = -status in FROM_OUTSIDE
        return KernelFault("process-died", ending, printed[-2000:], source=self._place, transient=transient)

    def _text(self) -> str:
        return self._printed.decode(errors="replace")
