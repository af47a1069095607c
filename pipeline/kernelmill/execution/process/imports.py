"""Notes the code that a kernel or a reference loads, and lets it import the workspace's modules and the host's.

The judge and each of its workers append to one file as they go, so an import that hangs or crashes is noted too.
"""

import functools
import importlib
import importlib.metadata
import json
import os
import pkgutil
import sys
import sysconfig
from collections.abc import Sequence
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from pathlib import Path
from types import CodeType, FrameType
from typing import Any

import psutil

from kernelmill.bundle import PACKAGE
from kernelmill.execution.dependencies import Surroundings, content_of
from kernelmill.execution.import_path import as_stored, host_path, locate
from kernelmill.execution.process.address import private_folder
from kernelmill.records.dependencies import Dependency

_NOTES = "_KERNELMILL_LOADED"  # the variable that names the file
FOLDERS = "_KERNELMILL_FOLDERS"  # the variable that lists those of the workspace to import from
_SOURCES = (".py", ".cu", ".cuh", ".c", ".cc", ".cpp", ".h", ".hpp", ".ptx", ".ttir", ".ttgir")
_IN_EVERY_KEY = ("numpy", "torch", "triton")
_STANDARD = (f"{sysconfig.get_path('stdlib')}/", "<frozen ")


class Imports:
    """For a judge: what it and its workers load during each request."""

    def __init__(self) -> None:
        self._notes = Path.cwd() / "loaded"  # in the folder that is removed after this process
        self._notes.touch()
        self._watch = _Watch(str(self._notes))
        self._watch.install()
        self._modules, self._path = set(sys.modules), list(sys.path)

    @property
    def has_loaded_any(self) -> bool:
        """Whether this process holds code of the user's."""
        files = [
            getattr(sys.modules[name], "__dict__", {}).get("__file__") for name in sys.modules.keys() - self._modules
        ]
        return bool(self._watch.seen) or any(file and not (is_built_in(file) or install_folder(file)) for file in files)

    def begin(self, folders: Sequence[Path]) -> None:
        sys.path[:] = self._path
        os.environ[FOLDERS] = json.dumps([str(folder.absolute()) for folder in folders])
        os.truncate(self._notes, 0)
        os.environ[_NOTES] = str(self._notes)
        importlib.invalidate_caches()

    def loaded(self, *, in_image: bool) -> list[Dependency]:
        return _condense(self._notes, in_image)


def watch_imports() -> None:
    """For the rest of a worker's life."""
    importlib.invalidate_caches()  # the fork server may be older than a module
    if _NOTES in os.environ:
        _Watch(os.environ[_NOTES]).install()


def resolve(name: str) -> Any:
    """The object of that dotted name. What this imports counts as the user's."""
    return pkgutil.resolve_name(name)


class _HostsDistributions:
    """A package that comes from the host may look up its own version."""

    def find_spec(self, *_: Any) -> None:
        return None

    def find_distributions(self, context: Any) -> Any:
        asked = type(context)(name=context.name, path=list(map(locate, host_path())))
        return importlib.metadata.MetadataPathFinder.find_distributions(asked) if context.name else ()


