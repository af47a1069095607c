"""reports/<device>/history/ holds a folder for each night. A folder appears whole, and is never changed or removed."""

import shutil
import sys
from collections.abc import Iterator, Sequence

from kernelmill.errors import DamagedRecord
from kernelmill.records.night import Night, OpNight
from kernelmill.workspace.layout import Layout

_NIGHT_FILE = "_night.json"  # no op's name begins like that


def append(layout: Layout, night: Night, ops: Sequence[OpNight]) -> None:
    draft = layout.history / ".draft"
    shutil.rmtree(draft, ignore_errors=True)
    for op in ops:
        op.write(draft / f"{op.op}.json")
    night.write(draft / _NIGHT_FILE)
    draft.rename(layout.history / night.name)


def read_night(layout: Layout, name: str) -> Night | None:
    return Night.read_if_present(layout.history / name / _NIGHT_FILE)


def nights_of(layout: Layout, op: str) -> Iterator[OpNight]:
    """The latest first."""
    for folder in sorted(layout.history.glob("[0-9]*"), reverse=True):
        try:
            if found := OpNight.read_if_present(folder / f"{op}.json"):
                yield found
        except DamagedRecord:
            print(f"{folder / op}.json is damaged: comparing with the night before it", file=sys.stderr)
