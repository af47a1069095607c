"""The first round of tuning: one process gives each config a few timed calls, and one of them is judged."""

import contextlib
import statistics
from collections.abc import Iterator

from kernelmill.benchmark.contenders import TimingWorker
from kernelmill.errors import KernelFault
from kernelmill.execution.worker.handle import Worker
from kernelmill.spec.case import Case
from kernelmill.spec.kernel import Kernel
from kernelmill.verify.drawn import DrawnCase
from kernelmill.verify.harness import Harness
from kernelmill.verify.validator import Validator

_CALLS = 4  # the first only warms the GPU up


class Screening:
    """Raises KernelFault for a config's fault. `config` is a place in CONFIGS, or None for the default."""

    def __init__(self, harness: Harness, kernel: Kernel) -> None:
        self._harness, self._worker = harness, TimingWorker(harness, kernel)

    def warm(self, config: int | None, case: Case) -> None:
        """Needs no device to itself."""
        with self._using(config) as worker, self._harness.naming(case):
            worker.ask(self._harness.stage(case).request("warm"))

    def time(self, config: int | None, drawn: DrawnCase) -> float:
        """In microseconds. All calls have the same values, so this can shortlist a config but not crown it."""
        harness, case = self._harness, drawn.case
        room = int(harness.budget.timed_bytes / max(drawn.outline.least_bytes, 1)) - 2
        numbers = range(max(min(_CALLS, room), 2))
        with self._using(config) as worker:
            with harness.naming(case, "timed"):
                staging = harness.exchange.stage(drawn.inputs, case.layouts, [])
                worker.ask(staging.request("rehearse"))
                found = worker.time(harness.exchange.stage_series(dict.fromkeys(numbers, drawn.inputs), case.layouts))
            Validator(harness, worker).judge_timed(drawn, numbers[-1])
        return statistics.median(found.samples_us[1:])

    def close(self) -> None:
        self._worker.close()

    @contextlib.contextmanager
    def _using(self, config: int | None) -> Iterator[Worker]:
        worker = self._worker.with_config(config)
        try:
            yield worker
        except KernelFault:
            self._worker.end()
            raise
