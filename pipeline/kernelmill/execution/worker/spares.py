"""Workers' processes that are started ahead of need, since a CUDA context takes most of a second to make.

A spare has run none of the user's code. Like any worker it serves one kernel, and ends.
"""

import os
import signal
import threading
import time
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from multiprocessing.connection import wait

from kernelmill.execution.devices.base import Device
from kernelmill.execution.process.client import Child
from kernelmill.execution.worker.messages import Load

PLAIN, SANITIZED = "main:serve", "sanitizer:become_sanitized"

_QUIET_S = 0.5  # a request that follows another at once must not find the GPU taken
_START_S = 60


@dataclass(eq=False)
class Process:
    kind: tuple[str, Mapping[str, str]]  # its target and its variables
    child: Child
    output: int  # a pipe with what it prints
    is_warm: bool = False


_spares: list[Process] = []
_guard = threading.Lock()


def start(target: str, variables: Mapping[str, str]) -> Process:
    output, theirs = os.pipe()
    os.set_blocking(output, False)
    try:
        return Process(
            (target, variables), Child(f"kernelmill.execution.worker.{target}", theirs, variables=variables), output
        )
    finally:
        os.close(theirs)


def take(target: str, variables: Mapping[str, str]) -> Process | None:
    """Its next message is its greeting, or the reply to its warm-up."""
    with _guard:
        spare = next((spare for spare in _spares if spare.kind == (target, variables)), None)
        if spare:
            _spares.remove(spare)
        return spare


def refill(device: Device, targets: list[str], is_needed: threading.Event) -> None:
    """For a thread of an idle judge. `is_needed` is set when the judge gets its next request."""
    with _guard:
        missing = Counter(targets) - Counter(spare.kind[0] for spare in _spares)
        _spares.extend(start(target, device.worker_variables) for target in missing.elements())
    if is_needed.wait(_QUIET_S):
        return
    for spare in [spare for spare in _spares if not spare.is_warm]:
        try:
            while not (is_needed.is_set() or spare.child.channel.poll(_QUIET_S / 10)):
                pass
            with device.lock.shared():
                with _guard:
                    if is_needed.is_set() or spare not in _spares:
                        return
                    spare.child.channel.recv_bytes()
                    warm_up = Load(do="warm_up", device=device.kind, timeout_s=_START_S, file="")
                    spare.child.channel.send_bytes(warm_up.model_dump_json().encode())
                    spare.is_warm = True
                deadline = time.monotonic() + _START_S
                while spare in _spares and not wait([spare.child.channel], _QUIET_S / 10):
                    if time.monotonic() > deadline:
                        spare.child.send_signal(signal.SIGKILL)
                        return
        except (EOFError, OSError):
            return  # whoever takes it finds out why
