"""Snapshots an op's spec and reference, and tries the reference before any kernel is held against it."""

from kernelmill.engine.job import Job
from kernelmill.records.op import Returns, SpecRecord
from kernelmill.verify.behaviour import behaviour_of
from kernelmill.verify.cases.schedule import small_case
from kernelmill.verify.harness import Harness


def snapshot_spec(job: Job) -> tuple[SpecRecord, str]:
    plan = job.plan()
    if plan.records["spec"] != job.output:
        raise job.changed()
    harness = Harness(job.environment, plan.snapshot)
    small = small_case(plan.spec, harness.device.budget)
    for dtype in plan.spec.dtypes:
        case = small.model_copy(update={"dtype": dtype})
        with harness.working(case):
            inputs = harness.reference.inputs(case)
            outline = harness.reference.outline(case, inputs)
            if not harness.reference.has_check:
                harness.reference.oracle(inputs)
    returns = Returns(tensors=len(outline.outputs), is_sequence=outline.container == "sequence")
    return plan.snapshot.model_copy(
        update={"returns": returns, "behaviour": behaviour_of(harness)}
    ), "the reference works"
