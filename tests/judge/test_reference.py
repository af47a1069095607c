"""What the judge cannot work with is the spec's fault, and is named as that."""

import pytest

from kernelmill.errors import SpecError
from kernelmill.judge.reference import Reference
from kernelmill.records.op import SpecRecord
from kernelmill.spec.model import Spec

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
