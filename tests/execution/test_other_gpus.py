"""GPUs and drivers that are not at hand: the real bindings on stand-in libraries."""

import json
import os
import signal
import subprocess
import sys

import pynvml
import pytest

from kernelmill.authoring import doctor
from kernelmill.errors import UsageError
from kernelmill.execution import host
from kernelmill.execution.host import find_gpus
from kernelmill.workspace.container import image
from kernelmill.workspace.settings import read_options
from support import ADD, ADD_SPEC, CHECKOUT, StandIns, Workspace

SEEN = "b000b0b0-b0b0-b0b0-b0b0-b0b0b0b0b0b0"  # the UUID that libcuda.c gives
USES_THE_DRIVER = """
import ctypes, os, platform, torch
from kernelmill.errors import MachineFault
from kernelmill.execution.devices.cuda import driver
torch.cuda.synchronize, platform.release = lambda: None, lambda: "5.15-microsoft-standard-WSL2"
driver._bytes_at = lambda at, size: torch.frombuffer((ctypes.c_char * size).from_address(at), dtype=torch.uint8)
driver.forget_cache_priorities()
try:
    memory, handle = driver.share(1000)
    driver.attach(handle, 1000).fill_(7)
    print(len(memory), int(memory.min()), flush=True)
    driver.unshare(memory)
except MachineFault as fault:
    print(fault, flush=True)
fenced = driver.fenced(1000).fill_(1)
print(len(fenced), flush=True)
ctypes.string_at(fenced.data_ptr() + len(fenced), 1)
"""


@pytest.fixture
def gpus(tmp_path, monkeypatch):
    library = ["gcc", "-shared", "-fPIC", "-o", tmp_path / "libcuda.so.1", CHECKOUT / "tests/stand_in/libcuda.c"]
    subprocess.run(library, check=True)
    monkeypatch.setenv("LD_LIBRARY_PATH", str(tmp_path), prepend=os.pathsep)
    host._as_cuda_sees.cache_clear()
    StandIns(tmp_path, monkeypatch)
    return lambda *listed: monkeypatch.setenv("STAND_IN_GPUS", json.dumps(listed))


@pytest.mark.parametrize(
    ("refused", "said"),
    [
        ("cuCtxResetPersistingL2Cache", "1000 7\n"),
        (
            "cuIpcOpenMemHandle",
            "CUDA_ERROR_NOT_SUPPORTED. A kernel gets its inputs by CUDA IPC, which this WSL2 driver",
        ),
    ],
)
def test_memory_is_shared_and_fenced_and_a_refusal_is_passed_over_or_explained(gpus, monkeypatch, refused, said):
    monkeypatch.setenv("REFUSED", refused)
    done = subprocess.run([sys.executable, "-c", USES_THE_DRIVER], capture_output=True, text=True)
    assert said in done.stdout and done.stdout.endswith("65536\n") and done.returncode == -signal.SIGSEGV, done


def test_gpus_of_one_model_go_by_number_or_uuid(gpus, monkeypatch):
    gpus({"uuid": "GPU-aa"}, {"uuid": "GPU-bb"}, {"uuid": "GPU-cc"})
    for visible, found in ("2, GPU-a,7,1", ["GPU-cc", "GPU-aa"]), ("", []), ("-1", []):
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
        assert list(find_gpus()) == found


def test_among_several_models_cudas_first_counts(gpus, monkeypatch):
    gpus({"uuid": "GPU-aa", "name": "NVIDIA T400"}, {"uuid": f"GPU-{SEEN}", "name": "NVIDIA A100"})
    monkeypatch.setenv("GPU_NAME", "NVIDIA A100")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0")
    assert {uuid: gpu.name for uuid, gpu in find_gpus().items()} == {f"GPU-{SEEN}": "NVIDIA A100"}


def test_a_mig_slice_has_its_own_name_and_memory(gpus, monkeypatch):
    gpus({"uuid": "GPU-aa", "name": "NVIDIA A100", "mig": pynvml.NVML_DEVICE_MIG_ENABLE})
    monkeypatch.setenv("GPU_NAME", "NVIDIA A100 MIG 1g.10gb")
    ((uuid, gpu),) = find_gpus().items()
    assert (uuid, host.label_of(gpu.name), gpu.memory_mib) == (f"MIG-{SEEN}", "nvidia-a100-mig-1g-10gb", 10240)


def test_exclusive_mode_is_named_before_any_job(gpus, tmp_path, monkeypatch):
    gpus({"uuid": "GPU-0", "mode": pynvml.NVML_COMPUTEMODE_EXCLUSIVE_PROCESS})
    workspace = Workspace(tmp_path, StandIns.LABEL).add("add", ADD_SPEC, {"v1": ADD})
    assert "exclusive-process mode" in workspace.run(status=2) and not workspace.journal
    (broken,) = [finding for finding in doctor.examine() if finding.status == "broken"]
    assert broken.part == "GPU" and "nvidia-smi -c DEFAULT" in broken.remedy
    (tmp_path / "control").touch()
    monkeypatch.setenv("CUDA_MPS_PIPE_DIRECTORY", str(tmp_path))
    assert not host.why_not_shared(host.find_gpu())


def test_doctor_names_a_broken_driver_and_a_missing_ninja(gpus, monkeypatch):
    gpus({"error": "NVML_ERROR_LIB_RM_VERSION_MISMATCH"})
    monkeypatch.setenv("PATH", "")
    monkeypatch.setattr(doctor, "_probe", lambda *_: [])
    found = {finding.part: finding for finding in doctor.examine()}
    assert found["driver"].status == "broken" and "mismatch" in found["driver"].found.lower()
    assert "pip install ninja" in found["CUDA C++"].remedy


def test_an_old_driver_keeps_the_run_on_the_host_and_doctor_says_so(gpus, tmp_path, monkeypatch):
    gpus({"uuid": "GPU-0", "driver": "550.54", "cuda": 12040})
    monkeypatch.setenv("KERNELMILL_IMAGE_DIR", str(tmp_path))
    for module in image, doctor:
        monkeypatch.setattr(module, "runtime", lambda: "true")
    monkeypatch.setattr(doctor, "_probe", lambda *_: [])
    why = "the image needs CUDA 13, and driver 550.54 supports CUDA 12 at most"
    assert image.choose_image(read_options({}), host.find_gpu()) == (None, why)
    assert any(why in finding.found for finding in doctor.examine())
    assert image.choose_image(read_options({"device": "cpu-interpreter"}), host.find_gpu())[0]
    with pytest.raises(UsageError, match=why):
        image.choose_image(read_options({"container": "required"}), host.find_gpu())
