"""Puts an answer of the engine into the workspace."""

from pathlib import Path
from typing import Any

from kernelmill.engine.values import Answer
from kernelmill.files import write_atomically
from kernelmill.records.dependencies import Dependencies, dependencies_of
from kernelmill.records.version import VersionRecord


def store(answer: Answer[Any], path: Path) -> None:
    """The record comes last, so one that exists has all that belongs to it."""
    for name, content in answer.files.items():
        write_atomically(path.parent / name, content)
    if answer.loaded:
        Dependencies(entries=answer.loaded).write(dependencies_of(path))
    record = answer.value
    (record.beside(path) if isinstance(record, VersionRecord) else record).write(path)
