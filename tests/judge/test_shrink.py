"""What the search for a smaller case finds out about a failure, and the hints that follow."""

import threading
import time

import pytest

from judge.kernels import KERNELS, add
from kernelmill.errors import KernelFault
from kernelmill.judge.hints import hints_for
from kernelmill.judge.rig import Subject
from kernelmill.judge.shrink import Finding, shrink
from kernelmill.judge.trial import Question
from kernelmill.reporting.help import topic_for
from kernelmill.spec.case import Case
from library.rigs import rig_of


@pytest.mark.parametrize("sum_is_zero", [False, True])
def test_a_fault_that_a_fresh_import_does_not_show_is_not_repeatable(sum_is_zero):
    rig = rig_of("vector_add")
    ranges = {"x": "tied", "y": "tied"}
    cases = (Case(axes={"N": 1}, dtype="float32", ranges=ranges, seed=seed) for seed in range(100))
    case = next(c for c in cases if bool(sum(Question(rig, c).inputs.values()) == 0) == sum_is_zero)
    subject = Subject("kernel.py", KERNELS["gives_up_later"].source.encode())
    assert not shrink(rig, subject, case, KernelFault("wrong", "never written", symptom="values")).repeatable


def test_a_cure_is_given_up_if_the_smaller_case_fails_in_spite_of_it():
    rig = rig_of("vector_add")
    spoil = "solve(x, y):\n    x = x if len(x) > 8 and y.is_contiguous() else torch.zeros_like(x)"
    subject = Subject("kernel.py", add("solve(x, y):", spoil).encode())
    case = Case(axes={"N": 1500}, dtype="float32", layouts={"y": "strided"})
    finding = shrink(rig, subject, case, KernelFault("wrong", "values off", symptom="values"))
    assert finding.case.axes == {"N": 1} and ("layouts", "y") not in finding.cures


def test_waiting_for_a_busy_device_does_not_cost_the_hints(monkeypatch):
    rig, is_taken, real_clock, skipped = rig_of("vector_add"), threading.Event(), time.monotonic, []
    monkeypatch.setattr(time, "monotonic", lambda: real_clock() + sum(skipped))

    def time_for_an_hour():
        with rig.device.lock.exclusive():
            is_taken.set()
            time.sleep(1)
            skipped.append(3600)

    threading.Thread(target=time_for_an_hour).start()
    is_taken.wait()
    spoil = "solve(x, y):\n    x = x if y.is_contiguous() else torch.zeros_like(x)"
    subject = Subject("kernel.py", add("solve(x, y):", spoil).encode())
    case = Case(axes={"N": 1500}, dtype="float32", layouts={"y": "strided"})
    assert ("layouts", "y") in shrink(rig, subject, case, KernelFault("wrong", "values off", symptom="values")).cures


@pytest.mark.parametrize(
    ("apart", "topic"), [("5.5608e-05 for 5.5599e-05", "precision"), ("6.93 for 0.000556", "masked-lanes")]
)
def test_a_single_value_that_is_nearly_right_is_not_laid_to_the_masks(apart, topic):
    fault = KernelFault("wrong", f"1 of 1 values off, worst at [0]: {apart}", symptom="values")
    finding = Finding(Case(axes={"N": 1}, dtype="float32"), fault, cures={("round", "N"): 1024})
    hints = hints_for(rig_of("vector_add"), Subject("kernel.py", add().encode()), finding)
    assert topic_for("wrong", fault.reason, hints) == topic
