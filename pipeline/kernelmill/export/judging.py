"""Validates an op of a package, called as its users will call it."""

import contextlib

from kernelmill.authoring.workbench import Workbench
from kernelmill.errors import DamagedRecord, KernelFault
from kernelmill.export.package import Package
from kernelmill.export.staging import Staged
from kernelmill.records.version import ValidateRecord
from kernelmill.workspace.kept_cases import kept_cases


def judge_exported(package: Package, name: str, bench: Workbench) -> ValidateRecord:
    """Not again, if it has passed and nothing behind that has changed."""
    staged = Staged(package, name, bench, "validate")
    with contextlib.suppress(DamagedRecord):
        if (record := ValidateRecord.read_if_present(staged.record)) and record.passed:
            return _with_backward(record, package, name)
    answer = staged.engine.validate(staged.op, staged.write(), kept_cases(bench.layout.kept_cases(name), ""))
    bench.progress(f"{name}, as exported: {answer.value.outcome}")
    return _with_backward(staged.keep(answer), package, name)


def _with_backward(record: ValidateRecord, package: Package, name: str) -> ValidateRecord:
    """A version may be forward only. The export of one with a backward pass may not."""
    if not (package.ops[name].training_routes and record.coverage and record.coverage.forward_only):
        return record
    fault = KernelFault("forward-only", input=" and ".join(package.ops[name].results.plan.spec.gradients))
    found = {"outcome": fault.verdict, "reason": fault.reason, "failure": fault.failure, "coverage": None}
    return record.model_copy(update=found)
