"""What a stage records when a call is cut short."""

from types import SimpleNamespace

from judge.kernels import KERNELS
from kernelmill.errors import KernelFault
from kernelmill.judge.rig import Subject
from kernelmill.records.version import RunRecord, ValidateRecord
from kernelmill.spec.case import Case
from kernelmill.stages import benchmark, verdicts
from library.rigs import rig_of


def test_a_second_try_keeps_nothing_of_the_first(monkeypatch):
    monkeypatch.setattr(verdicts, "rig_for", lambda _: rig_of("vector_add"))
    faults = [KernelFault("timeout", "the host was busy", doubtful=True)]

    def work(_, facts):
        if faults:
            facts["failing_case"] = Case(axes={"N": 1}, dtype="float32")
            raise faults.pop()

    record = verdicts.decide(
        SimpleNamespace(), RunRecord(op="add", version="v1", outcome="passed"), ValidateRecord, work
    )
    assert (record.outcome, record.failing_case) == ("passed", None)


def test_counting_starts_afresh_after_a_launch_cut_short():
    subject = Subject("v1.py", KERNELS["scratch_after_a_launch_cut_short"].source.encode())
    cases = {0: Case(axes={"N": 1}, dtype="float32"), 1: Case(axes={"N": 2}, dtype="float32")}
    assert list(benchmark._count_traffic(rig_of("vector_add"), subject, cases, {0: [], 1: []})) == [1]
