"""A kernel that is right on a GPU passes under the interpreter, or is said to need a GPU."""

import pytest
import torch

from kernelmill.errors import KernelFault
from kernelmill.spec.case import Case
from kernelmill.spec.kernel import Kernel
from kernelmill.verify.drawn import DrawnCase
from kernelmill.verify.validator import Validator
from library.harnesses import harness_of
from support import line_of
from verify.kernels import LAUNCH, add, before_launch

CASE = Case(axes={"N": 1500}, dtype="float32")
GRID = "(triton.cdiv(n, 1024),)"


def before_store(code, *replacements, top=""):
    return add("    tl.store", f"    {code}\n    tl.store", *replacements, top=top)


def asserting(condition, blocks=(1024, 2048)):
    tuner = f'@triton.autotune([triton.Config({{"BLOCK": b}}) for b in {blocks}], ["n"])\n@triton.jit'
    return before_store(f'tl.static_assert({condition}, "too wide")', "@triton.jit", tuner, ", BLOCK=1024", "")


RIGHT = {
    "int64 argument": before_store("x *= n * 2**30 // 2**30 == n", "n, BLOCK:", "n: tl.int64, BLOCK:"),
    "float64 argument": before_store(
        "x *= (s - 1.0) * 2.0**40", "n, BLOCK:", "n, s: tl.float64, BLOCK:", "n, BLOCK=", "n, s=1 + 2**-40, BLOCK="
    ),
    "grid as a list": add(GRID, "[triton.cdiv(n, 1024)]"),
    "grid from a tensor": add(GRID, 'lambda meta: (triton.cdiv(meta["x_ptr"].numel(), meta["BLOCK"]),)'),
    "config that an assertion rules out": asserting("BLOCK <= 1024"),
    "more of those than tuning tries": asserting("BLOCK <= 1024", (1024, *(2**n for n in range(11, 20)))),
    "skips a NaN": before_store(
        "nan = x * float('nan')\n    x = tl.clamp(nan, tl.maximum(nan, x), x) + nan.to(tl.int32) + tl.argmax(nan, 0)"
    ),
    "sets the device": before_launch("torch.cuda.set_device(x.device)"),
    "guards the device": before_launch("with torch.cuda._DeviceGuard(0):\n        pass"),
    "counts the devices": add(top="import torch\nassert torch.cuda.device_count() == 1"),
    "a constant comes first": add("x + y", "ONE * (x + y)", top="import triton.language as tl\nONE = tl.constexpr(1)"),
    "value of a constant": add("tl.arange(0, BLOCK)", "tl.arange(0, BLOCK.value)"),
    "tensor descriptor": before_store(
        "x *= tl.make_tensor_descriptor(ones_ptr, [1024], [1], [BLOCK]).load([0])",
        *("n, BLOCK:", "n, ones_ptr, BLOCK:", "n, BLOCK=", "n, torch.ones(1024, device=x.device), BLOCK="),
    ),
    "insists on CUDA": before_launch('assert all(t.device.type == "cuda" for t in [x, y] * 99)'),
    "allocates by the device's type": before_launch("assert torch.empty(1, device=x.device.type).device == x.device"),
}
BEYOND = {
    "builtin imported by name": before_store("x += 0 * exp(0 * x)", top="from triton.language import exp"),
    "builtin of CUDA": before_store("tl.extra.cuda.smid()"),
    "asks for its registers": before_launch("kernel.warmup(x, y, out, n, BLOCK=1024, grid=(1,))._init_handles()"),
}
(RIGHT if torch.version.cuda else BEYOND)["marks a range"] = before_launch('torch.cuda.nvtx.range_push("add")')


@pytest.fixture(scope="module")
def harness():
    return harness_of("vector_add")


def judge(harness, source):
    with harness.kernel(Kernel("v1.py", source.encode())) as worker:
        Validator(harness, worker).judge(DrawnCase(harness, CASE), stressed=True)


def fault_of(harness, source):
    with pytest.raises(KernelFault) as raised:
        judge(harness, source)
    return raised.value


@pytest.mark.parametrize("name", RIGHT)
def test_what_is_bridged_passes(harness, name):
    judge(harness, RIGHT[name])


def test_an_int64_argument_widens_the_offsets_of_a_huge_case(harness):
    source = add("* BLOCK", "* step", "n, BLOCK:", "n, step: tl.int64, BLOCK:", "n, BLOCK=", "n, 1024, BLOCK=")
    huge = Case(axes={"N": 2**31 + 2**12}, dtype="bfloat16")
    with harness.kernel(Kernel("v1.py", source.encode()), "far_end") as worker:
        harness.try_far_end(worker, huge)


def test_a_small_buffer_made_like_a_huge_input_does_not_hide_an_overflow(harness):
    huge = Case(axes={"N": 2**31 + 2**12}, dtype="bfloat16")
    kernel = Kernel("v1.py", before_launch("x.new_zeros(4)").encode())
    with harness.kernel(kernel, "far_end") as worker, pytest.raises(KernelFault, match="element -2147"):
        harness.try_far_end(worker, huge)


def test_an_assertion_that_rules_out_every_config_is_a_crash(harness):
    source = asserting("BLOCK < 1024")
    fault = fault_of(harness, source)
    assert fault.verdict == "crashed" and fault.reason.endswith(f"too wide (v1.py:{line_of(source, 'too wide')})")


@pytest.mark.parametrize("mode", ["launch", "far_end", "compile", "time"])
def test_an_argument_may_have_any_name(harness, mode):
    names = ["kernel", "function", "launch", "original", "tuner"]
    source = add(
        "@triton.jit",
        "@triton.autotune([triton.Config({})], [])\n@triton.jit",
        "n, BLOCK:",
        f"n, {', '.join(names)}, BLOCK:",
        "n, BLOCK=",
        f"n, {'=3, '.join(names)}=3, BLOCK=",
    )
    with harness.kernel(Kernel("v1.py", source.encode()), mode) as worker:
        if mode == "compile":
            assert harness.compile(worker, CASE)
        else:
            harness.launch(worker, CASE)


@pytest.mark.parametrize("name", BEYOND)
def test_what_is_not_bridged_needs_a_gpu(harness, name):
    fault = fault_of(harness, BEYOND[name])
    assert fault.verdict == "unsupported" and fault.reason.startswith("needs a GPU"), fault.reason


@pytest.mark.parametrize("code", ["tl.arange(0, 4)", "None.shape"])
def test_a_like_error_of_the_launcher_itself_is_a_crash(harness, code):
    assert fault_of(harness, add(LAUNCH, f"    {code}\n")).verdict == "crashed"
