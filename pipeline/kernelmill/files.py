"""Content hashes, and writes that are never seen half done."""

import contextlib
import fcntl
import hashlib
import os
import shutil
from collections.abc import Iterable
from pathlib import Path


def digest(*parts: str | bytes) -> str:
    """A short hash that depends on the parts' content, order and boundaries."""
    total = hashlib.sha256()
    for part in parts:
        total.update(hashlib.sha256(os.fsencode(part)).digest())
    return total.hexdigest()[:16]


def digest_files(paths: Iterable[Path]) -> str:
    return digest(*(path.read_bytes() for path in sorted(paths)))


def write_atomically(path: Path, content: str | bytes) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(f".{os.urandom(8).hex()}.tmp")
    try:
        with draft.open("wb") as file:
            with contextlib.suppress(OSError):  # it is new, or the file system has no modes
                shutil.copymode(path, draft)
            file.write(content.encode(errors="backslashreplace") if isinstance(content, str) else content)
            file.flush()
            os.fsync(file.fileno())
        draft.replace(path)
    except OSError as error:  # a full disk names no file, or the draft
        raise OSError(error.errno, error.strerror or str(error), str(path)) from None
    finally:
        draft.unlink(missing_ok=True)


def append_line(path: Path, line: str) -> None:
    """First drops what a full disk or a crash has left of an earlier line."""
    with path.open("a+b") as file:
        with contextlib.suppress(OSError):  # a file system without locks
            fcntl.flock(file, fcntl.LOCK_EX)
        size = file.seek(0, os.SEEK_END)
        if size and os.pread(file.fileno(), 1, size - 1) != b"\n":
            file.truncate(path.read_bytes().rfind(b"\n") + 1)
        file.write(f"{line}\n".encode())
