"""What a run has decided, for the Snakemake processes that a cluster starts for it.

They must not decide again: their node has another GPU than the submitting host, and specs/ may have changed since.
"""

from typing import Self

from kernelmill.engine.settings import Settings
from kernelmill.model import Model
from kernelmill.records.base import Record
from kernelmill.workspace.container.binds import Container
from kernelmill.workspace.plan import OpPlan
from kernelmill.workspace.turn import FOLDER

MANIFEST = FOLDER / "manifest.json"


class OpPaths(Model):
    spec: str
    baselines: str
    select: str
    benchmarks: list[str]
    tunings: list[str] = []

    @classmethod
    def of(cls, op: OpPlan) -> Self:
        benchmarks = [str(version.records["benchmark"]) for version in op.versions]
        tunings = [str(version.records["tune"]) for version in op.versions if "tune" in version.records]
        return cls(benchmarks=benchmarks, tunings=tunings, **{stage: str(path) for stage, path in op.records.items()})


class Manifest(Record):
    settings: Settings
    container: Container | None
    ops: dict[str, OpPaths]
