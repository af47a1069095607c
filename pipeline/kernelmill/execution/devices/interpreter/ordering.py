"""Which accesses of a launch are sure to come before which, on a GPU too.

A program's own accesses come in order. Whatever it has done or learnt when it updates or writes an address, it
passes on to each program that later takes a signal there: with a load or an atomic that a `while` loop waits on,
a volatile load, or an atomic whose result it uses. `sem` and `scope` are taken to be strong enough.
"""

from collections import defaultdict
from collections.abc import Sequence

import numpy as np

from kernelmill.execution.devices.interpreter.accesses import Access


class Ordering:
    """Accesses go by their places in the log, and a set of them is the bits of an integer."""

    def __init__(self, log: Sequence[Access]) -> None:
        self._log = log
        self._last_writes = {(each.program, each.low): at for at, each in enumerate(log) if each.kind == "write"}
        self._earlier = [0] * len(log)
        taking = {at for at in range(len(log)) if self._takes_signal(at)}
        if taking:
            self._pass_signals(taking)

    def is_ordered(self, first: int, second: int) -> bool:
        return self._log[first].program == self._log[second].program or bool(self._earlier[second] >> first & 1)

    def is_polling(self, at: int) -> bool:
        """Whether it expects another program to write there. A volatile load that the program overwrites does not."""
        access = self._log[at]
        return access.waits or (access.kind == "peek" and self._last_writes.get((access.program, access.low), 0) <= at)

    def _takes_signal(self, at: int) -> bool:
        return self.is_polling(at) or (self._log[at].kind == "update" and not self._log[at].is_blind)

    def _pass_signals(self, taking: set[int]) -> None:
        watched = np.unique(np.concatenate([self._log[at].places for at in taking]))
        signals: dict[int, int] = defaultdict(int)  # by address
        learnt: dict[tuple[int, ...], int] = defaultdict(int)  # by program
        done: dict[tuple[int, ...], int] = defaultdict(int)
        for at, access in enumerate(self._log):
            program = access.program
            self._earlier[at] = learnt[program]
            done[program] |= 1 << at
            gives = access.kind in ("write", "update")
            if not (gives or at in taking):
                continue
            nearest = watched.take(watched.searchsorted(access.places), mode="clip")
            places = set(access.places[nearest == access.places].tolist())
            found = {id(signals[place]): signals[place] for place in places}  # most lanes share one
            for signal in found.values() if at in taking else ():
                learnt[program] |= signal
            if gives:
                left = {key: signal | learnt[program] | done[program] for key, signal in found.items()}
                signals.update({place: left[id(signals[place])] for place in places})
