"""Snapshots an op's spec and reference, and tries the reference before any kernel is held against it."""

from kernelmill.judge.behaviour import behaviour_of
from kernelmill.judge.cases import small_case
from kernelmill.judge.rig import Rig
from kernelmill.records.op import Returns, SpecRecord
from kernelmill.stages.job import Job


def snapshot_spec(job: Job) -> tuple[SpecRecord, str]:
    plan = job.plan()
    if plan.records["spec"] != job.output:
        raise job.changed()
    rig = Rig(job.environment, plan.snapshot)
    small = small_case(plan.spec, rig.device.budget)
    for dtype in plan.spec.dtypes:
        case = small.model_copy(update={"dtype": dtype})
        with rig.working(case):
            inputs = rig.reference.inputs(case)
            outline = rig.reference.outline(case, inputs)
            if not rig.reference.has_check:
                rig.reference.oracle(inputs)
    returns = Returns(tensors=len(outline.outputs), is_sequence=outline.container == "sequence")
    return plan.snapshot.model_copy(update={"returns": returns, "behaviour": behaviour_of(rig)}), "the reference works"
