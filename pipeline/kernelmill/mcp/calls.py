"""Runs each call on a thread of its own, so that one can outlast its client's patience and be fetched later."""

import queue
import threading
from concurrent.futures import Future
from typing import Any

from kernelmill.errors import UsageError
from kernelmill.failures import Failure
from kernelmill.mcp.dispatch import Dispatcher
from kernelmill.mcp.registry import TOOLS


class Call:
    def __init__(self, dispatcher: Dispatcher, name: str, arguments: dict[str, Any]) -> None:
        self.name, self.arguments = name, arguments
        self.result: Future[tuple[str, Failure | None]] = Future()
        self.lines: queue.SimpleQueue[str] = queue.SimpleQueue()  # of its progress
        self._is_cancelled = False
        threading.Thread(target=self._run, args=[dispatcher], daemon=True).start()

    def cancel(self) -> None:
        self._is_cancelled = True

    def _run(self, dispatcher: Dispatcher) -> None:
        try:
            self.result.set_result(dispatcher.call(self.name, self.arguments, self._progress))
        except _Cancelled:
            self.result.set_exception(UsageError(f"{self.name} was cancelled"))
        except BaseException as error:
            self.result.set_exception(error)

    def _progress(self, line: str | None) -> None:
        if self._is_cancelled:
            raise _Cancelled
        if line:
            self.lines.put(line)


class _Cancelled(BaseException):
    """No Exception, so that nothing on its way takes it for a job's failure."""


class Calls:
    def __init__(self, dispatcher: Dispatcher) -> None:
        self._dispatcher = dispatcher
        self.unanswered: list[Call] = []  # the oldest first

    def begin(self, name: str, arguments: dict[str, Any]) -> Call:
        """A call that repeats an unanswered one joins it."""
        for call in self.unanswered:
            if (call.name, call.arguments) == (name, arguments):
                return call
        if TOOLS[name].interrupts:
            for call in self.unanswered:
                call.cancel()
            self.unanswered.clear()
        elif TOOLS[name].changes:  # what they said of the state will no longer hold
            self.unanswered = [call for call in self.unanswered if not call.result.done()]
        self.unanswered.append(call := Call(self._dispatcher, name, arguments))
        return call

    def forget(self, call: Call) -> None:
        self.unanswered = [other for other in self.unanswered if other is not call]
