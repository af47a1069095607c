"""Makes one op's records in this process, as the rules would. `check` and the MCP server work this way."""

import contextlib
import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import CancelledError, ThreadPoolExecutor, wait
from pathlib import Path

from kernelmill.engine import Engine
from kernelmill.engine.retry import retrying
from kernelmill.errors import MachineFault
from kernelmill.records.version import WriteRecord
from kernelmill.workflow.job import Job
from kernelmill.workflow.perform import perform, work_on
from kernelmill.workflow.stages import Done
from kernelmill.workspace.layout import Layout, targets_of
from kernelmill.workspace.plan import OpPlan, VersionPlan
from kernelmill.workspace.turn import only_one

_TICK_S = 0.2


class DirectRun:
    """The caller holds the op's turn. `say` gets each job's line."""

    def __init__(self, engine: Engine, gpus: Sequence[str], say: Callable[[str], None]) -> None:
        self._engine, self._gpus, self._say = engine, gpus, say
        self._environment = Layout(engine.settings.device).environment(engine.settings.key)

    def prepare(self, op: OpPlan | None) -> None:
        with only_one("environment"):
            self._make(Job(stage="environment", settings=self._engine.settings, output=self._environment))
        if op:
            self._make(self._job(op, op.records["spec"]), self._environment)

    def advance(self, op: OpPlan, version: VersionPlan, last: str) -> None:
        """Takes the version through its stages, up to the `last`."""
        stages, paths = list(version.records), list(version.records.values())
        jobs = {}
        for at, path in enumerate(paths[: stages.index(last) + 1]):
            after = paths[stages.index("validate") : at] if path.stem == "benchmark" else paths[max(at - 1, 0) : at]
            jobs[path.stem] = self._job(op, path, *after)
        for stage, job in jobs.items():
            if stage == "run" and "validate" in jobs and is_due(job) and WriteRecord.read(job.after[0]).passed:
                with contextlib.suppress(MachineFault):  # then they are tried in turn
                    self._side_by_side(job, jobs["validate"])
            self._make(job, op.records["spec"])

    def _side_by_side(self, run: Job, validate: Job) -> None:
        """The validation does not wait for `run`, and is dropped if that fails."""
        is_dropped = threading.Event()

        def tick() -> None:
            if is_dropped.is_set():
                raise CancelledError

        validate.output.unlink(missing_ok=True)
        with ThreadPoolExecutor(1) as thread:
            started = time.monotonic()
            pending = thread.submit(work_on, validate, self._engine.using(tick=tick), self._gpus)

            def finish() -> Done:
                while not wait([pending], _TICK_S).done:
                    self._engine.tick()
                return pending.result()

            try:
                self._say(perform(run, self._engine.using(keeps_spares=False), self._gpus))
                self._say(perform(validate, self._engine, self._gpus, (started, finish)))
            finally:
                is_dropped.set()

    def compile_for_targets(self, op: OpPlan, version: VersionPlan) -> None:
        self._make(self._job(op, targets_of(version.records["write"]), version.records["write"]))

    def finish(self, op: OpPlan) -> None:
        """The best is chosen only if no version is waiting."""
        self._make(self._job(op, op.records["baselines"]), op.records["spec"])
        if all(path.exists() for version in op.versions for path in version.records.values()):
            benchmarks = [version.records["benchmark"] for version in op.versions]
            self._make(self._job(op, op.records["select"], op.records["baselines"], *benchmarks))

    def _job(self, op: OpPlan, output: Path, *after: Path) -> Job:
        spec = None if output.stem in ("spec", "write") else op.records["spec"]
        settings = self._engine.settings
        return Job(stage=output.stem, settings=settings, output=output, op=op.name, spec=spec, after=after)

    def _make(self, job: Job, *more_inputs: Path) -> None:
        if not is_due(job, *more_inputs):
            return
        job.output.unlink(missing_ok=True)
        retrying(lambda: self._say(perform(job, self._engine, self._gpus)))


def is_due(job: Job, *more_inputs: Path) -> bool:
    """By Snakemake's rule: its record is missing, or older than one that it builds on."""
    if not job.output.exists():
        return True
    return any(path.stat().st_mtime_ns > job.output.stat().st_mtime_ns for path in (*job.after, *more_inputs))
