"""Judges and times a kernel against a spec that is no workspace's. It stores nothing."""

from dataclasses import dataclass, field

from kernelmill.authoring.figures import Figures, figures_from
from kernelmill.engine import Engine
from kernelmill.engine.source import inspect_kernel
from kernelmill.engine.values import Op
from kernelmill.records.summary import VersionSummary
from kernelmill.records.version import VersionRecord
from kernelmill.report.gather import outcome_of
from kernelmill.spec.case import Case
from kernelmill.spec.kernel import Kernel


@dataclass(frozen=True)
class Attempt:
    last: VersionRecord  # of the stage that decided
    failed_cases: list[Case] = field(default_factory=list)
    figures: list[Figures] = field(default_factory=list)

    @property
    def summary(self) -> VersionSummary:
        return VersionSummary(**outcome_of(self.last))


def try_kernel(engine: Engine, op: Op, kernel: Kernel, *, only_run: bool = False) -> Attempt:
    if not (written := inspect_kernel(op.snapshot.spec.op, kernel)).passed:
        return Attempt(written)
    if not (ran := engine.run(op, kernel, written.requires).value).passed or only_run:
        return Attempt(ran)
    judged = engine.validate(op, kernel)
    if not judged.value.coverage:
        return Attempt(judged.value, judged.failed_cases)
    if not (timed := engine.benchmark(op, kernel, judged.value.coverage).value).passed:
        return Attempt(timed)
    return Attempt(timed, figures=figures_from(op.snapshot.spec, timed, engine.time_baselines(op).value))
