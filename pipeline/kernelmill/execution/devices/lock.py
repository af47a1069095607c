"""One lock per device for the whole host: timing holds it alone, other work shares it."""

import contextlib
import fcntl
import threading
import time
from collections.abc import Iterator
from contextlib import AbstractContextManager

from kernelmill.execution.host import open_lock_file


class DeviceLock(threading.local):
    """Each thread is a holder of its own. A holder may ask again for what it has, or for less."""

    def __init__(self, identity: str) -> None:
        self._identity = identity
        self._mode: int | None = None
        self._use = self._gate = -1
        self._waited_s = 0.0

    @property
    def is_held(self) -> bool:
        return self._mode is not None

    def clock(self) -> float:
        """In seconds. It stands still while this holder waits for the device."""
        return time.monotonic() - self._waited_s

    def shared(self) -> AbstractContextManager[None]:
        return self._hold(fcntl.LOCK_SH)

    def exclusive(self) -> AbstractContextManager[None]:
        return self._hold(fcntl.LOCK_EX)

    @contextlib.contextmanager
    def roomy(self) -> Iterator[None]:
        """The shared lock for work that needs much memory: one such piece runs at a time."""
        if self.is_held:  # waiting for a turn now could deadlock with the one whose turn it is
            yield
            return
        with self._open("memory") as memory:
            self._wait_for(memory, fcntl.LOCK_EX)
            with self.shared():
                yield

    @contextlib.contextmanager
    def lent(self, *, even_exclusive: bool = False) -> Iterator[None]:
        """Lets go of a shared hold while its holder has no use for the device."""
        mode = self._mode
        if mode is None or (mode == fcntl.LOCK_EX and not even_exclusive):
            yield
            return
        for file in self._use, *[self._gate] * (mode == fcntl.LOCK_EX):
            fcntl.flock(file, fcntl.LOCK_UN)
        self._mode = None
        try:
            yield
        finally:
            self._take(mode)

    @contextlib.contextmanager
    def _hold(self, mode: int) -> Iterator[None]:
        if self.is_held:
            if mode == fcntl.LOCK_EX and self._mode != mode:
                raise RuntimeError("a shared hold cannot become exclusive")
            yield
            return
        with self._open("gate") as self._gate, self._open("use") as self._use:
            self._take(mode)
            try:
                yield
            finally:
                self._mode = None

    def _take(self, mode: int) -> None:
        if mode == fcntl.LOCK_EX:
            self._wait_for(self._gate, fcntl.LOCK_SH)
            self._wait_for(self._use, mode)
        else:
            self._join_sharers()
        self._mode = mode

    def _join_sharers(self) -> None:
        """The gate stays shut while any timer waits or works.

        Without it, sharers that overlap would starve a timer. With it, all timers that wait go one after the other,
        and only the first has to see the sharers out.
        """
        with self._open("gate") as gate:
            self._wait_for(gate, fcntl.LOCK_EX)
            self._wait_for(self._use, fcntl.LOCK_SH)

    def _wait_for(self, file: int, mode: int) -> None:
        asked = time.monotonic()
        fcntl.flock(file, mode)
        self._waited_s += time.monotonic() - asked

    def _open(self, part: str) -> AbstractContextManager[int]:
        return open_lock_file(f"{self._identity}.{part}")
