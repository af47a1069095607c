"""What a launcher may ask of torch, and how it may wrap its launch. One worker runs them all, one for each size."""

import pytest

from kernelmill.errors import KernelFault
from kernelmill.spec.case import Case
from kernelmill.spec.kernel import Kernel
from kernelmill.verify.drawn import DrawnCase
from kernelmill.verify.validator import Validator
from library.harnesses import harness_of

SOURCE = """\
import torch
import triton
import triton.language as tl
from torch.library import custom_op, triton_op, wrap_triton

GPU = triton.runtime.driver.active.get_active_torch_device()
SIZES = torch.tensor([1, 2])
LIBRARY = torch.library.Library("tests", "FRAGMENT")


@triton.jit
def kernel(x_ptr, y_ptr, out_ptr, n, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(out_ptr + at, tl.load(x_ptr + at, at < n) + tl.load(y_ptr + at, at < n), at < n)


guessed = triton.heuristics({"n": lambda given: given["x_ptr"].numel()})(kernel)
tuned = triton.autotune([triton.Config({"BLOCK": block}) for block in (32, 64)], [])(guessed)


def add(x, y, launched=kernel, extra="None", out=None):
    assert x.is_cuda and x.device.type == "cuda"
    x, y, n = x.contiguous(), y.reshape(-1).to(x.device, x.dtype), x.numel()
    with torch.device(x.device):
        out = torch.empty(x.shape, dtype=x.dtype) if out is None else out
    sizes = {"n": n, "BLOCK": 64} if launched is kernel else {}
    with torch.cuda.device(x.device.index):
        wrap_triton(launched)[lambda meta: (triton.cdiv(n, meta["BLOCK"]),)](x, y, out, **sizes)
    eval(extra)
    return out


@custom_op("tests::custom", mutates_args=(), device_types="cuda")
def custom(x: torch.Tensor, y: torch.Tensor, extra: str) -> torch.Tensor:
    return add(x, y, tuned, extra)


@triton_op("tests::traceable", mutates_args=())
def traceable(x: torch.Tensor, y: torch.Tensor) -> torch.Tensor:
    return add(x, y, tuned)


@custom_op("tests::idle", mutates_args=())
def idle(x: torch.Tensor) -> torch.Tensor:
    return torch.empty_like(x)


LIBRARY.define("direct(Tensor x, Tensor y) -> Tensor")
LIBRARY.impl("direct", add, "CUDA")
LIBRARY.impl("direct", torch.add, "CPU")


class Function(torch.autograd.Function):
    @staticmethod
    def forward(context, x, y):
        return add(x, y, tuned)


def holds(x, y, *truths):
    assert all(truths), truths
    return add(x, y)


def solve(x, y):
    return eval(CALLS[x.numel() - 3])
"""
SHAPE = "torch.tensor(x.shape)"
WRAPPED = [
    "add(x, y)",
    "add(x, y, tuned)",
    "custom(x, y, 'None')",
    "traceable(x, y)",
    "torch.ops.tests.direct(x, y)",
    "Function.apply(x, y)",
    "torch.inference_mode()(add)(x, y)",
]
CHECKS = [
    "torch.promote_types(x.dtype, y.dtype) == torch.result_type(x, y), torch.can_cast(x.dtype, y.dtype)",
    "torch.broadcast_shapes(x.shape, y.shape) == x.shape, torch.is_floating_point(x), not torch._check(x.ndim == 1)",
    f"{SHAPE}.prod().item() == x.numel(), torch.equal({SHAPE}, torch.as_tensor(y.shape))",
    f"not torch._assert(({SHAPE} % 1 == 0).all(), ''), {SHAPE}.float().sqrt().mul_(2).tolist()",
    "torch.isin(torch.tensor(x.ndim), SIZES), (torch.arange(x.ndim) + 1).cumprod(0)[-1] == 1",
    "(torch.empty(x.shape, device='meta') + torch.empty_like(y, device='meta')).shape == x.shape",
    "x.device == y.device == GPU == torch.device('cuda', 0), x.device.type == y.device.type == 'cuda', not x.is_cpu",
    "x.device.index == x.get_device() == torch.cuda.current_device(), len({x.device, y.device}) == 1",
    "isinstance(x.device, torch.device), str(x.device) == 'cuda:0', x.device != torch.device('cpu')",
    "torch.device(x.device) == GPU, torch.cuda.device_of(x), torch.zeros(1, device=0).is_cuda",
    "torch.accelerator.is_available(), torch.accelerator.current_accelerator().type == x.device.type",
    "torch.accelerator.current_device_index() == 0, isinstance(torch.Generator(x.device), torch.Generator)",
]
RIGHT = [*WRAPPED, *(f"holds(x, y, {truths})" for truths in CHECKS), f"custom(x, y, '{SHAPE}.prod()')"]
WRONG = {
    "custom(x, y, 'out * 1')": "calls aten.mul",
    "custom(x, y, 'out.tolist(), out.tolist()')": "takes a tensor's values out",
    "idle(x)": "never written",
    "holds(x, y, x.sum())": "calls aten.sum",
    "holds(x, y, torch.tensor(x[0].item()).exp())": "calls aten.exp",
    "holds(x, y, torch.tensor([x[0]]).exp())": "calls aten.exp",
    "holds(x, y, torch.ones(x.shape).copy_(x).sum())": "calls aten.sum",
    "add(x, y, out=torch.zeros(x.shape)).neg()": "calls aten.neg",
    f"holds(x, y, {SHAPE}.to(x.device).prod())": "calls aten.prod",
    "holds(x, y, torch.ones(1, device=x.device) * 2)": "calls aten.mul",
    "holds(x, y, torch.arange(4096).sum())": "calls aten.sum",
    "holds(x, y, torch.rand(1))": "calls aten.rand",
}
CALLS = [*RIGHT, *WRONG]
KERNEL = Kernel("v1.py", f"{SOURCE}\n\nCALLS = {CALLS!r}\n".encode())


def case_for(call):
    return Case(axes={"N": CALLS.index(call) + 3}, dtype="float32")


@pytest.fixture(scope="module")
def harness():
    return harness_of("vector_add")


@pytest.fixture(scope="module")
def judge(harness):
    with harness.kernel(KERNEL) as worker:
        yield lambda call: Validator(harness, worker).judge(DrawnCase(harness, case_for(call)), stressed=True)


@pytest.mark.parametrize("call", RIGHT)
def test_a_launcher_that_leaves_the_values_to_its_kernel_passes(judge, call):
    assert judge(call).launches


@pytest.mark.parametrize("call", WRONG)
def test_wrappers_and_host_tensors_hide_no_fault(judge, call):
    with pytest.raises(KernelFault, match=WRONG[call]):
        judge(call)


def test_a_wrapped_launch_of_a_real_kernel_is_a_plain_one(harness):
    plain = Kernel("v1.py", KERNEL.source + b"assert wrap_triton(kernel) is kernel and wrap_triton(tuned) is tuned")
    with harness.kernel(plain, "compile") as worker:
        assert all(harness.compile(worker, case_for(call)) for call in WRAPPED)
