"""Paths of the reductions that a sample of their cases may miss."""

import runpy

import pytest

from kernelmill.spec.case import Backward, Case
from kernelmill.spec.kernel import Kernel
from kernelmill.verify.drawn import DrawnCase
from kernelmill.verify.validator import Validator
from library.harnesses import SPECS, harness_of


def test_every_config_of_sum_is_right_on_a_ragged_split():
    harness, file = harness_of("sum"), SPECS / "sum/v4.py"
    # More rows than four steps of the longest tile, and columns that fill no tile.
    drawn = DrawnCase(harness, Case(axes={"M": 2100, "N": 70}, dtype="bfloat16", scalars={"dim": 0}), shared=True)
    moved = set()
    with harness.kernel(Kernel(file.name, file.read_bytes())) as worker:
        for worker.config in range(len(runpy.run_path(str(file))["CONFIGS"])):
            passed = Validator(harness, worker).judge(drawn)
            assert not passed.zeros_would_pass
            moved.add(passed.moved_bytes)
    assert len(moved) > 1  # so the configs took effect


@pytest.mark.parametrize("reduction", ["mean", "none"])
def test_cross_entropy_is_right_on_both_sides_of_its_longest_short_row(reduction):
    harness, file = harness_of("cross_entropy").with_backward(), SPECS / "cross_entropy/v4.py"
    longest, scalars = runpy.run_path(str(file))["SHORT_ROW"], {"ignore_index": -100, "reduction": reduction}
    with harness.kernel(Kernel(file.name, file.read_bytes())) as worker:
        for classes in longest, longest + 1:
            case = Case(axes={"M": 19, "N": classes}, dtype="float32", scalars=scalars, backward=Backward())
            assert not Validator(harness, worker).judge(DrawnCase(harness, case)).zeros_would_pass
