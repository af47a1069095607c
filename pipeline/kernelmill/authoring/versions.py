"""Adds kernel files to an op's folder. Overwrites none."""

import codecs
import itertools
import os
import re
from pathlib import Path

from kernelmill.errors import UsageError
from kernelmill.files import write_atomically
from kernelmill.spec.limits import SOURCE_BYTES, larger_than
from kernelmill.spec.loader import SPECS
from kernelmill.workspace.plan import OP_NAME, read_source, version_files

_LONGEST_NAME = 100


def folder_of(op: str) -> Path:
    if not re.fullmatch(OP_NAME, op) or len(op) > _LONGEST_NAME:
        raise UsageError(
            f"{op!r:.120} cannot name an op: use up to {_LONGEST_NAME} ASCII letters, digits and _ . + -, "
            "and begin with a letter or a digit"
        )
    return SPECS / op


def add_version(op: str, source: bytes) -> Path:
    """The file that holds `source`: one that did already, or the next of v1.py, v2.py, ..."""
    folder = folder_of(op)
    if len(source) > SOURCE_BYTES:
        raise UsageError(f"the kernel {larger_than(SOURCE_BYTES)}")
    present = version_files(folder)
    if same := [path for path in present if _lines(read_source(path)) == _lines(source)]:
        return same[-1]
    numbers = [int(path.stem[1:]) for path in present if re.fullmatch(r"v[0-9]+", path.stem)]
    draft = folder / f".{os.urandom(8).hex()}.tmp"
    write_atomically(draft, source)
    try:
        for number in itertools.count(max(numbers, default=0) + 1):
            try:
                (folder / f"v{number}.py").hardlink_to(draft)  # unlike a rename, it fails if another was quicker
            except FileExistsError:
                continue
            break
    finally:
        draft.unlink()
    return folder / f"v{number}.py"


def _lines(source: bytes) -> list[bytes]:
    return source.removeprefix(codecs.BOM_UTF8).strip().splitlines()
