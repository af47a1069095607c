"""The oracle is of the same op. What the judge cannot work with is the spec's fault, and is named as that."""

import pytest
import torch

from kernelmill.errors import SpecError
from kernelmill.execution.devices.interpreter import InterpreterDevice
from kernelmill.records.environment import EnvironmentRecord
from kernelmill.records.op import SpecRecord
from kernelmill.spec.model import Spec
from kernelmill.verify.drawn import DrawnCase
from kernelmill.verify.harness import Harness
from kernelmill.verify.oracle.reference import Reference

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
