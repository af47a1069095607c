"""Has a baseline import its libraries before it needs the device."""

import contextlib
import dis
from collections.abc import Callable
from typing import Any

from kernelmill.execution.process.imports import resolve


def import_ahead(function: Callable[..., Any]) -> None:
    """What it would import in its first call, while it holds the device. Liger-Kernel can take five seconds."""
    code = getattr(function, "__code__", None)
    for instruction in dis.get_instructions(code) if code else ():
        if instruction.opname == "IMPORT_NAME":
            with contextlib.suppress(Exception):  # the call will fail in its turn, or do without
                resolve(f"{instruction.argval}:")
