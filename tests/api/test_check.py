"""kernelmill.check on kernels that are defined in a test file, as its users' are."""

import math

import pytest
import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from triton.tools.tensor_descriptor import TensorDescriptor

import kernelmill
from kernelmill.errors import NothingToDifferentiate, RefusedCase, UsageError
from support import ADD_SPEC, GPU


@triton.jit
def softmax_rows(x_ptr, out_ptr, N, PADDING: tl.constexpr, BLOCK: tl.constexpr):
    offs = tl.program_id(0) * N + tl.arange(0, BLOCK)
    inside = tl.arange(0, BLOCK) < N
    x = tl.load(x_ptr + offs, inside, other=PADDING).to(tl.float32)
    powers = tl.exp(x - tl.max(x))
    tl.store(out_ptr + offs, powers / tl.sum(powers), inside)


def trusting_softmax(x, dim, padding=-math.inf):
    out = torch.empty(x.shape, dtype=x.dtype, device=x.device)
    softmax_rows[(len(x),)](x, out, x.shape[1], padding, triton.next_power_of_2(x.shape[1]))
    return out


def softmax(x, dim, padding=-math.inf):
    assert x.is_cuda and x.device.type == "cuda" and x.is_contiguous()
    if x.shape[1] > 2048:
        raise ValueError("the rows are too wide")
    return trusting_softmax(x, dim, padding)


@triton.autotune([triton.Config({"BLOCK": 64}), triton.Config({"BLOCK": 256})], key=["n"])
@triton.heuristics({"EVEN": lambda args: args["n"] % 256 == 0})
@triton.jit
def add_blocks(x_ptr, y_ptr, out_ptr, n, BLOCK: tl.constexpr, EVEN: tl.constexpr):
    offs = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(out_ptr + offs, tl.load(x_ptr + offs, offs < n) + tl.load(y_ptr + offs, offs < n), offs < n)


def add(x, y):
    x, y = x.contiguous(), y.contiguous()
    out = torch.empty_like(x)
    add_blocks[lambda meta: (triton.cdiv(x.numel(), meta["BLOCK"]),)](x, y, out, x.numel())
    return out


ROWS, PAIR = (torch.randn(8, 100), -1), (torch.randn(300), torch.randn(300))


def test_what_a_launcher_refuses_is_listed_and_the_spec_that_it_prints_settles_that():
    result = kernelmill.check(softmax, torch.softmax, (torch.randn(4096, 1000), -1))
    assert result and (result.verdict, result.failure) == ("passed", None) and result.cases > 40
    assert all(cause in " ".join(result.not_covered) for cause in ("AssertionError", "too wide"))
    assert result.spec["inputs"] == {"x": {"layout": "contiguous"}} and f"spec={result.spec!r}" in str(result)
    assert 1000 <= result.spec["axes"]["N"]["max"] <= 2048
    settled = kernelmill.assert_correct(softmax, torch.softmax, (torch.randn(4096, 1000), -1), spec=result.spec)
    assert not settled.spec and not settled.remarks


def test_a_wrong_value_comes_as_data_with_its_smallest_case_and_its_seed_repeats_it():
    def zero_padded(x, dim):
        return softmax(x, dim, padding=0.0)

    result = kernelmill.check(zero_padded, torch.softmax, ROWS)
    failure = result.failure
    assert (result.passed, result.verdict, failure.code) == (False, "wrong", "wrong-values")
    assert failure.case["axes"] == {"M": 1, "N": 3} and len(failure.place) == 2 and failure.got < failure.expected
    assert "when they are reduced (test_check.py:22, 23)" in result.hints[-1]
    with pytest.raises(
        AssertionError, match=r"(?s)zero_padded: wrong\. x = float32\[1, 3\].*--kernelmill-seed="
    ) as again:
        kernelmill.assert_correct(zero_padded, torch.softmax, ROWS, seed=result.seed)
    assert result.reason in str(again.value)


def test_a_silent_wrong_value_on_a_derived_layout_fails():
    result = kernelmill.check(trusting_softmax, torch.softmax, ROWS)
    assert result.verdict == "wrong" and result.spec == {"inputs": {"x": {"layout": "contiguous"}}}


