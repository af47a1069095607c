"""The oracle is of the same op. What the judge cannot work with is the spec's fault, and is named as that."""

import pytest
import torch

from kernelmill.errors import RefusedCase, SpecError
from kernelmill.execution.devices.interpreter import InterpreterDevice
from kernelmill.records.environment import EnvironmentRecord
from kernelmill.records.op import SpecRecord
from kernelmill.spec.kernel import Kernel
from kernelmill.spec.model import Spec
from kernelmill.verify.drawn import DrawnCase
from kernelmill.verify.harness import Harness
from kernelmill.verify.oracle.reference import Reference
from kernelmill.verify.validation import Validation
from support import ADD
from verify.in_torch import harness_for

SPEC = Spec.model_validate(
    {"op": "op", "inputs": {"x": {"shape": ["N"]}, "dims": [0]}, "dtypes": ["float32"], "workloads": [{"N": 8}]}
)


def oracle(source):
    reference, case = Reference(SpecRecord(spec=SPEC, reference_source=source), "cpu"), SPEC.workload_cases[0]
    return reference.oracle(reference.inputs(case))


def test_a_complex_result_is_refused():
    with pytest.raises(SpecError, match=r"specs/op/reference\.py: .*complex.*view_as_real"):
        oracle("import torch\ndef reference(x, dims):\n    return torch.fft.fft(x)")


@pytest.mark.parametrize("value", ["(0,)", "dtype", "[dtype]"])
def test_a_made_value_that_cannot_be_sent_to_the_kernel_is_refused(value):
    source = (
        f"def reference(x, dims):\n    return -x\ndef make_inputs(axes, dtype, *_):\n    return {{'dims': {value}}}"
    )
    with pytest.raises(SpecError, match='make_inputs must give a plain value for "dims"'):
        oracle(source)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize(
    "formula",
    [
        "F.rms_norm(x, x.shape)",
        "torch.rms_norm(x, x.shape, None, None)",
        "torch.nn.RMSNorm(x.shape, elementwise_affine=False)(x)",
        "x / (x.square().mean() + torch.finfo(x.dtype).eps).sqrt()",
        "(x.float() / (x.float().square().mean() + finfo(x.float().dtype).eps).sqrt()).to(x.dtype)",
        "(x / 0).nan_to_num() / 4",
    ],
)
def test_the_oracle_keeps_the_limits_of_the_cases_dtype(formula, dtype):
    spec = {"op": "op", "inputs": {"x": {"shape": ["N"]}}, "dtypes": [dtype], "workloads": [{"N": 64}]}
    source = f"import torch\nimport torch.nn.functional as F\nfrom torch import finfo\nreference = lambda x: {formula}"
    snapshot = SpecRecord(spec=Spec.model_validate(spec), reference_source=source)
    harness = Harness(EnvironmentRecord(timeout_s=60, platform=InterpreterDevice().platform()), snapshot)
    drawn = DrawnCase(harness, harness.spec.workload_cases[0].model_copy(update={"ranges": {"x": "small"}}))
    torchs = harness.reference.returned(drawn.inputs)
    ((_, _, (expected,)),) = drawn.expectations(torchs)
    torch.testing.assert_close(expected.truth, torchs[0].double(), rtol=0.02, atol=0)
    assert drawn.case.ranges == {"x": "small"}
    (tally,) = drawn.tally([torch.nn.functional.rms_norm(drawn.inputs["x"], [64], eps=0)])
    assert tally.objection


@pytest.mark.parametrize(
    "body",
    [
        "x[at + len(x)]",
        "x.gather(0, at + len(x))",
        "x.index_put((at - 2 * len(x),), x)",
        "F.embedding(at + len(x), x[:, None])",
        "F.cross_entropy(x[None], at[:1] + len(x))",
        "at // (at - at)",
    ],
)
def test_what_would_assert_on_a_gpu_raises_before_it_is_run(body):
    harness = harness_for({"x": {"shape": ["N"]}, "at": {"shape": ["N"], "values": {"index": "N"}}}, body, {"N": 8})
    with pytest.raises(RefusedCase, match=r"outside its bounds|divided by zero"):
        DrawnCase(harness, harness.spec.workload_cases[0])


def test_a_case_that_the_reference_refuses_is_left_out():
    harness = harness_for({"x": {"shape": ["N"]}, "y": {"shape": ["N"]}}, "x[2]; x + y", {"N": 64}, dtypes=["float32"])
    coverage = Validation(harness, Kernel("v1.py", ADD.encode()), 0).run_quickly()
    assert min(coverage.sizes["N"]) == 3
    assert any("cases that the reference refuses, such as x = float32[" in line for line in coverage.not_covered)


@pytest.mark.parametrize(
    "body",
    [
        "z = torch.empty(0, dtype=x.dtype); torch.mul(x, x, out=z); z.unsqueeze_(0).add_(1)",
        "torch.tensor(x.tolist()) + torch.from_numpy(x.float().numpy())",
        "torch.view_as_real(torch.fft.rfft(x.float()))",
        "x * table(len(x)).to(x.dtype)",
        "x = x.detach().requires_grad_(); torch.autograd.grad(x.softmax(0).square().sum(), x)[0]",
        "x + (x.data_ptr() > 0)",
    ],
)
def test_an_unusual_reference_has_an_oracle(body):
    cached = "import functools\ntable = functools.cache(lambda n: (torch.arange(n) / 7).cos())\n"
    harness = harness_for({"x": {"shape": ["N"]}}, body, {"N": 9}, ["bfloat16"], extra=cached)
    inputs = harness.reference.inputs(harness.spec.workload_cases[0])
    (truth,), (torchs,) = harness.reference.oracle(inputs), harness.reference.returned(inputs)
    assert (type(truth), truth.dtype) == (torch.Tensor, torch.float64)
    torch.testing.assert_close(truth, torchs.double(), rtol=0.02, atol=0.01)
