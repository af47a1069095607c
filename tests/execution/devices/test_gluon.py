"""Gluon has no interpreter, but is compiled and counted like any other Triton kernel."""

import pytest

from kernelmill.errors import KernelFault
from kernelmill.spec.kernel import Kernel
from kernelmill.verify.cases.schedule import small_case
from library.harnesses import harness_of
from support import edited, line_of

ADD = """\
import triton
from triton.experimental import gluon
from triton.experimental.gluon import language as gl


@gluon.jit
def add(x_ptr, y_ptr, out_ptr, n, BLOCK: gl.constexpr):
    offs = gl.program_id(0) * BLOCK + gl.arange(0, BLOCK, gl.BlockedLayout([1], [32], [4], [0]))
    gl.store(out_ptr + offs, gl.load(x_ptr + offs, offs < n) + gl.load(y_ptr + offs, offs < n), offs < n)


def solve(x, y):
    out, n = x.new_empty(x.shape), x.numel()
    add[(triton.cdiv(n, 128),)](x.contiguous(), y.contiguous(), out, n, BLOCK=128)
    return out
"""
TUNER = "@triton.autotune([triton.Config({}, num_stages=1), triton.Config({}, num_stages=2)], key=['n'])\n"
KERNELS = {
    "plain": ADD,
    "autotuned": edited(ADD, "@gluon.jit", f"{TUNER}@gluon.jit"),
    "compiled first": edited(ADD, "    add[", "    add.warmup(x, y, out, n, BLOCK=128, grid=(1,))\n    add["),
}


@pytest.fixture(scope="module")
def harness():
    return harness_of("vector_add")


@pytest.mark.parametrize("name", KERNELS)
def test_the_interpreter_says_that_gluon_needs_a_gpu(harness, name):
    source = KERNELS[name]
    with pytest.raises(KernelFault) as raised, harness.kernel(Kernel("v1.py", source.encode())) as worker:
        harness.launch(worker, small_case(harness.spec, harness.device.budget))
    line = line_of(source, "BLOCK=128")
    assert (raised.value.verdict, raised.value.reason) == (
        "unsupported",
        f"needs a GPU: `add` is a Gluon kernel, and Gluon is not supported in interpreter mode (v1.py:{line})",
    )


def test_gluon_is_compiled_with_no_gpu(harness):
    with harness.kernel(Kernel("v1.py", ADD.encode()), "compile") as compiler:
        (kernel,) = harness.compile(compiler, small_case(harness.spec, harness.device.budget))
    assert (kernel.name, kernel.spilled_bytes) == ("add", 0) and kernel.registers > 0
