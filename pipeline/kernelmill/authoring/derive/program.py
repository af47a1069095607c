"""Turns a script with fixed sizes into a function of them, by rewriting its text. Runs nothing."""

import ast
import copy
import re
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from kernelmill.errors import UsageError
from kernelmill.spec.expression import evaluate

DEVICE = "_device"

_DEFINITIONS = (ast.FunctionDef, ast.ClassDef)
_IMPORTS = (ast.Import, ast.ImportFrom)


@dataclass(frozen=True)
class Knob:
    """A whole number in the text, which may be a size."""

    value: int
    name: str | None  # of the variable that it is assigned to


class Program:
    """The statements that `results` need. Numbers are knobs, but for those in a class."""

    def __init__(self, source: str, file: str, results: list[str], optional: Mapping[str, str] = {}) -> None:
        """`optional` gives the value of each result that the script need not set."""
        self._file, self._results = file, results
        body = [node for node in parse(source, file).body if not _is_main_block(node)]
        bound = {name for node in body for name in _bound_by(node)}
        if missing := [name for name in results if name not in bound and name not in optional]:
            raise UsageError(f"{file} does not define `{missing[0]}`")
        body = [*(ast.parse(f"{n} = {value}").body[0] for n, value in optional.items() if n not in bound), *body]
        self.knobs: list[Knob] = []
        self._originals: list[ast.expr] = []
        self._body = [self._marked(_OnDevice().visit(node)) for node in body]
        self.names = {node.id for top in body for node in ast.walk(top) if isinstance(node, ast.Name)} | bound

    def imports(self, results: Collection[str] = ()) -> list[str]:
        found = [node for node in _needed(self._body, results or self._results) if isinstance(node, _IMPORTS)]
        return list(dict.fromkeys(["import torch", *map(ast.unparse, found)]))

    def text(self, title: str, axes: Mapping[int, str], results: list[str] | None = None) -> str:
        """`def title(device, *axes)`, which returns the results. `axes` names some knobs, and the rest stay fixed."""
        return ast.unparse(self._function(title, axes, results or self._results))

    def compiled(self) -> Callable[..., Any]:
        """The function of the device and of every knob. Its errors have the script's line numbers."""
        function = self._function("program", {at: _mark(at) for at in range(len(self.knobs))}, self._results)
        imports = [node for node in _needed(self._body, self._results) if isinstance(node, _IMPORTS)]
        module = ast.Module([*ast.parse("import torch").body, *imports, function], [])
        names: dict[str, Any] = {"__name__": "program"}
        exec(compile(ast.fix_missing_locations(module), self._file, "exec"), names)
        return names["program"]  # type: ignore[no-any-return]

    def _function(self, title: str, axes: Mapping[int, str], results: list[str]) -> ast.FunctionDef:
        values = {
            _mark(at): ast.Name(axes[at], ast.Load()) if at in axes else n for at, n in enumerate(self._originals)
        }
        needed = [copy.deepcopy(node) for node in _needed(self._body, results) if not isinstance(node, _IMPORTS)]
        body = [_Substitution(values).visit(node) for node in needed]
        parameters = ", ".join(dict.fromkeys([DEVICE, *axes.values()]))
        (function,) = ast.parse(f"def {title}({parameters}): return {', '.join(results)}").body
        assert isinstance(function, ast.FunctionDef)
        function.body[:0] = [node for node in body if not isinstance(node, ast.Pass)]
        return function

    def _marked(self, node: Any) -> Any:
        return node if isinstance(node, ast.ClassDef) else _Marking(self.knobs, self._originals).visit(node)


def parse(source: str, file: str) -> ast.Module:
    try:
        return ast.parse(source, file)
    except SyntaxError as error:
        raise UsageError(f"{file}:{error.lineno or 1}: does not parse: {error.msg}") from None
    except (ValueError, RecursionError, MemoryError) as error:
        raise UsageError(f"{file} does not parse: {error}") from None


def defines(source: str, file: str, name: str) -> bool:
    return any(name in _bound_by(node) for node in parse(source, file).body)


def tests_in(source: str) -> tuple[str, list[str]]:
    """The code of a test file's `reference`, and a script for each of its sets of inputs. The main one is last."""
    file = "test_code"
    body = [node for node in parse(source, file).body if not _is_main_block(node)]

    def only(*names: str) -> str:
        return ast.unparse(ast.Module(_needed(body, names), [])) + "\n"

    if not defines(source, file, "reference"):
        raise UsageError(f"{file} does not define `reference`")
    makers = [
        node.name
        for node in body
        if isinstance(node, ast.FunctionDef) and not node.args.args and isinstance(node.body[-1], ast.Return)
    ]
    examples = [
        f"{only(name)}made = {name}()\nargs = made if isinstance(made, list | tuple) else [made]\n"
        for name in reversed(makers)
    ]
    return only("reference"), examples + [only("args", "kwargs")] * defines(source, file, "args")


