"""Which methods are tools, and when each may be called."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import TypeVar

from kernelmill.records.op import State

Method = TypeVar("Method", bound=Callable[..., str])


@dataclass(frozen=True)
class Tool:
    states: tuple[State, ...]  # none: any
    changes: bool  # the state or the workspace, so only one such runs at a time
    interrupts: bool  # it ends the calls that are still running


TOOLS: dict[str, Tool] = {}


def tool(*states: State, changes: bool = False, interrupts: bool = False) -> Callable[[Method], Method]:
    def register(method: Method) -> Method:
        TOOLS[method.__name__] = Tool(states, changes, interrupts)
        return method

    return register
