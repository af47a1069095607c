"""The engine validates, times and ranks kernels. Every front end calls it, with values in memory.

It imports no torch. The work is done by a judge: a warm process that holds the oracle and starts a worker for each
kernel. Each method raises KernelmillError if the spec or the machine is at fault; a kernel's fault is in the record.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Self

from kernelmill.engine.judges import ask_judge
from kernelmill.engine.settings import Settings
from kernelmill.engine.values import Answer, Op, Request, Version
from kernelmill.records.environment import EnvironmentRecord
from kernelmill.records.night import OpNight
from kernelmill.records.op import BaselinesRecord, Behaviour, SelectRecord, SpecRecord
from kernelmill.records.survey import SurveyRecord
from kernelmill.records.targets import TargetsRecord
from kernelmill.records.tuning import Tuning
from kernelmill.records.version import BenchmarkRecord, Coverage, RunRecord, TuneRecord, ValidateRecord, WriteRecord
from kernelmill.spec.case import Case
from kernelmill.spec.kernel import Kernel


@dataclass(frozen=True)
class Engine:
    settings: Settings
    variables: Mapping[str, str] = field(default_factory=dict)  # for its processes: their GPU, and what they end with
    log: Path | None = None  # gets what the judge and the kernels print
    tick: Callable[[], None] = lambda: None  # is called often during a wait, and may raise to cancel the request
    keeps_spares: bool = False  # between requests, workers wait with their CUDA contexts made

    def using(self, **changes: Any) -> Self:
        return replace(self, **changes)

    def probe(self) -> Answer[EnvironmentRecord]:
        """Proves that Triton works on the device, and measures its ceilings."""
        return self._ask("environment:probe_environment", None)

    def try_reference(self, op: Op) -> Answer[SpecRecord]:
        return self._ask("spec:try_reference", op)

    def study_reference(self, op: Op) -> Answer[Behaviour]:
        return self._ask("spec:study_reference", op)

    def run(self, op: Op, kernel: Kernel, requires: str | None) -> Answer[RunRecord]:
        """Calls the kernel once, on a small case and under a trace."""
        return self._ask("run:run_kernel", op, kernel, requires)

    def validate(
        self, op: Op, kernel: Kernel, kept: Sequence[Case] = (), *, quick: bool = False
    ) -> Answer[ValidateRecord]:
        """`kept` are tried first. A `quick` validation tries only small cases, so its pass is no verdict."""
        return self._ask("validate:validate_kernel", op, kernel, self.settings.seed, kept, quick)

    def tune(
        self, op: Op, kernel: Kernel, judged: ValidateRecord, kept: Sequence[Case] = (), saved: Tuning | None = None
    ) -> Answer[TuneRecord]:
        """`saved` spares the search, if its winners are still right."""
        return self._ask("tune:tune_kernel", op, kernel, judged, kept, saved)

    def benchmark(
        self, op: Op, kernel: Kernel, coverage: Coverage, tuning: Tuning | None = None
    ) -> Answer[BenchmarkRecord]:
        """Times it on the workloads that it was judged on. Without a GPU it counts their traffic."""
        return self._ask("benchmark:benchmark_kernel", op, kernel, coverage, tuning or Tuning())

    def time_baselines(self, op: Op) -> Answer[BaselinesRecord]:
        return self._ask("baselines:time_baselines", op)

    def select(
        self,
        op: Op,
        versions: Sequence[Version],
        baselines: BaselinesRecord,
        last: SelectRecord | None,
        best: str | None,
    ) -> Answer[SelectRecord]:
        """Times the leaders in turns, unless the `last` selection has. The `best` so far wins a tie."""
        return self._ask("select:select_best", op, versions, baselines, last, best)

    def compare(
        self,
        op: Op,
        versions: Sequence[Version],
        baselines: BaselinesRecord,
        chosen: SelectRecord,
        last: OpNight | None,
    ) -> Answer[OpNight]:
        """Holds tonight's results against the `last` night's."""
        return self._ask("compare:compare_with_history", op, self.settings, versions, baselines, chosen, last)

    def survey(
        self, op: Op, kernel: Kernel, forward: Sequence[int], backward: Sequence[int], count: int
    ) -> Answer[SurveyRecord]:
        """Times those of its CONFIGS, for each pass, at `count` points. A point needs a time of the pass's first."""
        return self._ask("survey:survey_domain", op, kernel, forward, backward, count)

    def compile_for_targets(self, op: Op, kernel: Kernel, written: WriteRecord) -> Answer[TargetsRecord]:
        return self._ask("targets:compile_for_targets", op, kernel, written)

    def _ask(self, task: str, op: Op | None, *arguments: Any) -> Answer[Any]:
        return ask_judge(
            Request(task, self.settings, op, arguments, self.keeps_spares), self.variables, self.log, self.tick
        )
