"""A compiled kernel's code at each stage, with the line of the kernel file that each line comes from."""

import gzip
import zlib
from pathlib import Path
from typing import Literal, Self

from pydantic import ValidationError

from kernelmill.model import Model

Stage = Literal["ttir", "ttgir", "ptx"]
Lines = list[tuple[str, int | None]]  # without locations and debug sections, so that two versions' can be compared


class Listing(Model):
    stages: dict[Stage, Lines]

    def as_file(self, key: str) -> dict[str, bytes]:
        """By its name beside the version's records. `key` is that of the CompiledKernel."""
        return {_name(key): gzip.compress(self.model_dump_json().encode(), mtime=0)}

    @classmethod
    def read(cls, beside: Path, key: str) -> Self | None:
        """None if it is missing or damaged: no verdict or time depends on it."""
        try:
            return cls.model_validate_json(gzip.decompress((beside.parent / _name(key)).read_bytes()))
        except (OSError, EOFError, zlib.error, ValidationError):
            return None


def _name(key: str) -> str:
    return f"ir/{key}.json.gz"