@pytest.mark.parametrize("rows", [8, 4096])
def test_the_example_itself_has_to_run(rows):
    def picky(x, dim):
        assert len(x) != rows
        return softmax(x, dim)

    result = kernelmill.check(picky, torch.softmax, (torch.randn(rows, 100), -1))
    assert (result.verdict, result.failure.code) == ("crashed", "refused") and "test_check.py:" in result.reason


def test_torch_beside_a_kernel_is_reported_and_torch_alone_fails():
    def twice(x, y):
        return add(x, y) * 2

    result = kernelmill.check(twice, lambda x, y: 2 * (x + y), PAIR)
    assert result.passed and result.spec == {"allow_torch": ["mul"]}
    assert kernelmill.check(twice, lambda x, y: 2 * (x + y), PAIR, spec={}).failure.code == "torch-arithmetic"
    assert kernelmill.check(lambda x, y: x + y, torch.add, PAIR).verdict == "disqualified"


@torch.library.custom_op("kernelmill_tests::plus", mutates_args=())
def plus(x: torch.Tensor, y: torch.Tensor) -> torch.Tensor:
    return add(x, y)


class Plus(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, y):
        return torch.ops.kernelmill_tests.plus(x, y)


def test_wrappers_closures_and_arguments_that_are_no_json_travel():
    zero = torch.zeros(())

    def kernel(x, shape, *, y, dtype):
        assert isinstance(shape, tuple)
        return Plus.apply(x, y).to(dtype).view(shape)

    def reference(x, shape, *, y, dtype):
        return (x + y + zero).view(shape).to(dtype)

    result = kernelmill.bench(kernel, reference, (PAIR[0], (300,)), {"y": PAIR[1], "dtype": torch.float32})
    assert result.passed and result.cases > 40 and not result.remarks, result
    assert (result.time_us is None) == (GPU == "nvidia-none") == (result.workloads[0].traffic == 1)


@torch.library.custom_op("kernelmill_tests::hollow", mutates_args=())
def hollow(x: torch.Tensor, y: torch.Tensor) -> torch.Tensor:
    return x + y


def test_an_operator_that_only_calls_torch_fails():
    assert kernelmill.check(hollow, torch.add, PAIR).failure.code == "torch-arithmetic"


WIDTH = 512


@triton.jit
def double_blocks(x_ptr, out_ptr, n, BLOCK: tl.constexpr = WIDTH):
    offs = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(out_ptr + offs, 2 * tl.load(x_ptr + offs, offs < n), offs < n)


def test_a_default_from_the_module_a_reference_with_half_weights_and_inference_mode():
    def double(x):
        out = x.new_empty(x.shape)
        double_blocks[(triton.cdiv(x.numel(), 512),)](x.contiguous(), out, x.numel())
        return out

    layer = torch.nn.Linear(1, 1, bias=False).half()
    torch.nn.init.constant_(layer.weight, 2)
    with torch.inference_mode():
        kernelmill.assert_correct(double, lambda x: layer(x) + torch.zeros(1).to(x.dtype), (torch.randn(40, 1).half(),))


def test_a_specs_path_refines_what_was_derived(tmp_path):
    (tmp_path / "spec.yaml").write_text(ADD_SPEC)

    def only_float32(x, y):
        return add(x, y) if x.dtype == torch.float32 else add(x, x)

    result = kernelmill.check(only_float32, torch.add, PAIR, spec=tmp_path / "spec.yaml")
    assert result.failure.case["dtype"] == "bfloat16"


@pytest.mark.parametrize(
    ("reference", "args", "spec", "cause"),
    [
        (torch.add, (torch.ones(3), torch.ones(4)), None, "the reference fails on the example"),
        (torch.add, (1, 2), None, "none of the example's arguments is a tensor"),
        (torch.cat, ([torch.ones(3)],), None, "a list of tensors"),
        (lambda x, y: x + y.data_ptr(), PAIR, None, "launches a kernel of its own"),
        (F.dropout, (torch.ones(8), 0.5), None, "the reference is random"),
        (torch.add, PAIR, {"dtyps": []}, 'unknown key "dtyps"'),
        (torch.add, PAIR, {"inputs": {"z": {}}}, "the example has x, y"),
        (torch.add, PAIR, {"axes": {"N": {"max": 5}}}, "above the axis's max"),
    ],
)
def test_bad_input_gets_its_cause(reference, args, spec, cause):
    with pytest.raises(UsageError, match=cause):
        kernelmill.check(add, reference, args, spec=spec)


