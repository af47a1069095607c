"""Whether the code that earlier jobs loaded is still the same, and so which folder of records is current.

What a kernel imports is known only once it has run, so it cannot be hashed into a key beforehand. Each job lists it
beside its record instead. When something listed has changed, the key gets a serial number, and the old folder stays
for the day that the change is undone.
"""

import contextlib
import itertools
import os
import re
import site
from collections.abc import Collection, Iterator, Sequence
from functools import cached_property
from importlib.machinery import PathFinder
from pathlib import Path

from kernelmill.errors import DamagedRecord
from kernelmill.files import digest
from kernelmill.records.dependencies import Dependencies, Dependency, dependencies_of


class Surroundings:
    """The file system as it is now. It asks each drawn once, so make a new one for each plan."""

    def __init__(self) -> None:
        self._states: dict[Dependency, str] = {}

    def current_key(self, parent: Path, key: str, stages: Collection[str], mark: str = "a") -> str:
        """`key`, or `key` with `mark` and a number: the first folder whose `stages` still hold, or else a new one."""
        present = [name for name in _listing(parent) if re.fullmatch(rf"{key}({mark}\d+)?", name)]
        for name in sorted(present):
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
            return content_of(name)
        if dependency.kind == "distribution":
            return " ".join(sorted(path.name for path in Path(folders[0]).glob(f"{name}-*.dist-info")))
        if not dependency.on_path:
            return _origin(name, folders)
        return _origin(name, [*folders, *self.default_path]) or self._editable_hooks(name)

    @cached_property
    def default_path(self) -> list[str]:
        """Where a new Python would look for modules. This process's own `sys.path` may be older, or added to."""
        folders = python_path()
        for folder in _site_folders():
            lines = [line for file in sorted(folder.glob("*.pth")) for line in _text(file).splitlines()]
            paths = [line.rstrip() for line in lines if line.strip() and not line.startswith(("#", "import"))]
            folders += [os.path.normpath(folder / path) for path in (".", *paths)]
        return folders

    def _editable_hooks(self, name: str) -> str:
        """Some editable installs are found by a generated import hook, which names its packages."""
        hooks = [_text(file) for folder in _site_folders() for file in sorted(folder.glob("*editable*.py"))]
        return " ".join(digest(hook) for hook in hooks if repr(name) in hook)


def python_path() -> list[str]:
    """The folders of PYTHONPATH, made absolute as Python does when it starts."""
    given = os.environ.get("PYTHONPATH")
    return [os.path.normpath(Path.cwd() / folder) for folder in given.split(os.pathsep)] if given else []


def content_of(path: str) -> str:
    """Empty if the file cannot be read."""
    try:
        return digest(Path(path).read_bytes())
    except OSError:
        return ""


def _origin(module: str, folders: Sequence[str]) -> str:
    PathFinder.invalidate_caches()
    found = PathFinder.find_spec(module.rpartition(".")[2], list(folders))
    return (found.origin or "a namespace package") if found else ""


def _site_folders() -> Iterator[Path]:
    return map(Path, [*([site.getusersitepackages()] if site.ENABLE_USER_SITE else []), *site.getsitepackages()])


def _text(file: Path) -> str:
    with contextlib.suppress(OSError):
        return os.fsdecode(file.read_bytes())
    return ""


def _listing(folder: Path) -> list[str]:
    try:
        return os.listdir(folder)  # noqa: PTH208
    except (FileNotFoundError, NotADirectoryError):
        return []
