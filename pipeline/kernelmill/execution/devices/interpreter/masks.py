"""Makes truth values combine as in compiled code, where a scalar and a block of them mix freely."""

import ast
import functools
import operator
from collections.abc import Callable
from typing import Any

import numpy as np
import triton.language as tl
from triton.runtime import interpreter

from kernelmill.execution.devices.patching import Hook, around


def install() -> None:
    builder = interpreter.InterpreterBuilder

    @around(builder, *[name for name in vars(builder) if name.startswith(("create_icmp", "create_fcmp"))])
    def _compare(original: Hook, *args: Any) -> Any:
        """The interpreter gives the result its operands' type, which a scalar then takes when it is broadcast."""
        result = original(*args)
        result.dtype = tl.int1
        return result

    @around(interpreter, "_implicit_cvt")
    def _argument(original: Hook, value: Any) -> Any:
        if isinstance(value, bool):  # Triton 3.6 takes it for an integer
            return tl.tensor(interpreter.TensorHandle(np.array([value]), tl.int1), tl.int1)
        return original(value)

    @around(tl.constexpr, "__and__", "__or__", "__xor__")
    def _constant_first(original: Hook, constant: Any, other: Any) -> Any:
        """A tensor's method has to answer, or the result would be a constant that holds a tensor."""
        return NotImplemented if isinstance(other, tl.tensor) else original(constant, other)

    @around(interpreter.FunctionRewriter, "_transform_ast")
    def _rewrite(original: Hook, /, *args: Any) -> Any:
        return ast.fix_missing_locations(_LaneByLane().visit(original(*args)))

    # The interpreter lends its own globals to each kernel.
    interpreter._all_of = functools.partial(_combined, operator.and_, False)
    interpreter._any_of = functools.partial(_combined, operator.or_, True)
    interpreter._negated = lambda value: ~_truth(value) if isinstance(value, tl.tensor) else not value


class _LaneByLane(ast.NodeTransformer):
    """To Python a block is simply true, so `a and b` would be b."""

    def visit_BoolOp(self, node: ast.BoolOp) -> ast.AST:
        self.generic_visit(node)
        delayed = [ast.Lambda(ast.arguments([], [], None, [], [], None, []), value) for value in node.values]
        return _call("_all_of" if isinstance(node.op, ast.And) else "_any_of", [*delayed], node)

    def visit_UnaryOp(self, node: ast.UnaryOp) -> ast.AST:
        self.generic_visit(node)
        return _call("_negated", [node.operand], node) if isinstance(node.op, ast.Not) else node


def _call(name: str, operands: list[ast.expr], replaced: ast.AST) -> ast.AST:
    return ast.copy_location(ast.Call(ast.Name(name, ast.Load()), operands, []), replaced)


def _combined(combine: Hook, decisive: bool, *operands: Callable[[], Any]) -> Any:
    """Only a constant cuts the rest short."""
    tensors = []
    for operand in operands:
        if isinstance(value := operand(), tl.tensor):
            tensors.append(value)
        elif bool(value) is decisive:
            return value
    if len(tensors) > 1:
        return functools.reduce(combine, map(_truth, tensors))
    return tensors[0] if tensors else value


def _truth(tensor: Any) -> Any:
    return tensor if tensor.dtype.is_int1() else tensor != 0
