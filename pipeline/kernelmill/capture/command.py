"""One capture: runs a command with the recorder in each Python that it starts."""

import json
import os
import shlex
import signal
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path

from kernelmill.authoring import scaffold
from kernelmill.authoring.workbench import Workbench
from kernelmill.capture.adoption import Changes, adopt, known_ops
from kernelmill.capture.found import Found, Unit
from kernelmill.capture.ranking import Row, is_timed, rank
from kernelmill.errors import UsageError
from kernelmill.spec.loader import SPECS

_STARTUP = Path(__file__).parent / "inside" / "startup"


def capture(command: Sequence[str], config: Sequence[str], *, keeps_stdout: bool) -> tuple[list[Row], Changes]:
    """Raises UsageError, and writes nothing, if the command fails or computes nothing with torch."""
    units = _merged(record(command, keeps_stdout=keeps_stdout))
    if not units or not rank(units, None):
        raise UsageError(
            f"`{shlex.join(command)}` called no module or op of torch that could be seen. It has to start a Python "
            "that reads PYTHONPATH, so without -I, -E or -S, and that ends normally"
        )
    if not SPECS.is_dir():
        scaffold.furnish(Path())
        SPECS.mkdir()
    rows = rank(units, Workbench(config).engine.probe().value.ceilings if is_timed(units) else None)
    return rows, adopt(rows)


def record(command: Sequence[str], *, keeps_stdout: bool = True) -> list[Unit]:
    if not command:
        raise UsageError("give the command after --, as in: kernelmill capture -- python train.py --steps 3")
    with tempfile.TemporaryDirectory() as scratch:
        Path(scratch, "ops.json").write_text(json.dumps(known_ops()))
        variables = os.environ | {
            "KERNELMILL_CAPTURE": scratch,
            "PYTHONPATH": os.pathsep.join(filter(None, [str(_STARTUP), os.environ.get("PYTHONPATH")])),
        }
        with subprocess.Popen(command, env=variables, stdout=None if keeps_stdout else sys.stderr) as script:
            previous = signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C ends the script, and the capture goes on
            status = script.wait()
            signal.signal(signal.SIGINT, previous)
        if status not in (0, -signal.SIGINT, 128 + signal.SIGINT):
            raise UsageError(f"`{shlex.join(command)}` ended with status {status}, so the workspace is unchanged")
        found = [Found.model_validate_json(path.read_bytes()) for path in sorted(Path(scratch).glob("*.units"))]
    return [unit for each in found for unit in each.units]


def _merged(units: Sequence[Unit]) -> list[Unit]:
    """Those of several processes, or that differ only in which inputs are trained, have the same row."""
    merged: dict[str, Unit] = {}
    for unit in units:
        values = {name: value.model_dump(exclude={"is_trained"}) for name, value in unit.values.items()}
        if other := merged.get(key := repr((unit.name, unit.kind, values, unit.reference))):
            sums = {
                part: tuple(a + b for a, b in zip(getattr(unit, part), getattr(other, part), strict=True))
                for part in ("costs", "least_bytes")
            }
            unit = other.model_copy(update=sums | {"calls": unit.calls + other.calls})
        merged[key] = unit
    return list(merged.values())
