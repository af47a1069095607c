"""Shares a host's GPUs out among the jobs."""

import contextlib
import fcntl
import itertools
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

from kernelmill.execution.host import Gpu, open_lock_file

LARGEST_CASE_SHARE = 0.6  # of a GPU's memory, which jobs take in turns
_MIB_PER_JOB = 5000  # two contexts, and a large workload's inputs and outputs


def jobs_per_gpu(memory_mib: int) -> int:
    """One job may be at its largest case, and the others share what is left. A comparison counts as two."""
    return max(1 + int((1 - LARGEST_CASE_SHARE) * memory_mib / _MIB_PER_JOB), 2)


@contextlib.contextmanager
def take_gpu(gpus: Sequence[str], home: Path | None = None) -> Iterator[str]:
    """The UUID of the GPU with the fewest jobs of any workspace.

    All jobs with one `home` get the GPU that the first of them got, for as long as it is among `gpus`.
    """
    with contextlib.ExitStack() as seat:
        if home is None:
            uuid = _sit_down(seat, list(gpus))
        else:
            home.parent.mkdir(parents=True, exist_ok=True)
            with open_lock_file("homes") as lock, home.open("a+", errors="replace") as file:
                fcntl.flock(lock, fcntl.LOCK_EX)
                file.seek(0)
                known = file.read()
                uuid = _sit_down(seat, [known] if known in gpus else list(gpus))
                if uuid != known:
                    file.truncate(0)
                    file.write(uuid)
        yield uuid


@contextlib.contextmanager
def take_seats(gpu: Gpu, count: float = 1, tick: Callable[[], None] = lambda: None) -> Iterator[None]:
    """Waits until the GPU's memory has room for that many more jobs, of any workspace, or until it is empty.

    Only the first in the queue gathers seats, so one that needs several neither starves nor deadlocks.
    """
    seats = [f"{gpu.uuid}.memory{place}" for place in range(jobs_per_gpu(gpu.memory_mib))]
    with contextlib.ExitStack() as held:
        with contextlib.ExitStack() as queue:
            _take_one(queue, [f"{gpu.uuid}.queue"], tick)
            for _ in range(int(min(count, len(seats)))):
                _take_one(held, seats, tick)
        yield


def _take_one(held: contextlib.ExitStack, names: list[str], tick: Callable[[], None]) -> None:
    while not any(_try_to_take(held, name) for name in names):
        tick()
        time.sleep(0.05)


def _try_to_take(held: contextlib.ExitStack, name: str) -> bool:
    with contextlib.ExitStack() as attempt, contextlib.suppress(BlockingIOError):
        fcntl.flock(attempt.enter_context(open_lock_file(name)), fcntl.LOCK_EX | fcntl.LOCK_NB)
        held.push(attempt.pop_all())
        return True
    return False


def _sit_down(seat: contextlib.ExitStack, uuids: list[str]) -> str:
    """Each GPU has a row of lock files, and the first free one in any row is taken. It ends with its holder."""
    places = ((uuid, place) for place in itertools.count() for uuid in uuids)
    return next(uuid for uuid, place in places if _try_to_take(seat, f"{uuid}.job{place}"))
