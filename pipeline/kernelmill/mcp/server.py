"""Offers the tools through the MCP SDK."""

import contextlib
import functools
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
from kernelmill.mcp.dispatch import Dispatcher
from kernelmill.mcp.tools import TOOLS, Tools

_INSTRUCTIONS = (
    "Judges and times Triton kernels against torch. Call get_overview, then set_kernel_name; then, for each of at "
    "least three different versions, write_kernel_code and validate_correctness; then get_best_kernel. "
    "Each reply says what to call next."
)
_QUIET_S = 5  # clients give up on a call that reports nothing for long


def serve(config: Sequence[str], context_budget: int) -> None:
    """Until the client hangs up. The workspace is the working directory."""
    dispatcher = Dispatcher(config, context_budget)
    server: MCPServer[None] = MCPServer("kernelmill", instructions=_INSTRUCTIONS, log_level="WARNING")
    for name in TOOLS:
        server.add_tool(_handler(dispatcher, name), name=name, structured_output=False)
    server.run()


def _handler(dispatcher: Dispatcher, name: str) -> Callable[..., Awaitable[CallToolResult]]:
    """Has the method's arguments, and runs it on a thread."""

    async def handle(ctx: Context[None, Any], **arguments: Any) -> CallToolResult:
        steps, told = itertools.count(1), time.monotonic()

        def progress(line: str | None) -> None:
            nonlocal told
            anyio.from_thread.check_cancelled()
            if line or time.monotonic() - told > _QUIET_S:
                told = time.monotonic()
                with contextlib.suppress(anyio.ClosedResourceError, anyio.BrokenResourceError):
                    anyio.from_thread.run(ctx.report_progress, next(steps), None, (line or "working")[:200])

        try:
            text, failure = await anyio.to_thread.run_sync(
                functools.partial(dispatcher.call, name, arguments, progress)
            )
        except (KernelmillError, OSError) as error:
            raise ToolError(str(error)) from None
        # Some clients show their model only the structured content, so that has the text too.
        data = failure and {"text": text, "failure": failure.as_json()}
        return CallToolResult(content=[TextContent(type="text", text=text)], structured_content=data)

    method = getattr(Tools, name)
    _, *own = inspect.signature(method).parameters.values()
    context = inspect.signature(handle).parameters["ctx"]
    handle.__signature__ = inspect.Signature([context, *own], return_annotation=CallToolResult)  # type: ignore[attr-defined]
    handle.__name__, handle.__doc__ = name, inspect.getdoc(method)
    return handle
