"""Finds and deletes the results that nothing refers to any more. It deletes only what kernelmill has written."""

import contextlib
import re
import shutil
import time
from collections.abc import Iterator
from pathlib import Path

from kernelmill.workspace.layout import RESULTS, Layout
from kernelmill.workspace.plan import plan_workspace
from kernelmill.workspace.shown import keys_in_use

_KEY = re.compile(r"[0-9a-f]{16}(a\d+)?(b\d+)?")
_OF_A_JOB = re.compile(
    r"(environment|spec|write|run|validate|tune|benchmark|targets|baselines|select|compare)"
    r"\.(json|log|fault|damaged|loaded)"
)
_BESIDE_RECORDS = re.compile(
    r"kernel\.py|reference\.py|repro\.p[yt]|trace\.ndjson\.gz|bridges|night|retried|__pycache__|\.[0-9a-f]{16}\.tmp"
)


def outdated_folders(days: float) -> Iterator[Path]:
    """Those of records that no settings in use call for now, and that are older than `days`."""
    latest = time.time() - days * 86400
    for device in sorted(RESULTS.glob("*")):
        layout = Layout(device.name)
        if not (layout.last_environment.is_file() and layout.environment(layout.last_environment.read_text()).exists()):
            continue  # nothing says what is current
        plans = [plan_workspace(device.name, key) for key in keys_in_use(layout)]
        records = [plan.environment for plan in plans]
        records += [path for plan in plans for op in plan.ops.values() for path in op.all_records]
        if layout.open_night.exists():
            records += [plan.comparison(op, layout.open_night.read_text()) for plan in plans for op in plan.ops]
        current = {record.parent for record in records}
        # A spec that is refused calls for no record, but its fixed self may.
        ops = [op for op in device.glob("[!_]*") if op.name not in plans[0].broken]
        for folder in sorted([*device.glob("_environment/*"), *(path for op in ops for path in op.glob("*/*"))]):
            if folder not in current and _holds_records(folder) and folder.stat().st_mtime < latest:
                yield folder


def delete_records(folder: Path) -> None:
    """The folder stays if someone has put a file of their own in it."""
    for listing in folder.glob("ir/*.json.gz"):
        listing.unlink()
    with contextlib.suppress(OSError):
        (folder / "ir").rmdir()
    for path in list(folder.iterdir()):
        if _OF_A_JOB.fullmatch(path.name) or _BESIDE_RECORDS.fullmatch(path.name):
            shutil.rmtree(path) if path.is_dir() and not path.is_symlink() else path.unlink()
    with contextlib.suppress(OSError):
        folder.rmdir()


def _holds_records(folder: Path) -> bool:
    """Each job leaves a log, and a record or a fault beside it."""
    if not (_KEY.fullmatch(folder.name) and folder.is_dir()) or folder.is_symlink():
        return False
    return any(_OF_A_JOB.fullmatch(path.name) for path in folder.iterdir())
