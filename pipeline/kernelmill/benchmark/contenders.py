"""What the stages that time have in common: entering versions and baselines for a comparison."""

import functools
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace

from kernelmill.benchmark.comparison import Comparison, Contender
from kernelmill.errors import KernelFault
from kernelmill.execution.worker.handle import Worker
from kernelmill.records.measurement import Timing
from kernelmill.spec.kernel import Kernel
from kernelmill.verify.cases.sizes import fits
from kernelmill.verify.harness import Harness
from kernelmill.verify.retry import retrying_alone

_CHECKS_UNDER_FLOOR = 8


class TimingWorker:
    """One process for all of a kernel's configs. It starts at its first use, and again after `end`."""

    def __init__(self, harness: Harness, kernel: Kernel) -> None:
        self._harness, self._kernel = harness, kernel
        self._worker: Worker | None = None

    def with_config(self, config: int | None) -> Worker:
        self._worker = self._worker or self._harness.kernel(self._kernel, "time").__enter__()
        self._worker.config = config
        return self._worker

    def end(self) -> None:
        """After a fault: the next config must not inherit a broken context or a half-written buffer."""
        if self._worker:
            self._worker.close()
            self._worker = None

    def close(self) -> None:
        self.end()
        self._harness.release()


def version_contender(
    harness: Harness, kernel: Kernel, workloads: Collection[int], configs: Mapping[int, int] | None = None
) -> Contender:
    return Contender(
        kernel.version, functools.partial(harness.kernel, kernel, "time"), workloads, configs=configs or {}
    )


def timed_workloads(harness: Harness, judged: Collection[int]) -> list[int]:
    """Those of the judged ones that the device has room for at their full size."""
    return [index for index in judged if fits(harness.spec, harness.spec.workload_cases[index], harness.budget)]


def baseline_contender(harness: Harness, name: str, workloads: Collection[int], *, is_judged: bool = True) -> Contender:
    function = harness.spec.baselines.get(name, harness.spec.reference)
    start = functools.partial(harness.baseline, function, torch_compile=name == "compile")
    return Contender(name, start, workloads, is_baseline=True, is_judged=is_judged)


def time_alone(harness: Harness, contender: Contender) -> dict[int, Timing]:
    """Raises KernelFault."""
    Comparison(harness, [contender]).run()
    _time_suspects_again(harness, contender)
    return contender.timings


def time_together(harness: Harness, contenders: Sequence[Contender]) -> None:
    """Each ends with its timings or with a fault. After one's fault the others start over."""
    field = list(contenders)
    while field:
        try:
            retrying_alone(harness, functools.partial(_hold, harness, field))
            return
        except KernelFault as fault:
            (loser,) = [contender for contender in field if contender.fault is fault]
            loser.timings = {}
            field.remove(loser)


def _hold(harness: Harness, field: list[Contender]) -> None:
    Comparison(harness, field).run()
    for contender in field:
        _time_suspects_again(harness, contender)


def _time_suspects_again(harness: Harness, contender: Contender) -> None:
    """A time under half the floor has to come again from a new process, with more of its calls judged."""
    suspects = [index for index, timing in contender.timings.items() if "under_floor" in timing.doubts]
    if suspects and not contender.is_baseline:
        again = replace(contender, workloads=suspects)
        try:
            Comparison(harness, [again], _CHECKS_UNDER_FLOOR).run()
        finally:
            contender.fault = again.fault
        contender.timings |= again.timings
