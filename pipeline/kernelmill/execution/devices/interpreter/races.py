"""Logs the accesses of each launch, and fails it if two of its programs race.

They race if they touch one address, one of them changes it with a plain store, and nothing orders the two.
"""

from pathlib import Path
from typing import Any

from triton.runtime import interpreter

from kernelmill.execution.devices.interpreter.accesses import Access
from kernelmill.execution.devices.interpreter.conflicts import Conflict, first_conflict
from kernelmill.execution.devices.interpreter.memory import element_at, observers
from kernelmill.execution.devices.patching import Hook, around

_MOST_ACCESSES, _MOST_LANES = 2**16, 2**22  # the rest of a longer launch is not looked at
_VERBS = {"read": "reads it", "peek": "reads it", "write": "writes it", "update": "updates it atomically"}

writes_may_collide = False  # whether any program's value will do at an address that none of them reads


class Race(Exception):
    pass


class _Log:
    def __init__(self) -> None:
        self.clear()

    def clear(self) -> None:
        self.accesses: list[Access] = []
        self._lanes = 0

    def add(self, access: Access) -> None:
        if self._lanes < _MOST_LANES and len(self.accesses) < _MOST_ACCESSES:
            self.accesses.append(access)
            self._lanes += len(access.places)


def install() -> None:
    log = _Log()
    observers.append(log.add)

    @around(interpreter.GridExecutor, "__call__")
    def _launch(original: Hook, launch: Any, /, *args: Any, **kwargs: Any) -> Any:
        try:
            result = original(launch, *args, **kwargs)
            accesses = log.accesses
        finally:
            log.clear()
        if accesses and (conflict := first_conflict(accesses, writes_may_collide=writes_may_collide)):
            raise Race(_in_words(conflict, len(launch.grid)))
        return result


def _in_words(conflict: Conflict, dimensions: int) -> str:
    def deed(access: Access) -> str:
        program = access.program[0] if dimensions == 1 else access.program[:dimensions]
        file, line = access.stack[0]
        return f"program {program} {_VERBS[access.kind]} at {Path(file).name}:{line}"

    element = element_at(conflict.address)
    return f"{element}: {deed(conflict.first)} and {deed(conflict.second)}, in either order"
