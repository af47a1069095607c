"""What has to be bound into the container. Apptainer binds the working directory by itself, and little else."""

import itertools
import os
import shlex
import tempfile
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Self

from kernelmill.bundle import PACKAGE
from kernelmill.errors import UsageError
from kernelmill.execution.host import lock_folder
from kernelmill.execution.import_path import HOST_PATH, HOST_ROOT, default_path
from kernelmill.execution.process.address import private_folder
from kernelmill.model import Model
from kernelmill.spec.loader import SPECS
from kernelmill.workspace.container.image import runtime

IMAGE_PYTHON = "python3"

_CACHES = ("TRITON_CACHE_DIR", "TRITON_HOME", "TORCHINDUCTOR_CACHE_DIR", "CUDA_CACHE_PATH", "PYTHONPYCACHEPREFIX")
# They name the host's programs and folders, which the image lacks or has others of.
_THE_HOSTS = ("CC", "CPATH", "CPLUS_INCLUDE_PATH", "CXX", "C_INCLUDE_PATH", "LIBRARY_PATH", "PYTHONHOME", "PYTHONPATH")
_MOST_HOPS = 40
_SHALLOW = 3  # parts of a path such as /usr/lib, which would hide the image's own


class Container(Model):
    image: str
    flags: str = ""  # the user's own, for Apptainer
    binds: list[str]
    host_path: list[str] = []  # the folders of the host's modules

    @classmethod
    def of(cls, image: Path, flags: str = "") -> Self:
        return cls(image=str(image), flags=flags, binds=workspace_binds(), host_path=default_path())

    @property
    def variables(self) -> dict[str, str]:
        return {HOST_PATH: os.pathsep.join(self.host_path)}

    def arguments(self, *, with_gpu: bool) -> list[str]:
        """Apptainer's, on this host."""
        present = [Path(folder) for folder in self.host_path if Path(folder).is_dir()]
        modules = [_mount(str(f), f"{HOST_ROOT}{f}", "ro") for f in present if set(present).isdisjoint(f.parents)]
        return [
            *["--nv"] * with_gpu,
            *bind_arguments([*self.binds, *node_binds()]),
            *itertools.chain(*modules),
            *shlex.split(self.flags),
        ]

    def command(self, *, with_gpu: bool) -> list[str]:
        """What stands before a command to run it in the container."""
        if not (program := runtime()):
            raise UsageError("`apptainer` is not on this node's PATH: load its module, or give --config container=off")
        return [program, "exec", "--home", str(Path.cwd()), *self.arguments(with_gpu=with_gpu), self.image]


def without_the_hosts() -> list[str]:
    """What stands before a command in the container, to which Apptainer passes on all of the host's variables."""
    leaks = [word for name in _THE_HOSTS if name in os.environ for word in ("-u", name)]
    return ["env", *leaks] if leaks else []


def workspace_binds() -> list[str]:
    """The package, and all that the workspace's symbolic links lead to. The same on every node."""
    folders = [Path(name) for name in ("specs", "results", "reports", ".triton")]
    links = [*folders, *(path for folder in folders[:3] for path in folder.glob("*"))]
    links += Path("reports").glob("*/history")
    links += [file for op in SPECS.glob("*") if op.is_dir() for file in op.iterdir()]
    return _outermost([PACKAGE, *(place for link in links for place in _way_of(link))])


def node_binds() -> list[str]:
    """The folders for locks, sockets, temporary files and caches on this host. Makes those that are missing."""
    caches = [Path(os.environ[name]).absolute() for name in _CACHES if os.environ.get(name)]
    for cache in caches:
        cache.mkdir(parents=True, exist_ok=True)
    places = [private_folder(), lock_folder().absolute(), Path(tempfile.gettempdir()), *caches]
    return _outermost([*places, *(place.resolve() for place in places)])


def bind_arguments(places: Iterable[str], *, with_workspace: bool = False) -> list[str]:
    bound = [*_outermost(map(Path, places)), *[str(Path.cwd())] * with_workspace]
    return [word for place in bound for word in _mount(place, place)]


def _mount(source: str, target: str, *options: str) -> list[str]:
    """--mount takes a line of CSV, and so any path. --bind would split one at a comma or a colon."""
    source, target = source.replace('"', '""'), target.replace('"', '""')
    return ["--mount", ",".join(["type=bind", f'"src={source}"', f'"dst={target}"', *options])]


def _way_of(link: Path) -> Iterator[Path]:
    """Each place that a link passes through, as it is named and as it really is. A file brings its folder."""
    if not (link.is_symlink() and link.exists()):
        return
    for _ in range(_MOST_HOPS):
        link = Path(os.path.normpath(link.parent.resolve() / link.readlink()))
        whole_folder = not link.is_dir() and len(link.parent.parts) > _SHALLOW
        place = link.parent if whole_folder else link
        yield from (place, place.resolve())
        if not link.is_symlink():
            return


def _outermost(places: Iterable[Path]) -> list[str]:
    found = {place for place in places if place.exists()} | {Path.cwd()}
    return sorted(str(place) for place in found - {Path.cwd()} if found.isdisjoint(place.parents))
