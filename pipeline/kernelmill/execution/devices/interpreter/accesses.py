"""One load, store or atomic of an interpreted program, and what the kernel's source says that it is for."""

import ast
import ctypes
import functools
import linecache
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

# A peek is a volatile or atomic load, and an update is any other atomic.
Kind = Literal["read", "peek", "write", "update"]
Line = tuple[str, int]

_ENDLESS: Any = ctypes.c_char * 2**60  # a type for each length would be slow to make


@dataclass(slots=True)
class Access:
    kind: Kind
    places: Any  # the address of each active lane, all in [low, high)
    width: int
    low: int
    high: int
    program: tuple[int, ...]
    stack: list[Line]  # of the kernel's functions, innermost first
    before: Any = None  # the bits that each lane found, and those that it left, if it is a write or an update
    after: Any = None

    def bits(self) -> Any:
        """What its addresses hold now."""
        span = np.frombuffer(_ENDLESS.from_address(self.low), f"u{self.width}")
        return span.take((self.places.view(np.int64) - self.low) >> (self.width.bit_length() - 1))

    @property
    def waits(self) -> bool:
        """Whether a `while` loop tests what it found."""
        return self.kind != "write" and any(line in _waiting_lines(file) for file, line in self.stack)

    @property
    def is_blind(self) -> bool:
        """Whether it is an atomic whose result is dropped, so that the program learns nothing from it."""
        return any(line in _blind_lines(file) for file, line in self.stack[:1])


@functools.cache
def _nodes(file: str) -> list[ast.AST]:
    return list(ast.walk(ast.parse("".join(linecache.getlines(file)))))


@functools.cache
def _blind_lines(file: str) -> set[int]:
    statements = [node.value for node in _nodes(file) if isinstance(node, ast.Expr)]
    calls = [call for call in statements if isinstance(call, ast.Call) and _is_atomic(call.func)]
    return {line for call in calls if sum(map(_is_atomic, ast.walk(call))) == 1 for line in _lines(call)}


def _is_atomic(node: ast.AST) -> bool:
    return isinstance(node, ast.Attribute) and node.attr.startswith("atomic_") and node.attr != "atomic_poll"


@functools.cache
def _waiting_lines(file: str) -> set[int]:
    functions = [node for node in _nodes(file) if isinstance(node, ast.FunctionDef)]
    return {line for function in functions for source in _feeding_loops(function) for line in _lines(source)}


def _feeding_loops(function: ast.FunctionDef) -> list[ast.expr]:
    """The tests of its `while` loops, and the expressions that those depend on."""
    found = [node.test for node in ast.walk(function) if isinstance(node, ast.While)]
    sources: dict[str, list[ast.expr]] = {}
    for node in ast.walk(function) if found else ():
        if isinstance(node, ast.Assign | ast.AugAssign | ast.If):
            for name in _names(node, ast.Store):
                sources.setdefault(name, []).append(node.test if isinstance(node, ast.If) else node.value)
    for expression in found:  # which grows meanwhile
        found += [source for name in _names(expression, ast.Load) for source in sources.pop(name, [])]
    return found


def _names(tree: ast.AST, use: type) -> set[str]:
    return {node.id for node in ast.walk(tree) if isinstance(node, ast.Name) and isinstance(node.ctx, use)}


def _lines(node: ast.expr) -> range:
    return range(node.lineno, (node.end_lineno or node.lineno) + 1)
