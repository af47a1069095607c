"""One run at a time in a workspace, by locks that the kernel releases however their holders end.

Snakemake's own locks will not do: they outlive a killed run, and the first of two runs to finish deletes both.
These need to hold on one host only, since `claims` keeps hosts apart.
"""

import contextlib
import fcntl
import os
import shutil
import sys
from collections.abc import Iterator
from pathlib import Path

from kernelmill.errors import MachineFault
from kernelmill.execution.host import open_lock_file
from kernelmill.files import digest, write_atomically
from kernelmill.workspace.claims import announce, claim, rivals

FOLDER = Path(".snakemake", "kernelmill")
_FAILURES = FOLDER / "failures"
_CLAIMS = FOLDER / "hosts"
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
        turn.enter_context(claim(_CLAIMS))
        with (
            _hold("beginning.lock", fcntl.LOCK_EX),
            _hold("jobs.lock", fcntl.LOCK_EX, "the jobs of a run that was killed"),
        ):
            shutil.rmtree(_FAILURES, ignore_errors=True)
            os.environ[_RUN] = os.urandom(8).hex()
            write_atomically(FOLDER / "run", os.environ[_RUN])
        return turn.pop_all()


@contextlib.contextmanager
def only_one(what: str) -> Iterator[None]:
    """For a step that turns at different ops have in common."""
    FOLDER.mkdir(parents=True, exist_ok=True)
    with claim(_CLAIMS), _hold(f"{what}.lock", fcntl.LOCK_EX):  # a host with a claim may need that lock
        yield


@contextlib.contextmanager
def turn_if_free() -> Iterator[bool]:
    """Does not wait. Whether no run is under way, or will begin before the block ends."""
    FOLDER.mkdir(parents=True, exist_ok=True)
    with _lockable("turn.lock") as file, announce(_CLAIMS):
        try:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except BlockingIOError:
            yield False
        else:
            yield not rivals(_CLAIMS)


def join_run(*, is_another_host: bool = False) -> contextlib.ExitStack:
    """Keeps the next run waiting until the result is closed. Refuses a job that a scheduler starts too late."""
    FOLDER.mkdir(parents=True, exist_ok=True)
    with contextlib.ExitStack() as share:
        share.enter_context(_hold("jobs.lock", fcntl.LOCK_SH, "the next run"))
        if is_another_host:
            share.enter_context(announce(_CLAIMS))
        if _RUN in os.environ and (FOLDER / "run").read_text() != os.environ[_RUN]:
            raise MachineFault("the run that this job belongs to has ended, and another has begun")
        return share.pop_all()


def note_failure(output: Path, cause: str) -> None:
    """The job that makes `output` is not to be tried again in this run."""
    write_atomically(_FAILURES / digest(str(output)), cause)


def failure_in_this_run(output: Path) -> str | None:
    path = _FAILURES / digest(str(output))
    return path.read_text() if path.exists() else None


def _hold(name: str, mode: int, rival: str | None = None) -> contextlib.ExitStack:
    with contextlib.ExitStack() as held:
        file = held.enter_context(_lockable(name))
        try:
            fcntl.flock(file, mode | fcntl.LOCK_NB)
        except BlockingIOError:
            if rival:
                print(f"kernelmill: waiting for {rival}", file=sys.stderr, flush=True)
            fcntl.flock(file, mode)
        return held.pop_all()


@contextlib.contextmanager
def _lockable(name: str) -> Iterator[int]:
    """In the workspace; or on this host's own disk, if the workspace's file system has no locks."""
    # NFS wants a file open for reading to share it, and for writing to have it alone.
    with (FOLDER / "trial.lock").open("a+") as trial:
        try:
            fcntl.flock(trial, fcntl.LOCK_SH)
            has_locks = True
        except OSError:
            has_locks = False
    if has_locks:
        with (FOLDER / name).open("a+") as file:
            yield file.fileno()
    else:
        with open_lock_file(f"workspace-{digest(str(FOLDER.resolve()))}.{name}") as own:
            yield own
