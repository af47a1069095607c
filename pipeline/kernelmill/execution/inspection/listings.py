"""A compiled kernel's TTIR, TTGIR and PTX, mapped to the lines of its file by TritonParse."""

import logging
import re
from pathlib import Path
from typing import Any

import triton

from kernelmill.records.listing import Lines, Listing, Stage

_LOCATION = re.compile(r' loc\((?:[^()"]|"[^"]*"|\((?:[^()"]|"[^"]*")*\))*\)')
_PTX_NOISE = re.compile(r"\s*(//|\.loc\s|\.file\s|\$L__(tmp|func_)|$)")
_TRITONS_OWN = f"/{Path(triton.__file__).parent.name}/language/"


def listing_of(kernel: Any) -> Listing:
    from tritonparse.parse.trace_processor import generate_source_mappings

    logging.getLogger("tritonparse.SourceMapping").setLevel(logging.ERROR)  # it warns of each constant with no line
    stages: dict[Stage, Lines] = {}
    mappings: list[Any] = []
    for stage in ("ttir", "ttgir", "ptx"):
        if text := kernel.asm.get(stage):  # Gluon has no TTIR
            mappings.append(generate_source_mappings(text, stage, list(mappings)))
            lines = [(line, _own_line(mappings[-1].get(str(at)))) for at, line in enumerate(text.splitlines(), 1)]
            stages[stage] = _plain_ptx(_asm_at_its_start(lines)) if stage == "ptx" else _plain_mlir(lines)
    return Listing(stages=stages)


def _own_line(place: dict[str, Any] | None) -> int | None:
    """The file's name says nothing: a kernel from Triton's cache keeps that of whoever compiled it first."""
    for file, line in ("file", "line"), ("inlined_at_file", "inlined_at_line"):
        if place and place.get(file) and _TRITONS_OWN not in place[file] and not place[file].endswith("standard.py"):
            return place.get(line) or None
    return None


def _asm_at_its_start(lines: Lines) -> Lines:
    """Triton 3.9 gives each line of an inline asm, such as a load, a source line one higher than the last."""
    fixed, is_inside, start = [], False, None
    for text, line in lines:
        if text.endswith(" inline asm"):
            is_inside, start = text.endswith("// begin inline asm"), None
        start = start or (line if is_inside else None)
        fixed.append((text, start or line))
    return fixed


def _plain_mlir(lines: Lines) -> Lines:
    return [(_LOCATION.sub("", text), line) for text, line in lines if text.strip() and not text.startswith("#loc")]


def _plain_ptx(lines: Lines) -> Lines:
    end = next((at for at, (text, _) in enumerate(lines) if text.strip().startswith(".section")), len(lines))
    return [(text.expandtabs(4).rstrip(), line) for text, line in lines[:end] if not _PTX_NOISE.match(text)]
