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


class _AfterTorch:
    def find_spec(self, name: str, *_: Any) -> importlib.machinery.ModuleSpec | None:
        found = importlib.machinery.PathFinder.find_spec(name) if name == "torch" else None
        if found and found.loader:
            run = found.loader.exec_module

            def run_and_record(module: ModuleType) -> None:
                run(module)
                if "kernelmill" not in sys.modules:
                    _load(importlib.util.spec_from_file_location("kernelmill", _HERE.parents[2] / "__init__.py"))
                importlib.import_module("kernelmill.capture.inside.recorder").start(Path(_folder))

            found.loader.exec_module = run_and_record  # type: ignore[method-assign]
        return found


if _folder := os.environ.get("KERNELMILL_CAPTURE", ""):
    sys.meta_path.insert(0, _AfterTorch())
    _load(importlib.machinery.PathFinder.find_spec("sitecustomize", [at for at in sys.path if Path(at) != _HERE]))
