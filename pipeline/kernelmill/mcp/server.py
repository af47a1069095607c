"""Offers the tools through the MCP SDK."""

import contextlib
import inspect
import itertools
import time
from collections.abc import Awaitable, Callable, Sequence
from typing import Any

import anyio
from mcp.server.mcpserver import Context, MCPServer
from mcp.server.mcpserver.exceptions import ToolError
from mcp.types import CallToolResult, TextContent

from kernelmill.errors import KernelmillError
from kernelmill.mcp.calls import Call, Calls
from kernelmill.mcp.dispatch import Dispatcher
from kernelmill.mcp.registry import TOOLS
from kernelmill.mcp.tools import Tools

_INSTRUCTIONS = (
    "Judges and times Triton kernels against torch. Call get_overview, then set_kernel_name; then, for each of at "
    "least three different versions, write_kernel_code and validate_correctness; then get_best_kernel. "
    "Each reply says what to call next."
)
_QUIET_S = 5  # clients give up on a call that reports nothing for long
_POLL_S = 0.02


def serve(config: Sequence[str], context_budget: int, answer_within_s: float) -> None:
    """Until the client hangs up. The workspace is the working directory."""
    calls = Calls(Dispatcher(config, context_budget))
    server: MCPServer[None] = MCPServer("kernelmill", instructions=_INSTRUCTIONS, log_level="WARNING")

    async def get_result(ctx: Context[None, Any]) -> CallToolResult:
        """Waits for the result of a call that has answered "still running"."""
        if not calls.unanswered:
            raise ToolError("no call is waiting to be fetched: get_current_status has the verdicts")
        return await _answer(calls, calls.unanswered[0], ctx, answer_within_s)

    for name in TOOLS:
        server.add_tool(_handler(calls, name, answer_within_s), name=name, structured_output=False)
    server.add_tool(get_result, structured_output=False)
    server.run()


def _handler(calls: Calls, name: str, answer_within_s: float) -> Callable[..., Awaitable[CallToolResult]]:
    """Has the method's arguments."""

    async def handle(ctx: Context[None, Any], **arguments: Any) -> CallToolResult:
        call = calls.begin(name, arguments)
        try:
            return await _answer(calls, call, ctx, answer_within_s)
        except anyio.get_cancelled_exc_class():
            call.cancel()
            calls.forget(call)
            raise

    method = getattr(Tools, name)
    _, *own = inspect.signature(method).parameters.values()
    context = inspect.signature(handle).parameters["ctx"]
    handle.__signature__ = inspect.Signature([context, *own], return_annotation=CallToolResult)  # type: ignore[attr-defined]
    handle.__name__, handle.__doc__ = name, inspect.getdoc(method)
    return handle


async def _answer(calls: Calls, call: Call, ctx: Context[None, Any], within_s: float) -> CallToolResult:
    steps, latest = itertools.count(1), "working"
    told = began = time.monotonic()
    while not (call.result.done() and call.lines.empty()):
        if time.monotonic() - began > within_s:
            text = f"{call.name} is still running ({latest}). Next: get_result(), which waits for it."
            return _result(text, {"running": call.name})
        if call.lines.empty() and time.monotonic() - told < _QUIET_S:
            await anyio.sleep(_POLL_S)
            continue
        told, latest = time.monotonic(), latest if call.lines.empty() else call.lines.get()[:200]
        with contextlib.suppress(anyio.ClosedResourceError, anyio.BrokenResourceError):
            await ctx.report_progress(next(steps), None, latest)
    calls.forget(call)
    try:
        text, failure = call.result.result()
    except (KernelmillError, OSError) as error:
        raise ToolError(str(error)) from None
    if calls.unanswered:
        text += f"\n{calls.unanswered[0].name} has not answered yet: get_result() waits for it."
    return _result(text, {"failure": failure.as_json()} if failure else None)


def _result(text: str, data: dict[str, Any] | None) -> CallToolResult:
    """Some clients show their model only the structured content, so that has the text too."""
    return CallToolResult(
        content=[TextContent(type="text", text=text)], structured_content=data and {"text": text, **data}
    )
