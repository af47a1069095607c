"""What a stage records when a call is cut short."""

from kernelmill.engine.tasks import benchmark, verdicts
from kernelmill.errors import KernelFault
from kernelmill.records.version import ValidateRecord
from kernelmill.spec.case import Case
from kernelmill.spec.kernel import Kernel
from library.harnesses import harness_of
from verify.kernels import KERNELS


def test_a_second_try_keeps_nothing_of_the_first():
    faults = [KernelFault("timeout", "a call", expected=1, transient=True)]

    def work(facts):
        if faults:
            facts["failing_case"] = Case(axes={"N": 1}, dtype="float32")
            raise faults.pop()

    record = verdicts.decide(harness_of("vector_add"), Kernel("v1.py", b""), ValidateRecord, work)
    assert (record.outcome, record.failing_case) == ("passed", None)


def test_counting_starts_afresh_after_a_launch_cut_short():
    kernel = Kernel("v1.py", KERNELS["scratch_after_a_launch_cut_short"].source.encode())
    cases = {0: Case(axes={"N": 1}, dtype="float32"), 1: Case(axes={"N": 2}, dtype="float32")}
    assert list(benchmark._count_traffic(harness_of("vector_add"), kernel, cases)) == [1]
