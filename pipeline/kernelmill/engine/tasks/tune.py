"""Finds the best of a version's CONFIGS for each workload, or takes the winners that an earlier run has saved."""

from collections.abc import Sequence
from typing import NamedTuple

from kernelmill.benchmark.contenders import timed_workloads
from kernelmill.benchmark.search import Search
from kernelmill.engine.tasks.verdicts import Facts, decide
from kernelmill.records.tuning import Config, Tuning
from kernelmill.records.version import Coverage, TuneRecord, ValidateRecord
from kernelmill.spec.case import Case
from kernelmill.spec.kernel import Kernel
from kernelmill.verify.harness import Harness


def tune_kernel(
    harness: Harness, kernel: Kernel, judged: ValidateRecord, kept: Sequence[Case], saved: Tuning | None
) -> TuneRecord:
    def work(facts: Facts) -> None:
        assert judged.coverage and judged.seed is not None
        with harness.kernel(kernel) as worker:
            configs, facts["untuned"] = worker.offered_configs()
        if not configs:
            return
        found = _search(harness, kernel, configs, judged.coverage, judged.seed, kept, saved)
        if judged.coverage.backward:
            both = _search(
                harness.with_backward(),
                kernel,
                configs,
                judged.coverage.backward,
                judged.seed,
                kept,
                saved and saved.backward,
            )
            tuning = found.tuning.model_copy(update={"backward": both.tuning})
            found = _Found(tuning, found.recalled and both.recalled, found.disturbed or both.disturbed)
        facts.update(found._asdict(), searched=harness.device.has_clock)

    return decide(harness, kernel, TuneRecord, work)


class _Found(NamedTuple):
    tuning: Tuning
    recalled: bool = False
    disturbed: bool = False


def _search(
    harness: Harness,
    kernel: Kernel,
    configs: list[Config],
    coverage: Coverage,
    seed: int,
    kept: Sequence[Case],
    saved: Tuning | None,
) -> _Found:
    has_clock = harness.device.has_clock
    workloads = timed_workloads(harness, coverage.workloads) if has_clock else coverage.workloads
    search = Search(harness, kernel, configs, workloads, kept, seed)
    if not has_clock:
        return _Found(search.try_without_a_clock())
    if saved and search.upholds(saved):
        return _Found(saved, recalled=True)
    return _Found(search.run(), disturbed=search.was_disturbed)
