"""repro.py for specs at the edges of what is allowed. test_verdicts.py tries it for each kind of fault."""

import subprocess
import sys

from kernelmill.errors import KernelFault
from kernelmill.files import write_atomically
from kernelmill.records.op import SpecRecord
from kernelmill.records.version import SNAPSHOT
from kernelmill.spec.model import Spec
from kernelmill.verify.harness import Harness
from kernelmill.verify.repro import repro_files
from kernelmill.verify.shrink import Finding
from library.harnesses import harness_of
from support import ADD, edited

REFERENCE = """\
import torch

def reference(x, y, *_):
    return x + y

def make_inputs(axes, dtype, generator, device):
    return {"x": torch.tensor([1.0, torch.nan])}
"""


def test_a_right_kernel_passes_with_inf_and_nan_among_inputs_of_any_name(tmp_path):
    inputs = {"x": {"shape": [2]}, "y": {"shape": [2]}, "function": [float("-inf"), float("nan")]}
    spec = Spec.model_validate({"op": "op", "inputs": inputs, "dtypes": ["float32"], "workloads": [{}]})
    harness = Harness(harness_of("vector_add").environment, SpecRecord(spec=spec, reference_source=REFERENCE))
    (tmp_path / SNAPSHOT).write_text(edited(ADD, "solve(x, y)", "solve(x, y, _)"))
    for name, content in repro_files(
        harness, Finding(spec.workload_cases[0], KernelFault("wrong", "")), interpret=True
    ).items():
        write_atomically(tmp_path / name, content)
    script = tmp_path / "repro.py"
    ran = subprocess.run([sys.executable, script], capture_output=True, text=True)
    assert ran.returncode == 0, ran.stderr
