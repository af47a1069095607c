"""Finds the best of a version's CONFIGS for each workload, or takes the winners that an earlier run has saved."""

import contextlib

from kernelmill.errors import DamagedRecord
from kernelmill.judge.rig import Rig
from kernelmill.records.tuning import METHOD, SavedTuning
from kernelmill.records.version import TuneRecord, ValidateRecord, WriteRecord
from kernelmill.reporting.wording import tuning_in_words
from kernelmill.stages.contests import timed_workloads
from kernelmill.stages.job import Job
from kernelmill.stages.search import Search
from kernelmill.stages.verdicts import Facts, decide, subject_of
from kernelmill.workspace.plan import spec_key


def tune_version(job: Job) -> tuple[TuneRecord, str]:
    judged = ValidateRecord.read(job.after[0])

    def work(rig: Rig, facts: Facts) -> None:
        assert judged.coverage and judged.seed is not None
        subject, device = subject_of(judged.version, job.output), rig.device
        with rig.kernel(subject) as candidate:
            configs, facts["untuned"] = candidate.offered_configs()
        if not configs:
            return
        workloads = timed_workloads(rig, judged.coverage.workloads) if device.has_clock else judged.coverage.workloads
        search = Search(rig, subject, configs, workloads, job.layout.kept_cases(judged.op), judged.seed)
        if device.has_clock:
            facts.update(_recall_or_search(job, rig, search), searched=True)
        else:
            facts["tuning"] = search.try_without_a_clock()

    record = decide(job, judged, TuneRecord, work)
    return record, tuning_in_words(record) if record.passed else record.in_words


def _recall_or_search(job: Job, rig: Rig, search: Search) -> Facts:
    written = WriteRecord.read(job.output.with_name("write.json"))
    path = job.layout.saved_tuning(written.op, written.version)
    triton = rig.environment.platform.triton
    basis = {"kernel": written.sha256, "spec": spec_key(rig.snapshot), "triton": triton, "method": METHOD}
    with contextlib.suppress(DamagedRecord):
        saved = SavedTuning.read_if_present(path)
        if saved and saved.model_dump(include=set(basis)) == basis and search.upholds(saved.tuning):
            return {"tuning": saved.tuning, "recalled": True}
    tuning = search.run()
    if not search.was_disturbed:
        SavedTuning.model_validate({**basis, "tuning": tuning}).write(path)
    return {"tuning": tuning}
