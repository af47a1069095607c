"""Whether a version builds for other GPUs. It is compiled there with its default config, and not run."""

from typing import Literal

from kernelmill.model import Model
from kernelmill.records.base import Record


class Build(Model):
    """The figures are the most of any kernel on any workload, and in each width of dtype."""

    outcome: Literal["builds", "does not fit", "fails", "not tried"]
    reason: str | None = None
    registers: int | None = None
    spilled_bytes: int | None = None
    shared_bytes: int | None = None


class TargetsRecord(Record):
    op: str
    version: str
    builds: dict[str, Build]  # by target