@triton.jit
def put(x_ptr, at_ptr, out_ptr):
    tl.store(out_ptr + tl.load(at_ptr + tl.program_id(0)), tl.load(x_ptr + tl.program_id(0)))


def test_a_kernel_that_needs_distinct_indices_is_told_so():
    def scatter(x, at):
        put[(len(x),)](x.contiguous(), at.contiguous(), out := x.new_zeros(len(x)))
        return out

    example = torch.randn(9), torch.randperm(9)
    result = kernelmill.check(scatter, lambda x, at: x.new_zeros(len(x)).index_add(0, at, x), example)
    assert not result.passed and any("`unique: true`" in hint for hint in result.hints)


class Sum(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, y, is_picky):
        ctx.is_picky = is_picky
        return add(x, y)

    @staticmethod
    def backward(ctx, upstream):
        assert upstream.is_contiguous() or not ctx.is_picky
        return upstream, upstream, None


class AddModule(torch.nn.Module):
    def forward(self, x, y):
        return x + y


def test_an_example_that_requires_a_gradient_has_it_judged():
    example, spec = (torch.randn(300, requires_grad=True), torch.randn(300)), {"axes": {"N": {"max": 300}}}
    assert (
        "with a backward pass"
        in kernelmill.assert_correct(lambda x, y: Sum.apply(x, y, False), AddModule(), example).reason
    )
    result = kernelmill.check(add, torch.add, example, spec=spec)
    assert (result.verdict, result.failure.code, result.failure.input) == ("wrong", "forward-only", "x")
    result = kernelmill.check(lambda x, y: Sum.apply(x, y, True), torch.add, example)
    assert result.failure.code == "refused" and "from an upstream gradient" in result.reason


def test_only_refused_values_get_the_advice_to_make_the_inputs():
    def picky(x, y):
        assert x.is_meta or bool((y == 1).all())
        return x + y

    spec = {"axes": {"N": {"max": 30}}, "inputs": {"y": {"values": "real"}}}
    with pytest.raises(RefusedCase, match="make_inputs"):
        kernelmill.check(add, picky, (torch.randn(30), torch.ones(30)), spec=spec)
    example = torch.randn(30, requires_grad=True), torch.randn(30)
    with pytest.raises(NothingToDifferentiate, match=r"depends on x$"):
        kernelmill.check(lambda x, y: Sum.apply(x, y, False), lambda x, y: x.detach() + y, example, spec=spec)


class Accumulate(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, state):
        add_blocks[lambda meta: (triton.cdiv(len(x), meta["BLOCK"]),)](x.contiguous(), state.clone(), state, len(x))
        return add(x, x)

    @staticmethod
    def backward(ctx, upstream):
        return add(upstream, upstream), None


def test_an_op_may_keep_a_state_and_have_gradients():
    def reference(x, state):
        state.add_(x.detach())
        return 2 * x

    example = torch.randn(30, requires_grad=True), torch.randn(30)
    spec = {"axes": {"N": {"max": 30}}, "inputs": {"state": {"layout": "contiguous"}}}
    assert "with a backward pass" in kernelmill.assert_correct(Accumulate.apply, reference, example, spec=spec).reason


@triton.jit
def double_tile(x_desc, out_desc):
    corner = [tl.program_id(0) * 32, tl.program_id(1) * 128]
    out_desc.store(corner, 2 * x_desc.load(corner))


def test_what_a_tensor_descriptor_refuses_is_only_not_covered():
    def double(x):
        out = x.new_empty(x.shape)
        descriptors = (TensorDescriptor.from_tensor(each, [32, 128]) for each in (x.contiguous(), out))
        double_tile[triton.cdiv(len(x), 32), triton.cdiv(x.shape[1], 128)](*descriptors)
        return out

    result = kernelmill.assert_correct(double, lambda x: 2 * x, (torch.randn(8, 128),))
    assert "16-byte aligned (test_check.py:" in str(result) and result.cases > 40