class _Watch:
    """Notes what the user's code imports or opens, and not what torch, Triton and kernelmill load for themselves."""

    def __init__(self, notes: str) -> None:
        self._notes = os.open(notes, os.O_WRONLY | os.O_APPEND)
        self._first_path, self.seen = set(sys.path), set[str]()

    def install(self) -> None:
        sys.meta_path[:] = [self, *sys.meta_path, *[_HostsDistributions()] * bool(host_path())]
        sys.addaudithook(self._audit)
        cached = SourceFileLoader.get_code

        def get_code(loader: SourceFileLoader, name: str) -> CodeType | None:
            """Python takes old bytecode for current if the source has the same size and the same second."""
            if install_folder(loader.path) or not self._is_users(loader.path):
                return cached(loader, name)
            return loader.source_to_code(loader.get_data(loader.path), loader.path)

        SourceFileLoader.get_code = get_code  # type: ignore[method-assign, assignment]

    def find_spec(self, name: str, path: Sequence[str] | None, target: Any = None) -> ModuleSpec | None:
        if name.partition(".")[0] in sys.stdlib_module_names or (caller := self._user_calling()) is None:
            return None
        others = [finder for finder in sys.meta_path if finder is not self and hasattr(finder, "find_spec")]
        found = next(filter(None, (finder.find_spec(name, path, target) for finder in others)), None)
        if path is None:
            added = [os.path.normpath(Path.cwd() / folder) for folder in sys.path if folder not in self._first_path]
            workspace = [] if install_folder(caller) else json.loads(os.environ.get(FOLDERS, "[]"))
            found = found or PathFinder.find_spec(name, [*map(locate, host_path()), *workspace])
            self._note("module", name, added, workspace)
        elif not found:
            self._note("module", name, list(path), [])
        if found and found.origin and found.has_location:
            self._note_file(found.origin)
        return found

    def _audit(self, event: str, arguments: tuple[Any, ...]) -> None:
        if event not in ("open", "os.rename", "ctypes.dlopen"):
            return
        given = arguments[event == "os.rename"]
        if not isinstance(given, str | bytes | os.PathLike):
            return
        path = os.fsdecode(given)
        if event == "ctypes.dlopen":
            is_code, is_written = path.startswith("/"), False
        else:
            is_code, is_written = path.endswith(_SOURCES), event != "open" or arguments[2] & (os.O_WRONLY | os.O_RDWR)
        if is_code and is_written:
            self._note("generated", os.path.normpath(Path.cwd() / path))
        elif is_code and self._user_calling() is not None:
            self._note_file(path)

    def _note_file(self, given: str) -> None:
        path = os.path.normpath(Path.cwd() / given)
        if path not in self.seen and not is_built_in(path):
            self.seen.add(path)
            self._note("file", path, "" if install_folder(path) else content_of(path))  # most will count by version

    def _note(self, *fields: Any) -> None:
        os.write(self._notes, f"{json.dumps(fields)}\n".encode())

    def _user_calling(self) -> str | None:
        """The file whose code is importing or opening something, if it is the user's."""
        frame: FrameType | None = sys._getframe()
        while frame and frame.f_code is not resolve.__code__:
            file = frame.f_code.co_filename
            if file != __file__ and not _is_standard(file):
                return file if self._is_users(file) else None
            frame = frame.f_back
        return "" if frame else None

    def _is_users(self, file: str) -> bool:
        return not is_built_in(file) and (not install_folder(file) or os.path.normpath(file) in self.seen)


def is_built_in(file: str) -> bool:
    """Whether it belongs to Python, torch, Triton, NumPy or kernelmill, and so is not the user's."""
    return file.startswith(_platform()) or _is_standard(file)


@functools.cache
def _platform() -> tuple[str, ...]:
    return f"{PACKAGE}/", *(f"{sys.modules[name].__path__[0]}/" for name in _IN_EVERY_KEY)


def _is_standard(file: str) -> bool:
    return file.startswith(_STANDARD) and "-packages/" not in file


def install_folder(file: str) -> str | None:
    """The folder, such as site-packages, into which pip has put the file."""
    return _install_folder_above(file.rpartition("/")[0]) if file.startswith("/") else None


@functools.cache
def _install_folder_above(folder: str) -> str | None:
    """The outermost, since a distribution may hold copies of others."""
    if not folder:
        return None
    return install_folder(folder) or (folder if any(Path(folder).glob("*.dist-info")) else None)


def _condense(notes: Path, in_image: bool) -> list[Dependency]:
    """Leaves out what only the job could see: what it generated, its scratch folders and the inside of the image."""
    lines = [json.loads(line) for line in dict.fromkeys(notes.read_text().splitlines())]
    generated, now = {line[1] for line in lines if line[0] == "generated"}, Surroundings()
    mounts = [mount.mountpoint for mount in psutil.disk_partitions(all=True) if mount.mountpoint != "/"]

    def lasts(path: str) -> bool:
        is_bound = Path(path).exists() and any(map(Path(path).is_relative_to, mounts))
        return not Path(path).is_relative_to(private_folder()) and (is_bound or not in_image)

    found = []
    for kind, name, *more in (line for line in lines if line[0] != "generated"):
        if kind == "module":
            folders, fallback = (tuple(map(as_stored, filter(lasts, part))) for part in more)
            found.append(Dependency(kind="module", name=name, folders=folders, fallback=fallback))
        elif name not in generated and lasts(name) and (Path(name).exists() or not more[0]):
            found.append(_owner_of(name) or Dependency(kind="file", name=as_stored(name), state=more[0]))
    asked = [
        entry for entry in dict.fromkeys(found) if entry.name.partition(".")[0] not in (*_IN_EVERY_KEY, "kernelmill")
    ]
    return [entry if entry.state else entry.model_copy(update={"state": now.state_of(entry)}) for entry in asked]


def _owner_of(file: str) -> Dependency | None:
    folder = install_folder(file)
    if folder and (name := _owners_in(folder).get(file.removeprefix(f"{folder}/"))):
        return Dependency(kind="distribution", name=name, folders=(as_stored(folder),))
    return None


@functools.cache
def _owners_in(folder: str) -> dict[str, str]:
    """By file, the distribution that installed it."""
    return {
        line.partition(",")[0]: record.parent.name.partition("-")[0]
        for record in Path(folder).glob("*.dist-info/RECORD")
        for line in record.read_text(errors="replace").splitlines()
    }
