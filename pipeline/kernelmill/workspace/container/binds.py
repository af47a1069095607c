"""What has to be bound into the container. Apptainer binds the working directory by itself, and little else."""

import os
import tempfile
from collections.abc import Iterable, Iterator
from pathlib import Path

from kernelmill.bundle import PACKAGE
from kernelmill.execution.host import lock_folder
from kernelmill.execution.process.address import private_folder
from kernelmill.workspace.layout import SPECS

_CACHES = ("TRITON_CACHE_DIR", "TRITON_HOME", "TORCHINDUCTOR_CACHE_DIR", "CUDA_CACHE_PATH", "PYTHONPYCACHEPREFIX")
_MOST_HOPS = 40
_SHALLOW = 3  # parts of a path such as /usr/lib, which would hide the image's own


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


def bind_arguments(places: Iterable[str]) -> list[str]:
    """--mount takes a line of CSV, and so any path. --bind would split one at a comma or a colon."""
    quoted = [place.replace('"', '""') for place in _outermost(map(Path, places))]
    return [word for place in quoted for word in ("--mount", f'type=bind,"src={place}","dst={place}"')]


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
