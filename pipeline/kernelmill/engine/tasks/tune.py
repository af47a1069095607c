"""Finds the best of a version's CONFIGS for each workload, or takes the winners that an earlier run has saved."""

from collections.abc import Sequence

from kernelmill.benchmark.contenders import timed_workloads
from kernelmill.benchmark.search import Search
from kernelmill.engine.tasks.verdicts import Facts, decide
from kernelmill.records.tuning import Tuning
from kernelmill.records.version import TuneRecord, ValidateRecord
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
        has_clock, covered = harness.device.has_clock, judged.coverage.workloads
        workloads = timed_workloads(harness, covered) if has_clock else covered
        search = Search(harness, kernel, configs, workloads, kept, judged.seed)
        if not has_clock:
            facts["tuning"] = search.try_without_a_clock()
        elif saved and search.upholds(saved):
            facts.update(tuning=saved, searched=True, recalled=True)
        else:
            facts.update(tuning=search.run(), searched=True, disturbed=search.was_disturbed)

    return decide(harness, kernel, TuneRecord, work)
