"""Builds a Python function line by line, since a small op's call has no time for a loop over steps."""

from collections.abc import Callable
from typing import Any

MISS = object()  # what such a function returns for a call that it was not made for


class Source:
    """The function's arguments are t0, t1 and so on."""

    def __init__(self, arguments: int) -> None:
        self.arguments = [f"t{at}" for at in range(arguments)]
        self.lines: list[str] = []
        self._constants: dict[str, Any] = {"MISS": MISS}

    def name(self, value: Any) -> str:
        """By which a line can use it."""
        self._constants[name := f"c{len(self._constants)}"] = value
        return name

    def require(self, condition: str) -> None:
        self.lines.append(f"if not ({condition}): return MISS")

    def call(self, function: Callable[..., Any]) -> None:
        self.lines.append(f"return {self.name(function)}({', '.join(self.arguments)})")

    def function(self) -> Callable[..., Any]:
        text = "\n    ".join([f"def run({', '.join(self.arguments)}):", *self.lines])
        exec(compile(text, "<a known signature>", "exec"), self._constants)
        function: Callable[..., Any] = self._constants["run"]
        return function
