"""Which entry of knowledge/errors.md helps with a failure."""

import re
from collections.abc import Sequence

# The first that matches the verdict, the reason and the hints. Each verdict ends with one that always does.
TOPICS = (
    ("no-solve", r"^invalid"),
    ("hang", r"^timeout"),
    ("unsupported", r"^unsupported"),
    ("torch-arithmetic", r"^disqualified.*leaves arithmetic"),
    ("own-result", r"^disqualified"),
    ("large-offsets", r"overflows 32 bits|offsets in int64"),
    ("streams", r"caller's stream|side stream"),
    ("strides", r"is contiguous"),
    ("out-of-bounds", r"not its own|illegal memory|misaligned address|\b(?:reads|writes|updates) .* of \w+"),
    ("block-sizes", r"^crashed.*(?:power of 2|arange|numel)"),
    ("resources", r"^crashed.*(?:OutOfResources|shared memory|of the grid|invalid argument)"),
    ("compile-errors", r"^crashed"),
    ("autotune", r"autotune config"),
    ("shape-and-dtype", r"but the reference returns"),
    ("own-result", r"changes its input|earlier call|memory of its input"),
    ("unwritten", r"never written"),
    ("masked-lanes", r"is a power of two|is whole blocks|padding"),
    ("precision", r"too (?:large|small) throughout|mean error|check the dtype|overflow|cancellation|-inf minus"),
    ("wrong-values", r"^wrong"),
)


def topic_for(verdict: str | None, reason: str | None, hints: Sequence[str] = ()) -> str | None:
    if verdict in (None, "passed", "skipped"):
        return None
    text = " ".join([str(verdict), reason or "", *hints])
    return next(topic for topic, pattern in TOPICS if re.search(pattern, text, re.DOTALL))
