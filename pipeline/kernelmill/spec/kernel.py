"""A kernel to be judged."""

from dataclasses import dataclass
from typing import NamedTuple


class Excerpt(NamedTuple):
    file: str
    first_line: int
    text: str | bytes


@dataclass(frozen=True)
class Kernel:
    """A file that defines `solve`, called with its default or with the config at that place in its CONFIGS."""

    file: str
    source: bytes
    config: int | None = None
    excerpts: tuple[Excerpt, ...] = ()  # the user's code, where `source` only unpacks a callable

    @property
    def version(self) -> str:
        return self.file.removesuffix(".py")
