"""Without a GPU, the one case with more rows than most kernels get through."""

import pytest

from kernelmill.errors import KernelFault
from kernelmill.spec.kernel import Kernel
from kernelmill.verify.validation import Validation
from library.harnesses import harness_of
from support import IMPORTS, edited

SUMS = f"""{IMPORTS}

@triton.jit
def kernel(x_ptr, out_ptr, m, n, ROWS: tl.constexpr):
    rows, cols = tl.program_id(0) * ROWS + tl.arange(0, ROWS), tl.arange(0, 4)[None, :]
    x = tl.load(x_ptr + rows[:, None] * n + cols, (rows[:, None] < m) & (cols < n), other=0.0)
    tl.store(out_ptr + rows, tl.sum(x, 1), rows < m)


def solve(x, dim):
    m, n = x.shape
    out, rows = x.new_empty(m), 4096 if m > 60000 else 256
    kernel[(triton.cdiv(m, rows),)](x.contiguous(), out, m, n, rows)
    return out
"""


def examine(source, timeout_s=60):
    inputs = {"x": {"shape": ["M", "N"]}, "dim": -1}
    harness = harness_of("sum", inputs=inputs, dtypes=["float32"], axes={}, workloads=[{"M": 2**17, "N": 4}])
    harness.environment = harness.environment.model_copy(update={"timeout_s": timeout_s})
    return Validation(harness, Kernel("kernel.py", source.encode()), seed=1).run()


def test_it_is_judged_if_a_program_takes_many_rows():
    assert 65537 in examine(SUMS).sizes["M"]


def test_it_shows_a_fault_in_the_path_for_many_rows():
    with pytest.raises(KernelFault, match=r"1 of 65537 values off .*never written"):
        examine(edited(SUMS, "triton.cdiv(m, rows),", "m // rows if m > 60000 else 1,"))


@pytest.mark.parametrize("slow", ["1", "__import__('time').sleep(600)"])
def test_a_kernel_that_is_too_slow_for_it_passes_without_it(slow):
    coverage = examine(edited(SUMS, "4096 if", f"{slow} if"), timeout_s=10)
    assert "x = float32[65537, 3], for want of time" in coverage.not_covered and max(coverage.sizes["M"]) < 256
