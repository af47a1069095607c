"""Python imports this at its start, since `capture` puts the folder on PYTHONPATH. It waits for the import of torch."""

import importlib.machinery
import importlib.util
import os
import sys
from pathlib import Path
from types import ModuleType
from typing import Any

_HERE = Path(__file__).parent


def _load(found: importlib.machinery.ModuleSpec | None) -> None:
    if found and found.loader:
        sys.modules[found.name] = importlib.util.module_from_spec(found)
        found.loader.exec_module(sys.modules[found.name])


def _record(_: ModuleType) -> None:
    if "kernelmill" not in sys.modules:
        _load(importlib.util.spec_from_file_location("kernelmill", _HERE.parents[2] / "__init__.py"))
    importlib.import_module("kernelmill.capture.inside.process").start(Path(_folder))


def _stay_eager(dynamo: Any) -> None:
    """torch.compile returns its usual wrapper, which runs the code as it is, whatever stance the script asks for."""
    set_stance = dynamo.set_stance
    set_stance("force_eager")
    dynamo.set_stance = lambda *_, **__: set_stance("force_eager")


_AFTER = {"torch": _record, "torch._dynamo": _stay_eager}  # the second takes seconds, and many scripts never import it


class _AfterImport:
    def find_spec(self, name: str, path: Any = None, *_: Any) -> importlib.machinery.ModuleSpec | None:
        found = importlib.machinery.PathFinder.find_spec(name, path) if name in _AFTER else None
        if found and found.loader:
            run = found.loader.exec_module

            def run_and_follow(module: ModuleType) -> None:
                run(module)
                _AFTER[name](module)

            found.loader.exec_module = run_and_follow  # type: ignore[method-assign]
        return found


if _folder := os.environ.get("KERNELMILL_CAPTURE", ""):
    sys.meta_path.insert(0, _AfterImport())
    _load(importlib.machinery.PathFinder.find_spec("sitecustomize", [at for at in sys.path if Path(at) != _HERE]))
