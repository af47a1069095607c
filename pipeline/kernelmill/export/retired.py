"""The ops of an earlier export that have no winner any more. Programs call them, so they stay, and run torch."""

import ast
import re
from dataclasses import dataclass
from pathlib import Path

from kernelmill.export.destination import written_earlier
from kernelmill.export.helpers import FOLDER
from kernelmill.spec.model import REFERENCE_FILE

KERNELS_BUILD = "build/torch-universal"  # where the package lies in a repository for `kernels`
_ROUTES = re.compile(rb"^(    (?:training_)?routes=\[\n).*?^(    \],\n)", re.MULTILINE | re.DOTALL)


@dataclass(frozen=True)
class Retired:
    """Made from the earlier files, since the op's spec may be broken or gone."""

    function: str
    files: dict[str, bytes]  # by name, without the kernels


def earlier_ops(folder: Path, package: str) -> dict[str, Retired]:
    """By op, each as it would be without its kernels. The files must have been checked for edits."""
    found, written = {}, written_earlier(folder)
    for name in written:
        if (known := re.fullmatch(rf"(?:{package}|{KERNELS_BUILD})/_ops/(\w+)/__init__\.py", name)) and (
            path := folder / name
        ).exists():
            source, reference = path.read_bytes(), path.with_name(REFERENCE_FILE)
            files = {path.name: _ROUTES.sub(rb"\1\2", source)}
            files |= {reference.name: reference.read_bytes()} if reference.exists() else {}
            helpers = [
                Path(other).relative_to(Path(name).parent)
                for other in written
                if other.startswith(name.replace("__init__.py", f"{FOLDER}/"))
            ]
            files |= {
                str(helper): (path.parent / helper).read_bytes()
                for helper in helpers
                if (path.parent / helper).exists()
            }
            found[str(ast.get_docstring(ast.parse(source))).partition(":")[0]] = Retired(known[1], files)
    return found
