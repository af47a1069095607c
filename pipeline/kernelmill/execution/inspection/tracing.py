"""TritonParse's trace of a process's compilations and launches. It slows launches, so no timing process has one."""

import contextlib
import io
import logging
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from triton import knobs
from triton.compiler.compiler import LazyDict


class Trace:
    """Has to be made before the first compilation. It takes over Triton's hooks."""

    def __init__(self, folder: Path) -> None:
        from tritonparse import structured_logging

        self._folder = folder
        structured_logging.init(str(folder / "raw"), enable_trace_launch=True, enable_full_python_source=True)

    def note_launch(self, function: Any, kernel: Any, grid: Sequence[int], arguments: dict[str, Any]) -> None:
        """For a kernel that is compiled and not run. Without a launch, `tritonparseoss info` cannot list it."""
        metadata = LazyDict({"name": kernel.name, "function": None, "stream": 0})
        metadata.add(function.launch_metadata, (grid, kernel.metadata, arguments))
        knobs.runtime.launch_enter_hook(metadata)

    def finish(self) -> bytes:
        """The .ndjson.gz with source mappings; empty if no Triton kernel was compiled."""
        from tritonparse import structured_logging
        from tritonparse.parse.utils import unified_parse

        structured_logging.clear_logging_config()
        if not any((self._folder / "raw").glob("*")):
            return b""
        tempfile.tempdir = str(self._folder)  # it leaves its working folders behind
        logging.disable(logging.INFO)
        with contextlib.redirect_stdout(io.StringIO()):
            unified_parse(str(self._folder / "raw"), out=str(self._folder / "parsed"))
        return b"".join(path.read_bytes() for path in sorted((self._folder / "parsed").glob("*.ndjson.gz")))
