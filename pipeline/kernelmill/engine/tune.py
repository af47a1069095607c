"""Finds the best of a version's CONFIGS for each workload, or takes the winners that an earlier run has saved."""

import contextlib

from kernelmill.bench.contenders import timed_workloads
from kernelmill.bench.search import Search
from kernelmill.engine.job import Job
from kernelmill.engine.verdicts import Facts, decide, kernel_of
from kernelmill.errors import DamagedRecord
from kernelmill.records.tuning import METHOD, SavedTuning
from kernelmill.records.version import TuneRecord, ValidateRecord, WriteRecord
from kernelmill.report.wording import tuning_in_words
from kernelmill.verify.harness import Harness
from kernelmill.workspace.plan import spec_key


def tune_version(job: Job) -> tuple[TuneRecord, str]:
    judged = ValidateRecord.read(job.after[0])

    def work(harness: Harness, facts: Facts) -> None:
        assert judged.coverage and judged.seed is not None
        kernel, device = kernel_of(judged.version, job.output), harness.device
        with harness.kernel(kernel) as worker:
            configs, facts["untuned"] = worker.offered_configs()
        if not configs:
            return
        workloads = (
            timed_workloads(harness, judged.coverage.workloads) if device.has_clock else judged.coverage.workloads
        )
        search = Search(harness, kernel, configs, workloads, job.layout.kept_cases(judged.op), judged.seed)
        if device.has_clock:
            facts.update(_recall_or_search(job, harness, search), searched=True)
        else:
            facts["tuning"] = search.try_without_a_clock()

    record = decide(job, judged, TuneRecord, work)
    return record, tuning_in_words(record) if record.passed else record.in_words


def _recall_or_search(job: Job, harness: Harness, search: Search) -> Facts:
    written = WriteRecord.read(job.output.with_name("write.json"))
    path = job.layout.saved_tuning(written.op, written.version)
    triton = harness.environment.platform.triton
    basis = {"kernel": written.sha256, "spec": spec_key(harness.snapshot), "triton": triton, "method": METHOD}
    with contextlib.suppress(DamagedRecord):
        saved = SavedTuning.read_if_present(path)
        if saved and saved.model_dump(include=set(basis)) == basis and search.upholds(saved.tuning):
            return {"tuning": saved.tuning, "recalled": True}
    tuning = search.run()
    if not search.was_disturbed:
        SavedTuning.model_validate({**basis, "tuning": tuning}).write(path)
    return {"tuning": tuning}
