"""What becomes of a kernel on a GPU that is too small for it, and under a Triton that is too new."""

import subprocess
import sys

import pytest

from kernelmill.engine.tasks.hooks import check_hooks
from kernelmill.engine.tasks.run import run_kernel
from kernelmill.execution.devices.interpreter import InterpreterDevice
from kernelmill.spec.kernel import Kernel
from library.harnesses import SPECS, harness_of
from support import ADD, ADD_SPEC, CHECKOUT, edited


@pytest.mark.parametrize(("stages", "verdict"), [(5, "unsupported"), (12, "crashed")])
def test_a_launch_that_another_gpu_holds_is_unsupported_and_one_that_none_holds_has_crashed(
    monkeypatch, stages, verdict
):
    monkeypatch.setattr(InterpreterDevice, "capability", 89)
    harness = harness_of("matmul", workloads=[{"M": 16, "N": 16, "K": 16, "dtype": "bfloat16"}])
    kernel_of = harness.kernel
    harness.kernel = lambda *given, **named: kernel_of(*given, **{"chip": harness.device.chip} | named)
    source = edited((SPECS / "matmul/v2.py").read_text(), "block // 16", f"block // 16, num_stages={stages}")
    record = run_kernel(harness, Kernel("v1.py", source.encode()), None)
    assert record.outcome == verdict and "Hardware limit: 101376" in record.reason
    assert ("fits sm_90, but not this GPU" in record.reason) == (verdict == "unsupported")


def test_a_sample_of_the_library_compiles_for_other_gpus():
    sample = ["--ops", "grouped_matmul", "fp8_rowwise_matmul", "--versions", "v3", "--targets", "sm_80", "sm_120"]
    done = subprocess.run(
        [sys.executable, "benchmarks/portability.py", *sample], cwd=CHECKOUT, capture_output=True, text=True
    )
    assert done.returncode == 0 and done.stdout.count("v3") == 3, done.stdout + done.stderr


def test_the_hooks_work_with_this_triton():
    assert check_hooks(harness_of("matmul").environment) is None


# Its tl.dot goes past the hook that gives it bfloat16.
NEWER = """
import importlib.machinery, sys

class Finder:
    def find_spec(name, path, target=None):
        if name == "kernelmill.execution.devices.interpreter.numerics":
            import triton.runtime.interpreter as interpreter
            interpreter.interpreter_builder.create_dot = interpreter.interpreter_builder.create_dot
        if name == "kernelmill.execution.host":
            import triton
            triton.__version__ = "9.0.0"

sys.meta_path.insert(0, Finder)
"""


@pytest.mark.slow
def test_a_new_triton_that_breaks_them_is_the_machines_fault(workspace, tmp_path, monkeypatch):
    (tmp_path / "sitecustomize.py").write_text(NEWER)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    printed = workspace.add("add", ADD_SPEC, {"v1": ADD}).run(flags=["--retries=0"], status=1)
    assert "Triton 9.0.0" in printed and workspace.verdicts("add") == {"v1": None}
