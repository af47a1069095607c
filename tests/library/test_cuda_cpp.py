import ctypes
import runpy

import pytest
import torch

from kernelmill.execution.cuda_cpp import find_nvcc, is_cuda_cpp, needs_of
from kernelmill.execution.devices.cuda import CudaDevice
from kernelmill.spec.kernel import Kernel
from kernelmill.verify.validation import Validation
from library.harnesses import SPECS, harness_of

FILE = SPECS / "relu" / "cuda_cpp.py"
needs_nvcc = pytest.mark.skipif(not find_nvcc(), reason="needs nvcc")


def test_cuda_cpp_is_told_from_its_text_and_torch_needs_nvcc_to_build_it():
    assert is_cuda_cpp(FILE.read_bytes()) and not is_cuda_cpp(b'"""Like a __global__ function."""\n# __global__\n')
    assert needs_of(FILE.read_bytes(), "sm_80, nvcc") == ["sm_80", "nvcc"]
    assert needs_of(b"import torch.utils.cpp_extension\nS = '__global__ void f() {}'", None) == ["nvcc", "ninja"]


def test_a_gpu_without_nvcc_lacks_it(monkeypatch, tmp_path):
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setenv("CUDA_HOME", str(tmp_path))
    assert CudaDevice().lacks("nvcc").startswith("needs nvcc")


def test_a_build_does_not_count_against_the_time_limit(tmp_path):
    (tmp_path / "nvcc").write_text("#!/bin/sh\nsleep 3\n")
    (tmp_path / "nvcc").chmod(0o755)
    harness = harness_of("relu")
    harness.environment = harness.environment.model_copy(update={"timeout_s": 2})
    source = f"import subprocess\nsubprocess.run([{str(tmp_path / 'nvcc')!r}], check=True)\nsolve = abs"
    with harness.kernel(Kernel("v1.py", source.encode())) as worker:
        assert worker.offered_configs()[0] == []


@needs_nvcc
@pytest.mark.skipif(torch.cuda.is_available(), reason="the test below runs it")
def test_it_builds_and_says_why_it_cannot_launch(monkeypatch, tmp_path):
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    launch = runpy.run_path(str(FILE))["launcher"](9, 0)
    assert b"CUDA" in launch(0, None, None, 1, ctypes.c_void_p())


@needs_nvcc
@pytest.mark.gpu
def test_it_is_right_on_a_gpu():
    assert Validation(harness_of("relu", CudaDevice()), Kernel(FILE.name, FILE.read_bytes()), seed=0).run().cases > 30
