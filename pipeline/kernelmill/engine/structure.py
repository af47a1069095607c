"""A hash of a kernel file that ignores comments, docstrings, layout and the names that the file itself chose."""

import ast
import copy
from collections.abc import Iterator

from kernelmill.files import digest

_Function = ast.FunctionDef | ast.AsyncFunctionDef | ast.Lambda


def structure_of(tree: ast.Module) -> str:
    tree = copy.deepcopy(tree)
    _Anonymiser(tree).visit(tree)
    return digest(ast.dump(tree))


def _bound_in(scope: ast.AST) -> Iterator[str]:
    """The names that a module or a function binds, in order."""
    for node in ast.iter_child_nodes(scope):
        match node:
            case ast.Name(name, ast.Store()) | ast.arg(name) | ast.FunctionDef(name) | ast.ClassDef(name):
                yield name
            case ast.alias(name, alias):
                yield alias or name
        if not isinstance(node, _Function):
            yield from _bound_in(node)


class _Anonymiser(ast.NodeTransformer):
    """Replaces each name that the file binds by its scope's depth and its number there."""

    def __init__(self, tree: ast.Module) -> None:
        self._scopes: list[dict[str, str]] = []
        self._parameters = {
            node.name: {argument.arg: at for at, argument in enumerate((*node.args.args, *node.args.kwonlyargs))}
            for node in ast.walk(tree)
            if isinstance(node, ast.FunctionDef)
        }
        self._of_any = {name: at for own in reversed(self._parameters.values()) for name, at in own.items()}

    def visit(self, node: ast.AST) -> ast.AST | None:
        match node:
            case ast.Expr(ast.Constant(str())) | ast.Pass():
                return None
            case ast.Name(name):
                node.id = self._renamed(name)
            case ast.arg(name):
                node.arg = self._renamed(name)
            case ast.FunctionDef(name) | ast.ClassDef(name):
                node.name = self._renamed(name)
            case ast.alias(name, alias):
                node.asname = self._renamed(alias or name)
            case ast.Global(names) | ast.Nonlocal(names):
                node.names = [self._renamed(name) for name in names]
            case ast.Constant(str(text)):  # an autotune key or config names a kernel's parameter
                node.value, node.kind = self._parameter(text, None), None
            case ast.Call(ast.Name(callee) | ast.Subscript(ast.Name(callee)), _, keywords):
                for keyword in keywords:
                    keyword.arg = keyword.arg and self._parameter(keyword.arg, callee)
        if not isinstance(node, ast.Module | _Function):
            return self.generic_visit(node)
        depth = len(self._scopes)
        self._scopes.append({name: f"{depth}.{at}" for at, name in enumerate(dict.fromkeys(_bound_in(node)))})
        self.generic_visit(node)
        self._scopes.pop()
        return node

    def _renamed(self, name: str) -> str:
        return next((scope[name] for scope in reversed(self._scopes) if name in scope), name)

    def _parameter(self, name: str, callee: str | None) -> str:
        places = self._parameters.get(callee or "", self._of_any)
        return f"parameter {places[name]}" if name in places else name
