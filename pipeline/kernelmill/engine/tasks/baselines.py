"""Times eager torch, torch.compile and the spec's own baselines, and works out each workload's floor."""

from kernelmill.benchmark.comparison import least_work
from kernelmill.benchmark.contenders import baseline_contender, time_together
from kernelmill.errors import KernelFault
from kernelmill.records.op import BaselinesRecord
from kernelmill.spec.model import BUILT_IN_BASELINES
from kernelmill.verify.cases.sizes import fits
from kernelmill.verify.harness import Harness


def time_baselines(harness: Harness) -> BaselinesRecord:
    forward = _time(harness)
    return (
        forward.model_copy(update={"backward": _time(harness.with_backward())}) if harness.spec.gradients else forward
    )


def _time(harness: Harness) -> BaselinesRecord:
    spec = harness.spec
    if not harness.device.has_clock:
        return BaselinesRecord(op=spec.op)
    cases = {index: case for index, case in enumerate(spec.workload_cases) if fits(spec, case, harness.budget)}
    contenders = [baseline_contender(harness, name, cases) for name in (*BUILT_IN_BASELINES, *spec.baselines)]
    time_together(harness, contenders)
    timed = [contender for contender in contenders if not contender.fault]
    return BaselinesRecord(
        op=spec.op,
        work={index: least_work(harness, case) for index, case in cases.items()},
        timings={contender.name: contender.timings for contender in timed},
        precision={contender.name: contender.precision for contender in timed},
        inexact={contender.name: contender.objection for contender in timed if contender.objection},
        absent={contender.name: why_absent(contender.fault) for contender in contenders if contender.fault},
    )


def why_absent(fault: KernelFault) -> str:
    return f"{fault.failure.input} is not installed" if fault.failure.code == "missing-module" else fault.reason
