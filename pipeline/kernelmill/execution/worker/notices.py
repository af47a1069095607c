"""Tells the judge when the worker is compiling. That needs no device, and is not the kernel's time."""

import contextlib
import os
import subprocess
import threading
from collections.abc import Iterator
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import triton.compiler

from kernelmill.execution.devices.base import Device
from kernelmill.execution.devices.patching import Hook, around
from kernelmill.execution.worker.messages import Reply

_BUILDERS = ("nvcc", "ninja")


class Notices:
    def __init__(self, device: Device, channel: Connection) -> None:
        self._device, self._channel = device, channel
        self._is_compiling = False

    def install(self) -> None:
        """For Triton's compiler, and for the programs that build CUDA C++."""

        @around(triton.compiler, "compile")
        def _announce(original: Hook, *args: Any, **kwargs: Any) -> Any:
            if self._device.is_recording() or threading.current_thread() is not threading.main_thread():
                return original(*args, **kwargs)
            with self.compiling():
                return original(*args, **kwargs)

        @around(subprocess, "run")
        def _announce_builds(original: Hook, *args: Any, **kwargs: Any) -> Any:
            command = args[0] if args else kwargs.get("args")
            is_build = isinstance(command, list | tuple) and command and Path(os.fsdecode(command[0])).name in _BUILDERS
            return _announce(original, *args, **kwargs) if is_build else original(*args, **kwargs)

    @contextlib.contextmanager
    def compiling(self) -> Iterator[None]:
        if self._is_compiling:
            yield
            return
        self._device.synchronize()
        self._channel.send_bytes(Reply(notice="compiling").model_dump_json().encode())
        self._is_compiling = True
        try:
            yield
        finally:
            self._is_compiling = False
            self._channel.send_bytes(Reply(notice="compiled").model_dump_json().encode())
            self._channel.recv_bytes()
