"""Makes copies of a kernel file with one fault each."""

import ast
from collections.abc import Iterator
from dataclasses import dataclass

_SIZES = {"M": "N", "N": "K", "K": "N", "stride_x": "stride_y", "stride_y": "stride_x"}

Change = tuple[str, str]  # the kind of fault, and the code that takes the node's place


@dataclass(frozen=True)
class Mutant:
    kind: str
    name: str  # `function: before -> after`, with a number where a function has that change more than once
    source: str
    line: int


def mutants_of(source: str) -> Iterator[Mutant]:
    seen: dict[str, int] = {}
    for function in ast.parse(source).body:
        if not isinstance(function, ast.FunctionDef | ast.ClassDef):
            continue
        names = {node.arg for node in ast.walk(function) if isinstance(node, ast.arg)}
        nodes = [node for node in ast.walk(function) if isinstance(node, ast.expr | ast.stmt)]
        for node in sorted(nodes, key=lambda node: (node.lineno, node.col_offset)):
            for kind, code in _in_kernel(node, names) if function.decorator_list else _in_launcher(node):
                name = f"{function.name}: {ast.unparse(node)} -> {code}"
                seen[name] = seen.get(name, 0) + 1
                number = f" #{seen[name]}" if seen[name] > 1 else ""
                yield Mutant(kind, name + number, _spliced(source, node, code), node.lineno)


def _in_launcher(node: ast.AST) -> Iterator[Change]:
    match node:
        case ast.Call(ast.Attribute(tensor, "contiguous")):
            yield "swapped stride", ast.unparse(tensor)
        case ast.Call(ast.Attribute(_, "cdiv"), [a, b]):
            yield "off by one", f"({ast.unparse(a)}) // ({ast.unparse(b)})"


def _in_kernel(node: ast.AST, parameters: set[str]) -> Iterator[Change]:
    text = ast.unparse
    match node:
        case ast.Call(ast.Attribute(ast.Name("tl"), "load" | "store" as access), arguments, keywords):
            needed = 1 if access == "load" else 2
            if len(arguments) > needed:
                yield "dropped mask", f"tl.{access}({', '.join(map(text, arguments[:needed]))})"
            for other in (keyword for keyword in keywords if keyword.arg == "other"):
                padding = "1.0" if isinstance(other.value, ast.Constant) and not other.value.value else "0.0"
                yield "changed constant", f"tl.load({', '.join(map(text, arguments))}, other={padding})"
        case ast.Call(ast.Attribute(_, "where"), [_, kept, _]):
            yield "dropped mask", text(kept)
        case ast.BinOp(a, ast.BitAnd(), b):
            yield from (("dropped mask", text(side)) for side in (a, b))
        case ast.Compare(a, [ast.Lt()], [b]):
            yield from (("off by one", f"{text(a)} {bound}") for bound in (f"<= {text(b)}", f"< {text(b)} - 1"))
        case ast.Call(ast.Name("range"), [ast.Constant(0), stop, step]):
            yield "off by one", f"range(0, {text(stop)} - 1, {text(step)})"
        case ast.Call(ast.Name("range"), [stop]):
            yield "off by one", f"range(1, {text(stop)})"
        case ast.Call(ast.Attribute(_, "cdiv"), [a, b]):
            yield "off by one", text(ast.BinOp(a, ast.FloorDiv(), b))
        case ast.Call(ast.Attribute(_, "to"), [ast.Attribute(_, "int64")]):
            yield "narrower type", text(node).replace("tl.int64", "tl.int32")
        case ast.Call(ast.Attribute(_, "to"), [ast.Attribute(_, "float32")]):
            yield "narrower type", f"{text(node)}.to(tl.float16).to(tl.float32)"
        case ast.Call(ast.Attribute(_, "zeros"), [shape, _]):
            yield "changed constant", f"tl.full({text(shape)}, 0.001, tl.float32)"
        case ast.Call(ast.Attribute(_, "dot"), arguments, keywords):
            yield "narrower type", f"{text(node)}.to(tl.float16).to(tl.float32)"
            if (coarse := text(node).replace("ieee", "tf32").replace("tf32x3", "tf32")) != text(node):
                yield "narrower type", coarse
            if len(arguments) > 2:
                yield "dropped term", text(ast.Call(node.func, arguments[:2], keywords))
        case ast.AugAssign(target, ast.Add(), value):
            yield "dropped term", f"{text(target)} = {text(target)}"
            if not text(target).endswith("_ptr"):
                yield (
                    "narrower type",
                    f"{text(target)} = ({text(target)} + {text(value)}).to(tl.float16).to(tl.float32)",
                )
        case ast.BinOp(a, ast.Mult(), ast.Name(size)) if _SIZES.get(size) in parameters or (
            size == "N" and "M" in parameters
        ):
            yield "swapped stride", f"({text(a)}) * {_SIZES[size] if _SIZES[size] in parameters else 'M'}"
        case ast.BinOp(a, ast.Div(), b):
            yield "changed constant", f"1.01 * ({text(node)})"
            if isinstance(b, ast.Name) and b.id in ("N", "count"):
                yield "off by one", f"({text(a)}) / ({text(b)} + 1)"
        case ast.BinOp(a, ast.Add() | ast.Sub() | ast.Mult(), _):
            yield "dropped term", text(a)


def _spliced(source: str, node: ast.expr | ast.stmt, code: str) -> str:
    lines = source.splitlines(keepends=True)
    assert node.end_lineno and node.end_col_offset
    start = len("".join(lines[: node.lineno - 1])) + node.col_offset
    end = len("".join(lines[: node.end_lineno - 1])) + node.end_col_offset
    return (
        source[:start]
        + (f"({code})" if isinstance(node, ast.expr) and "range(" not in code[:6] else code)
        + source[end:]
    )
