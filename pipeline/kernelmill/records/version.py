"""The records of one version: write, run, validate, tune, benchmark."""

import re
import shlex
from pathlib import Path
from typing import Any, ClassVar, Literal, Self

from pydantic import JsonValue, model_validator

from kernelmill.errors import KernelFault
from kernelmill.failures import Rejection
from kernelmill.files import digest
from kernelmill.model import Model, Printable, StoredFailure
from kernelmill.records.base import Record
from kernelmill.records.measurement import Chip, CompiledKernel, Timing, Traffic
from kernelmill.records.tuning import Tuning
from kernelmill.spec.case import Case

Verdict = Literal["passed"] | Rejection

SNAPSHOT = "kernel.py"  # beside a version's records


class VersionRecord(Record):
    stage: ClassVar[str]

    op: str
    version: str
    outcome: Verdict | Literal["skipped"]
    reason: Printable | None = None  # one line
    failure: StoredFailure | None = None  # the same as data
    help: str | None = None  # a topic of `kernelmill explain`
    detail: Printable = ""  # the traceback, or the end of what the kernel printed
    transient: bool = False  # a loaded machine could have caused the failure
    scratch: list[str] = []  # the tensors that the kernel kept from one call to the next, such as "int32[528]"

    @property
    def passed(self) -> bool:
        return self.outcome == "passed"

    @property
    def in_words(self) -> str:
        return f"{self.outcome}. {self.reason}" if self.reason else self.outcome

    def beside(self, path: Path) -> Self:
        """For storing at `path`. The engine names a trace or a repro script by its file name alone."""
        files = {name: str(path.parent / file) for name, file in self if name in ("trace", "repro") and file}
        return self.model_copy(update=files)

    @classmethod
    def rejecting(cls, fault: KernelFault, **fields: Any) -> Self:
        told = {"reason": fault.reason, "failure": fault.failure, "help": fault.failure.topic(), "detail": fault.detail}
        return cls(outcome=fault.verdict, transient=fault.transient, **told | fields)

    @model_validator(mode="after")
    def _says_why(self) -> Self:
        if not self.passed and not self.reason:
            raise ValueError("a record that did not pass needs a reason")
        return self


class WriteRecord(VersionRecord):
    stage = "write"

    sha256: str
    structure: str | None = None  # equal for files that are one version
    title: str = ""  # the first line of its docstring
    requires: str | None = None


class RunRecord(VersionRecord):
    stage = "run"

    call: str | None = None  # the arguments, in words
    trace: str | None = None  # TritonParse's, from the workspace
    untraced: str | None = None  # why tracing failed


class Coverage(Model):
    cases: int
    dtypes: list[str]
    sizes: dict[str, list[int]]
    ranges: list[str]
    layouts: list[str]
    most_elements: int  # in one input
    checks: list[str] = []  # beyond the cases
    workloads: list[int]  # those judged, counted from 0
    not_covered: list[str]
    tolerance_used: float  # the worst element's error over its allowance
    refusals: list[str] = []  # this and the next two are only for a spec that was derived from an example
    arithmetic: list[str] = []  # that torch did beside the kernel
    narrower_spec: dict[str, JsonValue] = {}  # the keys that would settle both
    backward: "Coverage | None" = None  # of the cases with a backward pass
    forward_only: bool = False  # the spec has `gradients`, and the version no backward pass

    @property
    def in_words(self) -> str:
        backward = f", and {self.backward.cases} with a backward pass" if self.backward else ""
        return f"{self.cases} cases{backward}" + ", forward only" * self.forward_only


class ValidateRecord(VersionRecord):
    stage = "validate"

    seed: int | None = None
    coverage: Coverage | None = None
    failing_case: Case | None = None  # shrunk
    hints: list[str] = []  # what the failure depends on
    repro: str | None = None  # a script, from the workspace

    @property
    def in_words(self) -> str:
        lines = [
            super().in_words,
            *self.hints,
            *([f"Reproduce: python {shlex.quote(self.repro)}"] if self.repro else []),
        ]
        return "\n  ".join(lines)


class TuneRecord(VersionRecord):
    """Only a version that may have CONFIGS has one."""

    stage = "tune"

    tuning: Tuning = Tuning()
    untuned: str | None = None  # why it has no configs after all
    searched: bool = False  # that takes a clock
    recalled: bool = False  # the search was an earlier run's
    disturbed: bool = False  # by another program or by throttling, so it serves this run alone


class BenchmarkRecord(VersionRecord):
    stage = "benchmark"

    timings: dict[int, Timing] = {}  # by workload, counted from 0
    traffic: dict[int, Traffic] = {}
    chip: Chip | None = None
    compiled: dict[int, list[CompiledKernel]] = {}  # for that chip, with the config that was timed
    configs: dict[int, int] = {}  # by workload, the place in CONFIGS of the one that was timed; left out: the default
    backward: "BenchmarkRecord | None" = None  # the same for both passes together

    @model_validator(mode="after")
    def _measured_only_if_passed(self) -> Self:
        if not self.passed and (self.timings or self.traffic or self.backward):
            raise ValueError("a record that did not pass cannot hold a measurement")
        return self


class KeptCase(Record):
    """A case that `version` failed."""

    version: str
    case: Case

    def keep_in(self, folder: Path) -> None:
        self.write(folder / f"{digest(self.version, self.case.model_dump_json())}.json")


RECORD_OF: dict[str, type[VersionRecord]] = {
    kind.stage: kind for kind in (WriteRecord, RunRecord, ValidateRecord, TuneRecord, BenchmarkRecord)
}


def stages_for(source: bytes) -> list[str]:
    """In order. Only an import can tell whether a file has CONFIGS for `solve`, so `tune` is for all that name both."""
    may_be_tuned = b"CONFIGS" in source and re.search(rb"\bconfig\b", source)
    return [stage for stage in RECORD_OF if may_be_tuned or stage != TuneRecord.stage]
