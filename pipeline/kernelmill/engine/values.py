"""What the engine is given, and what it gives back."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Generic, TypeVar

from kernelmill.engine.settings import Settings
from kernelmill.records.dependencies import Dependency
from kernelmill.records.environment import EnvironmentRecord
from kernelmill.records.op import SpecRecord
from kernelmill.records.version import BenchmarkRecord, VersionRecord
from kernelmill.spec.case import Case
from kernelmill.spec.example import Example
from kernelmill.spec.kernel import Kernel

Value = TypeVar("Value", covariant=True)


@dataclass(frozen=True)
class Op:
    snapshot: SpecRecord
    environment: EnvironmentRecord
    example: Example | None = None  # only an op that is no workspace's has one


@dataclass(frozen=True)
class Version:
    """A kernel that has been through all its stages."""

    kernel: Kernel
    records: Mapping[str, VersionRecord]  # by stage
    identity: str  # changes when it is timed again
    imports: str = ""  # a hash of the other code that it loads

    @property
    def benchmark(self) -> BenchmarkRecord:
        record = self.records["benchmark"]
        assert isinstance(record, BenchmarkRecord)
        return record

    @property
    def with_backward(self) -> "Version | None":
        """With the figures of both passes as its benchmark."""
        both = self.benchmark.backward
        return replace(self, records={**self.records, "benchmark": both}) if both else None


@dataclass(frozen=True)
class Request:
    task: str  # MODULE:FUNCTION in engine/tasks
    settings: Settings
    op: Op | None
    arguments: tuple[Any, ...]
    keeps_spares: bool = False


@dataclass(frozen=True)
class Answer(Generic[Value]):
    value: Value
    files: dict[str, bytes] = field(default_factory=dict)  # that belong beside the record, which names them so
    failed_cases: list[Case] = field(default_factory=list)  # worth trying first from now on
    loaded: list[Dependency] = field(default_factory=list)  # the answer holds while these are unchanged
