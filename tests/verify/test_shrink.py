"""What the search for a smaller case finds out about a failure, and the hints that follow."""

import threading
import time

import pytest

from kernelmill.errors import KernelFault
from kernelmill.spec.case import Case
from kernelmill.spec.kernel import Kernel
from kernelmill.verify.drawn import DrawnCase
from kernelmill.verify.hints import hints_for
from kernelmill.verify.shrink import Finding, shrink
from library.harnesses import harness_of
from verify.kernels import KERNELS, add


@pytest.mark.parametrize("sum_is_zero", [False, True])
def test_a_fault_that_a_fresh_import_does_not_show_is_not_repeatable(sum_is_zero):
    harness = harness_of("vector_add")
    ranges = {"x": "tied", "y": "tied"}
    cases = (Case(axes={"N": 1}, dtype="float32", ranges=ranges, seed=seed) for seed in range(100))
    case = next(c for c in cases if bool(sum(DrawnCase(harness, c).inputs.values()) == 0) == sum_is_zero)
    kernel = Kernel("kernel.py", KERNELS["gives_up_later"].source.encode())
    assert not shrink(harness, kernel, case, KernelFault("unwritten")).repeatable


def test_a_cure_is_given_up_if_the_smaller_case_fails_in_spite_of_it():
    harness = harness_of("vector_add")
    spoil = "solve(x, y):\n    x = x if len(x) > 8 and y.is_contiguous() else torch.zeros_like(x)"
    kernel = Kernel("kernel.py", add("solve(x, y):", spoil).encode())
    case = Case(axes={"N": 1500}, dtype="float32", layouts={"y": "strided"})
    finding = shrink(harness, kernel, case, KernelFault("wrong-values"))
    assert finding.case.axes == {"N": 1} and ("layouts", "y") not in finding.fixes


def test_waiting_for_a_busy_device_does_not_cost_the_hints(monkeypatch):
    harness, is_taken, real_clock, skipped = harness_of("vector_add"), threading.Event(), time.monotonic, []
    monkeypatch.setattr(time, "monotonic", lambda: real_clock() + sum(skipped))

    def time_for_an_hour():
        with harness.device.lock.exclusive():
            is_taken.set()
            time.sleep(1)
            skipped.append(3600)

    threading.Thread(target=time_for_an_hour).start()
    is_taken.wait()
    spoil = "solve(x, y):\n    x = x if y.is_contiguous() else torch.zeros_like(x)"
    kernel = Kernel("kernel.py", add("solve(x, y):", spoil).encode())
    case = Case(axes={"N": 1500}, dtype="float32", layouts={"y": "strided"})
    assert ("layouts", "y") in shrink(harness, kernel, case, KernelFault("wrong-values")).fixes


@pytest.mark.parametrize(
    ("apart", "topic"), [((5.5608e-05, 5.5599e-05), "precision"), ((6.93, 0.000556), "masked-lanes")]
)
def test_a_single_value_that_is_nearly_right_is_not_laid_to_the_masks(apart, topic):
    fault = KernelFault("wrong-values", got=apart[0], expected=apart[1])
    finding = Finding(Case(axes={"N": 1}, dtype="float32"), fault, fixes={("round", "N"): 1024})
    hints = hints_for(harness_of("vector_add"), Kernel("kernel.py", add().encode()), finding)
    assert fault.failure.topic(tuple(hint.topic for hint in hints)) == topic


@pytest.mark.parametrize(
    ("within", "got", "advice"),
    [
        ("large", float("inf"), ": look for an overflow"),
        ("large", 3.898, ""),
        ("zeros", float("nan"), ": look for a division by zero, or 0 * log 0"),
        ("masked", 0.5, ""),
    ],
)
def test_a_hint_advises_only_what_the_wrong_value_supports(within, got, advice):
    case, fault = Case(axes={"N": 9}, dtype="float32", ranges={"x": within}), KernelFault("wrong-values", got=got)
    finding = Finding(case, fault, fixes={("ranges", "x"): "unit"})
    (hint,) = hints_for(harness_of("vector_add"), Kernel("kernel.py", add().encode()), finding)
    assert hint.text == f"It passes when x has ordinary values{advice}."
