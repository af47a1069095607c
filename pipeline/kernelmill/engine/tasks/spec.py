"""Tries a reference before any kernel is held against it."""

from kernelmill.records.op import Behaviour, Returns, SpecRecord
from kernelmill.spec.case import Backward, Case
from kernelmill.verify.behaviour import behaviour_of
from kernelmill.verify.cases.schedule import small_case
from kernelmill.verify.harness import Harness
from kernelmill.verify.oracle.outline import Outline


def try_reference(harness: Harness) -> SpecRecord:
    small = small_case(harness.spec, harness.budget)
    for dtype in harness.spec.dtypes:
        outline = _try_on(harness, small.model_copy(update={"dtype": dtype}))
    if harness.spec.gradients:
        _try_on(harness, small.model_copy(update={"backward": Backward()}))
    returns = Returns(tensors=len(outline.outputs), is_sequence=outline.container == "sequence")
    return harness.snapshot.model_copy(update={"returns": returns})


def _try_on(harness: Harness, case: Case) -> Outline:
    with harness.working(case):
        inputs = harness.reference.inputs(case)
        outline = harness.reference.outline(case, inputs)
        if not harness.reference.has_check:
            harness.reference.oracle(inputs)
    return outline


def study_reference(harness: Harness) -> Behaviour:
    return behaviour_of(harness)
