"""What a command comes to, and how it is printed."""

import os
import sys
from dataclasses import dataclass
from typing import Any

FAILED, REFUSED, REJECTED = 1, 2, 3


@dataclass(frozen=True)
class Outcome:
    text: str
    data: Any  # for --json
    status: int = 0


def show(text: str) -> None:
    try:
        print(text, end="\n" * bool(text), flush=True)
    except BrokenPipeError:  # as after `| head`; Python would fail once more, flushing at its exit
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())


def show_progress(line: str | None) -> None:
    if line and line.startswith("kernelmill: "):
        print(line, file=sys.stderr)
