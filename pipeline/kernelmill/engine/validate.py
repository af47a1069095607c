"""Judges a version on the cases that were failed before, on generated cases and on every workload."""

import secrets
from pathlib import Path

from kernelmill.engine.job import Job
from kernelmill.engine.verdicts import Facts, decide, kernel_of
from kernelmill.errors import KernelFault
from kernelmill.records.version import RunRecord, ValidateRecord
from kernelmill.verify import kept_cases
from kernelmill.verify.harness import Harness, Kernel
from kernelmill.verify.hints import Hint, hints_for, locate_stray_access
from kernelmill.verify.repro import write_repro
from kernelmill.verify.shrink import Finding, shrink
from kernelmill.verify.validation import Validation


def validate_version(job: Job) -> tuple[ValidateRecord, str]:
    ran = RunRecord.read(job.after[0])
    seed = secrets.randbits(48) if job.settings.seed is None else job.settings.seed
    folder = job.layout.kept_cases(ran.op)

    def work(harness: Harness, facts: Facts) -> None:
        kernel = kernel_of(ran.version, job.output)
        validation = Validation(harness, kernel, seed, kept_cases.replayed(folder, ran.version, harness.spec))
        facts["seed"] = seed
        try:
            facts["coverage"] = validation.run()
        except KernelFault as fault:
            case = facts["failing_case"] = validation.failing_case
            if not case or fault.transient or fault.verdict not in ("wrong", "crashed"):
                raise
            finding = shrink(harness, kernel, case, fault)
            facts.update(_lesson(harness, kernel, finding, job.output.parent))
            raise finding.fault from None

    record = decide(job, ran, ValidateRecord, work)
    if record.failing_case and record.outcome in ("wrong", "crashed", "timeout", "disqualified"):
        kept_cases.keep(folder, ran.version, record.failing_case)
    return record, f"passed {record.coverage.cases} cases" if record.coverage else record.in_words


def _lesson(harness: Harness, kernel: Kernel, finding: Finding, folder: Path) -> Facts:
    hints, interpret = hints_for(harness, kernel, finding), not harness.device.has_clock
    if finding.fault.symptom == "memory" and not interpret and (stray := locate_stray_access(harness, kernel, finding)):
        hints, interpret = [Hint(f"Under the interpreter it {stray}."), *hints], True
    repro = write_repro(harness, finding, folder, interpret=interpret)
    topic = finding.fault.failure.topic(tuple(hint.topic for hint in hints))
    return {"failing_case": finding.case, "hints": [hint.text for hint in hints], "help": topic, "repro": str(repro)}
