"""A recording lasts from the import of torch to the end of the process. A forked child has one of its own."""

import atexit
import json
import os
import time
from pathlib import Path
from typing import NoReturn

from kernelmill.capture.inside.recorder import record
from kernelmill.capture.inside.references import ops_from
from kernelmill.capture.inside.units import Units


def start(folder: Path) -> None:
    """The folder holds ops.json, and gets a file from each process that has called a module or an op."""
    units, leave = Units(), os._exit

    def finish() -> None:
        if found := [unit.as_data() for unit in units.take()]:
            draft = folder / f"{os.getpid()}-{time.monotonic_ns()}"  # a pool may kill its worker while that writes
            draft.write_text(json.dumps({"units": found}))
            draft.rename(draft.with_suffix(".units"))

    def finish_and_leave(status: int) -> NoReturn:
        """This is how multiprocessing ends a forked child, without the handlers of atexit."""
        try:
            finish()
        finally:
            leave(status)

    atexit.register(finish)
    os._exit = finish_and_leave
    os.register_at_fork(after_in_child=units.take)  # the parent reports those
    record(ops_from(json.loads((folder / "ops.json").read_bytes())), units)
