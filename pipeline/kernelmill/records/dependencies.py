"""The code that a job loaded beyond the kernel file and reference.py. Its record holds only while that is unchanged."""

from pathlib import Path
from typing import Literal

from kernelmill.model import Model
from kernelmill.records.base import Record


class Dependency(Model):
    """One question about the file system, and in `state` the answer when the job ran.

    | kind | name | state |
    | file | its path | a hash of its content |
    | distribution | its name; it is installed in `folders[0]` | the name of its dist-info folder, with the version |
    | module | its name, looked up in `folders`, by default, then in `fallback` | the file found; empty if none |
    """

    kind: Literal["file", "distribution", "module"]
    name: str
    folders: tuple[str, ...] = ()
    fallback: tuple[str, ...] = ()
    state: str = ""


class Dependencies(Record):
    entries: list[Dependency]


def dependencies_of(record: Path) -> Path:
    """Beside the record, if its job loaded any other code."""
    return record.with_suffix(".loaded")
