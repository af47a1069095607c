"""The engine of this process. Its judges stay warm from one check to the next, and end with the process."""

import contextlib
import functools
import os
from collections.abc import Iterator
from typing import Any

from kernelmill.engine import Engine
from kernelmill.engine.retry import retrying
from kernelmill.errors import DamagedRecord
from kernelmill.execution.gpus import take_seats
from kernelmill.execution.host import find_gpu
from kernelmill.execution.process.address import SUPERVISOR, private_folder
from kernelmill.execution.process.supervisor import Supervisor
from kernelmill.files import digest
from kernelmill.records.environment import EnvironmentRecord
from kernelmill.workspace.settings import read_options, settle

_SEED = "_KERNELMILL_SEED"  # set by the pytest plugin


class Session:
    def __init__(self, **settings: Any) -> None:
        given = {"seed": os.environ.get(_SEED)} | {name: value for name, value in settings.items() if value is not None}
        options, self._gpu = read_options(given), _gpu(os.environ.get("CUDA_VISIBLE_DEVICES"))
        # Several workers of xdist would each keep spare processes on the one GPU.
        keeps_spares = "PYTEST_XDIST_WORKER" not in os.environ
        variables = {SUPERVISOR: _supervisor(os.getpid()).address}
        self._engine = Engine(settle(options, self._gpu), variables, keeps_spares=keeps_spares)

    @property
    def environment(self) -> EnvironmentRecord:
        """Probing takes seconds, so other processes of this user share the answer."""
        settings = self._engine.settings
        path = private_folder() / f"{digest(settings.machine, self._gpu.uuid if self._gpu else '')}.environment"
        with contextlib.suppress(DamagedRecord, FileNotFoundError):
            return EnvironmentRecord.read(path).model_copy(update={"timeout_s": settings.timeout_s})
        with self.seated() as engine:
            (probed := retrying(engine.probe).value).write(path)
        return probed

    @contextlib.contextmanager
    def seated(self) -> Iterator[Engine]:
        """Waits while as many checks are running as the GPU has memory for."""
        with take_seats(self._gpu) if self._gpu and self._engine.settings.kind == "cuda" else contextlib.nullcontext():
            yield self._engine


_gpu = functools.cache(lambda _visible: find_gpu())
_supervisor = functools.cache(lambda _process: Supervisor())
