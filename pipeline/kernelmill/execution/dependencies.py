"""Whether the code that earlier jobs loaded is still the same, and so which folder of records is current.

What a kernel imports is known only once it has run, so it cannot be hashed into a key beforehand. Each job lists it
beside its record instead. When something listed has changed, the key gets a serial number, and the old folder stays
for the day that the change is undone.
"""

import itertools
import re
from collections.abc import Collection
from functools import cached_property
from importlib.machinery import PathFinder
from pathlib import Path

from kernelmill.errors import DamagedRecord
from kernelmill.execution.import_path import as_stored, default_path, locate
from kernelmill.files import digest
from kernelmill.records.dependencies import Dependencies, Dependency, dependencies_of


class Surroundings:
    """The file system as it is now. It asks each question once, so make a new one for each plan."""

    def __init__(self) -> None:
        self._states: dict[Dependency, str] = {}

    def current_key(self, parent: Path, key: str, stages: Collection[str], mark: str = "a") -> str:
        """`key`, or `key` with `mark` and a number: the first folder whose `stages` still hold, or else a new one."""
        names = (path.name for path in parent.iterdir()) if parent.is_dir() else ()
        present = sorted(name for name in names if name.startswith(key) and re.fullmatch(rf"{key}({mark}\d+)?", name))
        for name in present:
            if all(self._holds(dependencies_of(parent / name / stage)) for stage in stages):
                return name
        numbered = (f"{key}{mark}{number}" for number in itertools.count(1))
        return next(name for name in itertools.chain([key], numbered) if name not in present)

    def state_of(self, dependency: Dependency) -> str:
        if dependency not in self._states:
            self._states[dependency] = self._look_up(dependency)
        return self._states[dependency]

    def _holds(self, path: Path) -> bool:
        try:
            listed = Dependencies.read_if_present(path)
        except DamagedRecord:
            return False
        return not listed or all(self.state_of(entry) == entry.state for entry in listed.entries)

    def _look_up(self, dependency: Dependency) -> str:
        name, folders = dependency.name, dependency.folders
        if dependency.kind == "file":
            return content_of(locate(name))
        if dependency.kind == "distribution":
            return " ".join(sorted(path.name for path in Path(locate(folders[0])).glob(f"{name}-*.dist-info")))
        usual = self._default_path
        searched = [*folders, *(usual if "." not in name else ()), *dependency.fallback]
        found = PathFinder.find_spec(name.rpartition(".")[2], list(map(locate, searched)))
        return as_stored(found.origin or next(iter(found.submodule_search_locations or ()))) if found else ""

    @cached_property
    def _default_path(self) -> list[str]:
        PathFinder.invalidate_caches()
        return default_path()


def content_of(path: str) -> str:
    """Empty if the file cannot be read."""
    try:
        return digest(Path(path).read_bytes())
    except OSError:
        return ""
