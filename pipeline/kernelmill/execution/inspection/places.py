"""The lines of the kernel file that define and launch a kernel."""

import ast
import linecache
from typing import Any


def definition_line(function: Any) -> int:
    """Of the `def`. Triton's own starting line is that of the first decorator."""
    first: int = function.starting_line_number
    return next((at for at, text in enumerate(function.raw_src, first) if text.lstrip().startswith("def ")), first)


def launch_line(function: Any) -> int | None:
    """Of `kernel[grid]`, if the file has that once."""
    tree = ast.parse("".join(linecache.getlines(function.fn.__code__.co_filename)))
    subscripted = [node.value for node in ast.walk(tree) if isinstance(node, ast.Subscript)]
    lines = [node.lineno for node in subscripted if isinstance(node, ast.Name) and node.id == function.fn.__name__]
    return lines[0] if len(lines) == 1 else None
