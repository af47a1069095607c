"""Whether a failure is taken to repeat, which decides its hints and how often repro.py calls the kernel."""

import pytest

from judge.kernels import KERNELS
from kernelmill.errors import KernelFault
from kernelmill.judge.rig import Subject
from kernelmill.judge.shrink import shrink
from kernelmill.judge.trial import Question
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
