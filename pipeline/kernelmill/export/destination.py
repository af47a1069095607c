"""Puts a package into the user's folder. It replaces what an earlier export wrote there, and nothing else."""

import contextlib
from pathlib import Path

from kernelmill.errors import DamagedRecord, UsageError
from kernelmill.files import digest, write_atomically
from kernelmill.records.base import Record

Files = dict[str, bytes]  # by relative path

_LIST = ".exported.json"


class _Written(Record):
    files: dict[str, list[str]]  # by relative path, the hashes that it may have


def check_room(folder: Path, files: Files) -> None:
    """Raises UsageError if writing the files would lose something."""
    if folder.exists() and not folder.is_dir():
        raise UsageError(f"{folder} is a file: name a folder to export to")
    earlier = written_earlier(folder)
    for name in {**earlier, **files}:
        path = folder / name
        if path.exists() and (path.is_dir() or digest(path.read_bytes()) not in earlier.get(name, [])):
            what = "has been edited since it was exported" if name in earlier else "was not written by an export"
            raise UsageError(f"{path} {what}: move it away, or export to another folder")


def write_package(folder: Path, files: Files) -> None:
    check_room(folder, files)
    earlier, hashes = written_earlier(folder), {name: [digest(content)] for name, content in files.items()}
    either = {name: earlier.get(name, []) + hashes.get(name, []) for name in earlier | hashes}
    _Written(files=either).write(folder / _LIST)  # so that an export that is cut short can be taken up
    for name in earlier.keys() - files.keys():
        (folder / name).unlink(missing_ok=True)
        with contextlib.suppress(OSError):
            (folder / name).parent.rmdir()
    for name, content in files.items():
        write_atomically(folder / name, content)
    _Written(files=hashes).write(folder / _LIST)


def packages_in(folder: Path) -> set[str]:
    """Those that an earlier export wrote there, and that have not been deleted."""
    inits = (Path(name) for name in written_earlier(folder) if (folder / name).exists())
    return {path.parts[0] for path in inits if path.parts[1:] == ("__init__.py",)}


def written_earlier(folder: Path) -> dict[str, list[str]]:
    try:
        written = _Written.read_if_present(folder / _LIST)
    except DamagedRecord:
        raise UsageError(f"{folder / _LIST} is damaged: export to another folder") from None
    names = written.files if written else {}
    return {
        name: hashes for name, hashes in names.items() if (folder / name).resolve().is_relative_to(folder.resolve())
    }
