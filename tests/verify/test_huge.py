"""A case that is too large for a GPU to judge."""

import pytest

from kernelmill.errors import KernelFault
from kernelmill.records.environment import EnvironmentRecord
from kernelmill.records.op import SpecRecord
from kernelmill.spec.kernel import Kernel
from kernelmill.spec.model import Spec
from kernelmill.verify.harness import Harness
from kernelmill.verify.validation import Validation
from stand_in import stand_in_gpu
from support import ADD, StandIns


def test_its_offsets_are_still_checked(tmp_path, monkeypatch):
    stand_in_gpu.install(monkeypatch.setattr)
    StandIns(tmp_path, monkeypatch).set(elements=2000)
    inputs = {name: {"shape": ["N"], "layout": "contiguous"} for name in "xy"}
    keys = {"reference": "torch.add", "dtypes": ["float32"], "axes": {"N": {"max": 2**31 + 2**12}}}
    spec = Spec.model_validate({"op": "add", "inputs": inputs, "workloads": [{"N": 100}], **keys})
    platform = stand_in_gpu.StandInGpu().platform()
    environment = EnvironmentRecord(timeout_s=60, platform=platform, without_sanitizer="there is none")
    with pytest.raises(KernelFault, match="element -2147"):
        Validation(Harness(environment, SpecRecord(spec=spec)), Kernel("v1.py", ADD.encode()), 0).run()
