"""What happens around every call: the state is checked and stored, the call is logged, and its tokens are counted."""

import contextlib
import json
import threading
import time
from collections.abc import Iterator, Sequence
from datetime import UTC, datetime
from typing import Any

from kernelmill.authoring.workbench import Progress, Workbench
from kernelmill.errors import DamagedRecord, KernelmillError, UsageError
from kernelmill.failures import Failure
from kernelmill.files import append_line
from kernelmill.mcp.context import Usage
from kernelmill.mcp.registry import TOOLS
from kernelmill.mcp.tools import Tools
from kernelmill.records.conversation import Conversation, ToolCall
from kernelmill.workspace.turn import turn_if_free

_LONGEST_RESULT = 300


class Dispatcher:
    def __init__(self, config: Sequence[str], context_budget: int) -> None:
        self._config, self._usage = config, Usage(context_budget)
        self._busy = threading.Lock()
        # Read once, so that another server in the workspace cannot change this one's op.
        self._conversation = _recall(Workbench(config))

    def call(self, name: str, arguments: dict[str, Any], progress: Progress) -> tuple[str, Failure | None]:
        """Raises KernelmillError if the call is refused. A kernel that fails is a result."""
        started, tool, bench = time.monotonic(), TOOLS[name], Workbench(self._config, progress)
        with self._alone(progress) if tool.changes else contextlib.nullcontext():
            before = _up_to_date(self._conversation, bench)
            tools, reply = Tools(bench, before, self._usage), "was cut short"
            try:
                if tool.states and before.state not in tool.states:
                    raise UsageError(f"{name} is for the state {' or '.join(tool.states)}. {tools.standing()}")
                reply = str(getattr(tools, name)(**arguments))
            except (KernelmillError, OSError) as error:
                reply = f"refused: {error}"
                raise
            finally:
                if tools.conversation != before:
                    self._conversation = tools.conversation
                    tools.conversation.write(bench.layout.conversation)
                self._usage.add(name, json.dumps(arguments), reply)
                _log(bench, name, arguments, before, tools.conversation, reply, time.monotonic() - started)
        return reply + self._usage.warning(), tools.failure

    @contextlib.contextmanager
    def _alone(self, progress: Progress) -> Iterator[None]:
        while not self._busy.acquire(timeout=1):
            progress(None)
        try:
            yield
        finally:
            self._busy.release()


def _recall(bench: Workbench) -> Conversation:
    try:
        return Conversation.read_if_present(bench.layout.conversation) or Conversation()
    except DamagedRecord:  # the kernels and their records are elsewhere, and naming the op finds them again
        return Conversation()


def _up_to_date(found: Conversation, bench: Workbench) -> Conversation:
    if found.op and found.state == "end" and bench.summary(found.op).state != "end":  # its files have changed
        return found.model_copy(update={"state": "write"})
    return found


def _log(
    bench: Workbench, name: str, arguments: Any, before: Conversation, after: Conversation, reply: str, seconds: float
) -> None:
    call = ToolCall(
        time=datetime.now(UTC),
        tool=name,
        op=after.op,
        version=after.version,
        state_before=before.state,
        state_after=after.state,
        arguments={key: value for key, value in arguments.items() if value is not None},
        result=reply.partition("\n")[0][:_LONGEST_RESULT],
        seconds=round(seconds, 2),
    )
    for path in bench.layout.journal, *([bench.layout.calls(after.op)] if after.op else []):
        path.parent.mkdir(parents=True, exist_ok=True)
        append_line(path, call.model_dump_json())
    with turn_if_free() as is_free:  # else the next call or run shows it
        if is_free and after.op:
            bench.render()