def _mark(at: int) -> str:
    return f"_knob{at}"


class _Marking(ast.NodeTransformer):
    def __init__(self, knobs: list[Knob], originals: list[ast.expr]) -> None:
        self._knobs, self._originals = knobs, originals
        self._assigned: dict[ast.AST, str] = {}

    def visit(self, node: ast.AST) -> Any:
        match node:
            case ast.Assign([ast.Name(name), *_], value) | ast.AnnAssign(ast.Name(name), _, ast.expr() as value):
                self._assigned[value] = name
            case ast.Assign([ast.Tuple(targets)], ast.Tuple(values)):
                pairs = zip(targets, values, strict=False)
                self._assigned |= {value: target.id for target, value in pairs if isinstance(target, ast.Name)}
            case ast.Constant() | ast.BinOp() | ast.UnaryOp() if (number := _whole_number(node)) is not None:
                if number < 2:
                    return node
                self._knobs.append(Knob(number, self._assigned.get(node)))
                self._originals.append(node)
                return ast.copy_location(ast.Name(_mark(len(self._knobs) - 1), ast.Load()), node)
        return self.generic_visit(node)


def _whole_number(node: ast.expr) -> int | None:
    match node:
        case ast.BinOp(left, ast.LShift(), right):
            node = ast.BinOp(left, ast.Mult(), ast.BinOp(ast.Constant(2), ast.Pow(), right))
    try:
        value = evaluate(ast.unparse(node), {})
    except (ValueError, KeyError):
        return None
    return value if type(value) is int else None


class _Substitution(ast.NodeTransformer):
    def __init__(self, values: Mapping[str, ast.expr]) -> None:
        self._values = values

    def visit_Name(self, node: ast.Name) -> ast.expr:
        return self._values.get(node.id, node)

    def visit_AnnAssign(self, node: ast.AnnAssign) -> ast.AST:
        plain = node.value and ast.copy_location(ast.Assign([node.target], node.value), node)
        return self.visit_Assign(plain) if plain else node

    def visit_Assign(self, node: ast.Assign) -> ast.AST:
        """Drops `N = N`: in an inner function it would hide the axis."""
        self.generic_visit(node)
        match node:
            case ast.Assign([ast.Tuple(names) as left], ast.Tuple(values) as right) if len(names) == len(values):
                pairs = [pair for pair in zip(names, values, strict=True) if len(set(map(ast.unparse, pair))) > 1]
                left.elts, right.elts = [name for name, _ in pairs], [value for _, value in pairs]
        node.targets = [target for target in node.targets if ast.unparse(target) != ast.unparse(node.value)]
        return node if node.targets else ast.copy_location(ast.Pass(), node)


class _OnDevice(ast.NodeTransformer):
    """Whichever device the script names, it gets the one that it is run for."""

    def visit(self, node: ast.AST) -> Any:
        match node:
            case ast.Constant(str(text)) if re.fullmatch(r"cpu|cuda(:\d+)?", text):
                return ast.copy_location(ast.Name(DEVICE, ast.Load()), node)
            case ast.Call(ast.Attribute(value, "cuda" | "cpu")):
                return self.visit(value)
        return self.generic_visit(node)


def _is_main_block(node: ast.stmt) -> bool:
    return isinstance(node, ast.If) and "__name__" in ast.unparse(node.test)


def _bound_by(node: ast.AST) -> Iterator[str]:
    match node:
        case ast.FunctionDef(name) | ast.ClassDef(name) | ast.Name(name, ast.Store()):
            yield name
        case ast.alias(name, alias):
            yield alias or name.partition(".")[0]
        case _:
            for child in ast.iter_child_nodes(node):
                yield from _bound_by(child)


def _needed(body: list[ast.stmt], results: Collection[str]) -> list[ast.stmt]:
    """Those that bind a name which is needed, or that may change its value in place."""
    modules = {name for node in body if isinstance(node, _IMPORTS) for name in _bound_by(node)}
    wanted, kept = {*results, "*"}, set[int]()
    while True:
        known = len(kept)
        for at, node in enumerate(body):
            used = {child.id for child in ast.walk(node) if isinstance(child, ast.Name)}
            binds = set(_bound_by(node))
            is_plain = isinstance(node, (*_DEFINITIONS, ast.Assign)) and binds
            if binds & wanted or (not is_plain and (used - modules) & wanted):
                kept.add(at)
                wanted |= used
        if len(kept) == known:
            return [node for at, node in enumerate(body) if at in kept]
