"""A listing's TTIR or TTGIR as a tree of operations."""

import re
from dataclasses import dataclass, field
from functools import cached_property

from kernelmill.records.listing import Lines

_HEAD = re.compile(r'(?:(%[^=]*?) = )?"?([\w.^]+)"?(.*)')
_VALUE = re.compile(r"%[\w.$#-]+")
_SHAPE = re.compile(r"\b(?:tensor|tensordesc|memdesc)<((?:\d+x)+)")


@dataclass(eq=False)
class Operation:
    """A block's label counts as one, and has a name such as ^bb1."""

    results: list[str]
    name: str
    text: str  # what follows the name
    line: int | None
    regions: list[list["Operation"]] = field(default_factory=list)

    @cached_property
    def values(self) -> list[str]:
        """All that the text names, in order: operands, and the arguments of a region."""
        return _VALUE.findall(self.text)

    @cached_property
    def shapes(self) -> list[tuple[int, ...]]:
        """Of the tensor types in the text; one empty shape if there are none."""
        return [tuple(map(int, found[:-1].split("x"))) for found in _SHAPE.findall(self.text)] or [()]


def kernel_in(lines: Lines) -> Operation:
    """The public function."""
    open_ones = [Operation([], "file", "", None, [[]])]
    functions = []
    for raw, line in lines:
        text = raw.strip()
        if text.startswith("}"):
            if text.endswith("{"):
                open_ones[-1].regions.append([])
            else:
                open_ones.pop().line = line  # an operation's location follows its last region
        elif found := _HEAD.match(text):
            operation = Operation(_results(found[1] or ""), found[2], found[3], line)
            open_ones[-1].regions[-1].append(operation)
            if text.endswith("{"):
                operation.regions.append([])
                open_ones.append(operation)
            if text.startswith("tt.func public"):
                functions.append(operation)
    return functions[0]


def _results(text: str) -> list[str]:
    """`%a:2` stands for `%a#0` and `%a#1`."""
    parts = [part.strip().partition(":") for part in text.split(",") if part]
    return [f"{name}#{at}" if count else name for name, _, count in parts for at in range(int(count or 1))]
