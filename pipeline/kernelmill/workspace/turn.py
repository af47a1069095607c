"""One run at a time in a workspace, by locks that the kernel releases however their holders end.

Snakemake's own locks will not do: they outlive a killed run, and the first of two runs to finish deletes both.
"""

import contextlib
import fcntl
import os
import shutil
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import IO

from kernelmill.errors import MachineFault
from kernelmill.files import digest, write_atomically

FOLDER = Path(".snakemake", "kernelmill")
_FAILURES = FOLDER / "failures"
_RUN = "_KERNELMILL_RUN"  # the variable that tells a job which run it belongs to


def take_turn(op: str | None = None) -> contextlib.ExitStack:
    """Waits for other runs, and for jobs that have outlived theirs. The turn lasts until the result is closed.

    Turns at different ops go side by side.
    """
    FOLDER.mkdir(parents=True, exist_ok=True)
    with contextlib.ExitStack() as turn:
        turn.enter_context(_hold("turn.lock", fcntl.LOCK_SH if op else fcntl.LOCK_EX, "another run in this workspace"))
        if op:
            turn.enter_context(_hold(f"{digest(op)}.lock", fcntl.LOCK_EX, f"another check of {op}"))
        with only_one("beginning"), _hold("jobs.lock", fcntl.LOCK_EX, "the jobs of a run that was killed"):
            shutil.rmtree(_FAILURES, ignore_errors=True)
            os.environ[_RUN] = os.urandom(8).hex()
            write_atomically(FOLDER / "run", os.environ[_RUN])
        return turn.pop_all()


def only_one(what: str) -> IO[str]:
    """For a step that turns at different ops have in common. It lasts until the result is closed."""
    FOLDER.mkdir(parents=True, exist_ok=True)
    return _hold(f"{what}.lock", fcntl.LOCK_EX)


@contextlib.contextmanager
def turn_if_free() -> Iterator[bool]:
    """Does not wait. Whether no run is under way, or will begin before the block ends."""
    FOLDER.mkdir(parents=True, exist_ok=True)
    with (FOLDER / "turn.lock").open("a+") as file:
        try:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except BlockingIOError:
            yield False
        else:
            yield True


def join_run() -> IO[str]:
    """Keeps the next run waiting until the result is closed. Refuses a job that a scheduler starts too late."""
    FOLDER.mkdir(parents=True, exist_ok=True)
    share = _hold("jobs.lock", fcntl.LOCK_SH, "the next run")
    if _RUN in os.environ and (FOLDER / "run").read_text() != os.environ[_RUN]:
        share.close()
        raise MachineFault("the run that this job belongs to has ended, and another has begun")
    return share


def note_failure(output: Path, cause: str) -> None:
    """The job that makes `output` is not to be tried again in this run."""
    write_atomically(_FAILURES / digest(str(output)), cause)


def failure_in_this_run(output: Path) -> str | None:
    path = _FAILURES / digest(str(output))
    return path.read_text() if path.exists() else None


def _hold(name: str, mode: int, rival: str | None = None) -> IO[str]:
    file = (FOLDER / name).open("a+")  # NFS wants it open for reading to share it, and for writing to have it alone
    try:
        try:
            fcntl.flock(file, mode | fcntl.LOCK_NB)
        except BlockingIOError:
            if rival:
                print(f"kernelmill: waiting for {rival}", file=sys.stderr, flush=True)
            fcntl.flock(file, mode)
    except OSError as error:
        raise MachineFault(f"{file.name} cannot be locked ({error.strerror}): use a file system with flock") from None
    return file
