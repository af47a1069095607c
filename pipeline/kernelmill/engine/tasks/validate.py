"""Judges a version on the cases that were failed before, on generated cases and on every workload."""

import secrets
from collections.abc import Sequence

from kernelmill.engine.tasks.verdicts import Facts, decide
from kernelmill.errors import KernelFault
from kernelmill.records.version import Coverage, ValidateRecord
from kernelmill.spec.case import Case
from kernelmill.spec.kernel import Kernel
from kernelmill.verify.harness import Harness
from kernelmill.verify.hints import Hint, hints_for, locate_stray_access
from kernelmill.verify.repro import SCRIPT, repro_files
from kernelmill.verify.shrink import Finding, shrink
from kernelmill.verify.validation import Validation


def validate_kernel(
    harness: Harness, kernel: Kernel, chosen_seed: int | None, kept: Sequence[Case], quick: bool
) -> ValidateRecord:
    seed = secrets.randbits(48) if chosen_seed is None else chosen_seed

    def judge(each: Harness, own_seed: int, facts: Facts) -> Coverage:
        validation = Validation(each, kernel, own_seed, kept)
        try:
            return validation.run_quickly() if quick else validation.run()
        except KernelFault as fault:
            case = facts["failing_case"] = validation.failing_case
            if not case or fault.transient or fault.verdict not in ("wrong", "crashed"):
                raise
            finding = shrink(each, kernel, case, fault, validation.passed_cases)
            facts.update(_lesson(each, kernel, finding))
            raise finding.fault from None

    def work(facts: Facts) -> None:
        facts["seed"] = seed
        coverage, gradients = judge(harness, seed, facts), harness.spec.gradients
        if gradients and harness.has_backward(kernel):
            coverage = coverage.model_copy(update={"backward": judge(harness.with_backward(), seed + 1, facts)})
        elif gradients and harness.example:
            raise KernelFault("forward-only", input=" and ".join(gradients))
        facts["coverage"] = coverage.model_copy(update={"forward_only": bool(gradients and not coverage.backward)})

    record = decide(harness, kernel, ValidateRecord, work)
    if record.failing_case and record.outcome in ("wrong", "crashed", "timeout", "disqualified"):
        harness.failed_cases.append(record.failing_case)
    return record


def _lesson(harness: Harness, kernel: Kernel, finding: Finding) -> Facts:
    hints, interpret = hints_for(harness, kernel, finding), not harness.device.has_clock
    if finding.fault.symptom == "memory" and not interpret and (stray := locate_stray_access(harness, kernel, finding)):
        hints, interpret = [Hint(f"Under the interpreter it {stray}."), *hints], True
    harness.files.update({} if harness.example else repro_files(harness, finding, interpret=interpret))
    topic = finding.fault.failure.topic(tuple(hint.topic for hint in hints))
    return {"failing_case": finding.case, "hints": [hint.text for hint in hints], "help": topic, "repro": SCRIPT}
