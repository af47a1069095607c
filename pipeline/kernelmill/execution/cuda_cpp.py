"""Tells a kernel file in CUDA C++ from its text, and finds the compiler for it."""

import ast
import os
import shutil
from pathlib import Path

NVCC, NINJA = "nvcc", "ninja"  # as REQUIRES names them


def is_cuda_cpp(source: bytes) -> bool:
    """Whether a string in it, other than a docstring, declares a CUDA kernel. It has to parse."""
    if b"__global__" not in source:
        return False
    nodes = list(ast.walk(ast.parse(source)))
    prose = {node.value for node in nodes if isinstance(node, ast.Expr)}
    texts = [node.value for node in nodes if isinstance(node, ast.Constant) and node not in prose]
    return any(isinstance(text, str) and "__global__" in text for text in texts)


def needs_of(source: bytes, requires: str | None) -> list[str]:
    """The words of its REQUIRES, and the programs with which torch builds it."""
    words = (requires or "").replace(",", " ").split()
    return list(dict.fromkeys([*words, NVCC, NINJA])) if b"cpp_extension" in source and is_cuda_cpp(source) else words


def needs_more_than_triton(source: bytes, requires: str | None) -> bool:
    return is_cuda_cpp(source) or NVCC in needs_of(source, requires)


def find_nvcc() -> str | None:
    return find_in_toolkit(NVCC)


def find_in_toolkit(program: str) -> str | None:
    """On the PATH, or else in the CUDA toolkit."""
    toolkit = Path(os.environ.get("CUDA_HOME", "/usr/local/cuda"), "bin")
    return shutil.which(program) or shutil.which(program, path=toolkit)
