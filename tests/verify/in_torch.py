"""Judges a function of torch in this process, on the cases of a validation. That takes a second, and no worker."""

import torch

from kernelmill.errors import RefusedCase
from kernelmill.execution.devices.base import Budget
from kernelmill.execution.devices.interpreter import InterpreterDevice
from kernelmill.execution.worker.backward import RECIPE, Caller
from kernelmill.execution.worker.messages import unpack
from kernelmill.records.environment import EnvironmentRecord
from kernelmill.records.op import SpecRecord
from kernelmill.spec.model import Spec
from kernelmill.verify.cases.backward import with_backward
from kernelmill.verify.cases.schedule import schedule, small_case
from kernelmill.verify.drawn import DrawnCase
from kernelmill.verify.harness import Harness
from kernelmill.verify.tolerance.bias import bias_over
from kernelmill.verify.tolerance.compare import objection_in

IMPORTS = "import torch\nimport torch.nn.functional as F\n"
BUDGET = Budget(elements=2**15, volume=2**19, rows=40)


def function_of(inputs, body):
    """`body` is statements between semicolons, of which the last is the result."""
    *steps, result = (step.strip() for step in body.split(";"))
    return f"{IMPORTS}def reference({', '.join(inputs)}):\n    {'; '.join([*steps, f'return {result}'])}\n"


def harness_for(inputs, body, sizes, dtypes=("float32", "bfloat16"), extra="", **keys):
    spec = Spec.model_validate({"op": "op", "inputs": inputs, "dtypes": list(dtypes), "workloads": [sizes], **keys})
    snapshot = SpecRecord(spec=spec, reference_source=function_of(inputs, body) + extra)
    return Harness(EnvironmentRecord(timeout_s=60, platform=InterpreterDevice().platform()), snapshot)


def answer_of(harness, body, inputs):
    """As a kernel's answer is collected. Without a body, it is the reference's own."""
    if body is None:
        return harness.reference.returned(inputs)
    names, given = {}, inputs | {name: inputs[name].clone() for name in harness.spec.mutates}
    if isinstance(body, str):
        exec(function_of(harness.spec.inputs, body), names)
    outputs = [
        each.detach() for each in unpack(Caller(names.get("reference", body), (), harness.spec.mutates)(given))[1]
    ]
    return [*outputs, *(given[name] for name in harness.spec.mutates)]


def cases_of(harness, seed=0, every=3, budget=BUDGET):
    plan = schedule(harness.spec, budget, seed)
    if (small := small_case(harness.spec, budget)).backward:
        plan = with_backward(plan, harness.spec, budget, harness.reference.inputs(small)[RECIPE]["used"], seed)
    return [*plan.steps, *plan.special, *plan.generated[::every], *plan.workloads.values()]


def objections(harness, body=None, cases=None):
    """In words, for each case that is failed, and for a bias over all the others."""
    biases = []
    for case in cases or cases_of(harness):
        try:
            drawn = DrawnCase(harness, case)
        except RefusedCase:
            continue
        with torch.no_grad():
            found = answer_of(harness, body, drawn.inputs)
        if objection := objection_in(tallies := drawn.judge(found)):
            yield f"{harness.describe(drawn.case)}, seed {case.seed}: {objection[1]}"
        elif not all(tally.zeros_would_pass for tally in tallies):
            names = [*drawn.outline.names, *harness.spec.mutates]
            biases.append((case.dtype, {name: tally.bias for name, tally in zip(names, tallies, strict=True)}))
    if fault := bias_over(biases):
        yield fault.reason


def first_objection(harness, body=None, cases=None):
    return next(objections(harness, body, cases), None)
