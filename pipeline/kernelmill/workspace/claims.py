"""Keeps hosts apart in a workspace. On NFS and Lustre, flock may hold on one node only, and does not say so.

A process that writes puts a file into one folder, and then looks for those of other hosts. It rewrites its file
while it lives. One that has not changed for a minute was left by a process that was killed. Only the observer's own
clock counts for that.
"""

import contextlib
import itertools
import os
import platform
import random
import sys
import threading
import time
from collections.abc import Iterator
from pathlib import Path
from urllib.parse import quote, unquote

import psutil

_BEAT_S, _DEAD_S, _POLL_S = 5, 60, 1


@contextlib.contextmanager
def claim(folder: Path) -> Iterator[None]:
    """Waits until no other host has one. Those of one host go together."""
    seen: dict[Path, tuple[bytes, float]] = {}
    for turn in itertools.count():
        with announce(folder):
            if not (others := rivals(folder)):
                yield
                return
        if turn == 1:
            print(f"kernelmill: waiting for a run on {_host_of(others[0])}", file=sys.stderr, flush=True)
        for path in others:
            with contextlib.suppress(FileNotFoundError):
                beat = path.read_bytes()  # unlike its time, NFS does not cache that past an open
                if path not in seen or seen[path][0] != beat:
                    seen[path] = beat, time.monotonic()
                elif time.monotonic() - seen[path][1] > _DEAD_S:
                    path.unlink()
        time.sleep(random.SystemRandom().uniform(0.5, 1.5) * _POLL_S)  # or two that came together would never part


@contextlib.contextmanager
def announce(folder: Path) -> Iterator[None]:
    """Makes other hosts wait, and waits for none."""
    folder.mkdir(parents=True, exist_ok=True)
    path = folder.absolute() / f"{quote(platform.node(), safe='')} {os.getpid()} {os.urandom(4).hex()}"
    has_ended = threading.Event()

    def beat() -> None:
        while not has_ended.wait(_BEAT_S):
            with contextlib.suppress(OSError):
                path.write_bytes(os.urandom(8))

    path.touch()
    (thread := threading.Thread(target=beat, daemon=True)).start()
    try:
        yield
    finally:
        has_ended.set()
        thread.join()
        path.unlink(missing_ok=True)


def rivals(folder: Path) -> list[Path]:
    """Also removes what this host's killed processes have left."""
    paths = list(folder.glob("* [0-9]* *"))
    for path in paths:
        if _host_of(path) == platform.node() and not psutil.pid_exists(int(path.name.split()[1])):
            path.unlink(missing_ok=True)
    return [path for path in paths if _host_of(path) != platform.node()]


def _host_of(path: Path) -> str:
    return unquote(path.name.split()[0])
