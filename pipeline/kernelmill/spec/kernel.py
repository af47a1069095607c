"""A kernel to be judged."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Kernel:
    """A file that defines `solve`, called with its default or with the config at that place in its CONFIGS."""

    file: str
    source: bytes
    config: int | None = None

    @property
    def version(self) -> str:
        return self.file.removesuffix(".py")
