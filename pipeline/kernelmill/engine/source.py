"""Checks that a kernel file parses and defines `solve`, without running it."""

import ast
import codecs
import hashlib
import symtable
from importlib.util import decode_source
from typing import Any, TypeGuard

from kernelmill.engine.structure import structure_of
from kernelmill.errors import KernelFault
from kernelmill.failures import printable
from kernelmill.records.version import WriteRecord
from kernelmill.spec.kernel import Kernel
from kernelmill.spec.limits import SOURCE_BYTES, larger_than


def inspect_kernel(op: str, kernel: Kernel) -> WriteRecord:
    known = {"op": op, "version": kernel.version, "sha256": hashlib.sha256(kernel.source).hexdigest()}
    try:
        return WriteRecord(**known, **inspect_source(kernel.source, kernel.file))
    except KernelFault as fault:
        return WriteRecord.rejecting(fault, **known)


def inspect_source(source: bytes, file: str) -> dict[str, Any]:
    """What the record of a sound file says. Raises KernelFault for any other."""
    if len(source) > SOURCE_BYTES:
        raise KernelFault("invalid", f"{larger_than(SOURCE_BYTES)} for a kernel")
    if source.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        raise KernelFault("syntax-error", "Python cannot read UTF-16; save the file as UTF-8")
    try:
        text = decode_source(source)  # as Triton will read it; the compiler alone lets any bytes pass in a comment
        compile(source, file, "exec", dont_inherit=True)  # finds what the parser alone lets through
        tree = ast.parse(source, file)
        structure = structure_of(tree)
        names = symtable.symtable(text, file, "exec").get_symbols()
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise KernelFault("syntax-error", "not UTF-8 text; save the file as UTF-8", source=f"{file}:{line}") from None
    except SyntaxError as error:
        raise KernelFault("syntax-error", error.msg, error.text or "", source=f"{file}:{error.lineno or 1}") from None
    except (RecursionError, MemoryError):
        raise KernelFault("syntax-error", "it is nested too deeply; split its longest expression") from None
    except (ValueError, LookupError) as error:
        raise KernelFault("syntax-error", str(error)) from None
    if not any(name.get_name() == "solve" and (name.is_assigned() or name.is_imported()) for name in names):
        raise KernelFault("no-solve")
    title = (ast.get_docstring(tree) or "").partition("\n")[0].rstrip()
    return {"outcome": "passed", "structure": structure, "title": printable(title), "requires": _requires(tree, file)}


def _requires(tree: ast.Module, file: str) -> str | None:
    """Read from the text, because on the wrong hardware the file may fail to import."""
    for statement in tree.body:
        match statement:
            case ast.Assign([ast.Name("REQUIRES")], value) | ast.AnnAssign(ast.Name("REQUIRES"), _, value):
                if isinstance(value, ast.Constant) and (value.value is None or _is_plain(value.value)):
                    return value.value
                raise KernelFault(
                    "invalid", 'REQUIRES must be plain text such as "sm_90"', source=f"{file}:{statement.lineno}"
                )
    return None


def _is_plain(value: object) -> TypeGuard[str]:
    return isinstance(value, str) and value.isprintable()
