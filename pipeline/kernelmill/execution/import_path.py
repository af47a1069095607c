"""Where the user's modules are: on the host, and as a process in the container sees them.

The host's folders of modules are bound under HOST_ROOT, since at their own paths they could hide the image's. They
serve only what the image lacks. Paths are stored as the host has them, and relative if they are in the workspace.
"""

import contextlib
import os
import re
import site
from pathlib import Path

HOST_PATH = "_KERNELMILL_HOST_PATH"  # the variable that lists those folders, in the container
HOST_ROOT = "/.host"


def default_path() -> list[str]:
    """Where a new Python on the host would look. This process's own `sys.path` may be older, or added to."""
    if HOST_PATH in os.environ:
        return host_path()
    given = os.environ.get("PYTHONPATH")
    folders = [Path.cwd() / folder for folder in given.split(os.pathsep)] if given else []
    for folder in map(
        Path, [*([site.getusersitepackages()] if site.ENABLE_USER_SITE else []), *site.getsitepackages()]
    ):
        lines = [line.rstrip() for file in sorted(folder.glob("*.pth")) for line in _text(file).splitlines()]
        folders += [folder, *(folder / line for line in lines if line and not line.startswith(("#", "import")))]
        # Some editable installs are found by a generated import hook, which holds the paths of their packages.
        hooked = [
            path for file in sorted(folder.glob("*editable*.py")) for path in re.findall(r"'(/[^']+)'", _text(file))
        ]
        folders += [Path(path.removesuffix("/__init__.py")).parent for path in hooked]
    return list(dict.fromkeys(map(os.path.normpath, folders)))


def host_path() -> list[str]:
    """Empty outside the container."""
    return list(filter(None, os.environ.get(HOST_PATH, "").split(os.pathsep)))


def locate(stored: str) -> str:
    """Where this process finds it."""
    path = Path.cwd() / stored
    return f"{HOST_ROOT}{path}" if any(map(path.is_relative_to, host_path())) else str(path)


def as_stored(found: str) -> str:
    path = Path(found.removeprefix(HOST_ROOT))
    return str(path.relative_to(Path.cwd()) if path.is_relative_to(Path.cwd()) else path)


def _text(file: Path) -> str:
    with contextlib.suppress(OSError):
        return os.fsdecode(file.read_bytes())
    return ""
