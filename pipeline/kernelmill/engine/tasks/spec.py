"""Tries a reference before any kernel is held against it."""

from kernelmill.records.op import Behaviour, Returns, SpecRecord
from kernelmill.verify.behaviour import behaviour_of
from kernelmill.verify.cases.schedule import small_case
from kernelmill.verify.harness import Harness


def try_reference(harness: Harness) -> SpecRecord:
    small = small_case(harness.spec, harness.device.budget)
    for dtype in harness.spec.dtypes:
        case = small.model_copy(update={"dtype": dtype})
        with harness.working(case):
            inputs = harness.reference.inputs(case)
            outline = harness.reference.outline(case, inputs)
            if not harness.reference.has_check:
                harness.reference.oracle(inputs)
    returns = Returns(tensors=len(outline.outputs), is_sequence=outline.container == "sequence")
    return harness.snapshot.model_copy(update={"returns": returns})


def study_reference(harness: Harness) -> Behaviour:
    return behaviour_of(harness)
