"""The time limit of a spec's own code, which runs in the judge's process.

That code may be stuck where no Python signal handler would run, so the alarm prints the stack and kills the process.
Whoever started the judge tells from the signal what has happened.
"""

import contextlib
import faulthandler
import signal
from collections.abc import Iterator
from contextlib import AbstractContextManager

SIGNAL = signal.SIGALRM

_limit_s = 0.0


def enable(limit_s: float) -> None:
    global _limit_s
    _limit_s = limit_s
    faulthandler.register(SIGNAL, all_threads=False, chain=True)


def running() -> AbstractContextManager[None]:
    return _alarm_in(_limit_s)


def paused() -> "contextlib._GeneratorContextManager[None]":
    return _alarm_in(0)


@contextlib.contextmanager
def _alarm_in(seconds: float) -> Iterator[None]:
    if not _limit_s:
        yield
        return
    left_s, _ = signal.setitimer(signal.ITIMER_REAL, seconds)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_REAL, left_s)
