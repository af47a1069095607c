"""What can be learned about the machine in a few milliseconds, without importing torch."""

import contextlib
import fcntl
import functools
import importlib.metadata
import json
import os
import platform
import re
import subprocess
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from kernelmill.bundle import module_command
from kernelmill.errors import MachineFault

INTERPRETER = "cpu-interpreter"
_LISTER = "kernelmill.execution.cuda_devices"
NEWEST_TRITON = (3, 9)  # that the hooks into its internals are tested with


@dataclass(frozen=True)
class Gpu:
    """Or a MIG slice of one."""

    name: str
    driver: str
    memory_mib: int
    uuid: str = ""
    cuda: int = 0  # the newest major version that the driver supports; 0: not known
    is_exclusive: bool = False  # it takes one process at a time
    is_sliced: bool = False


def label_of(gpu_name: str) -> str:
    words = re.findall(r"[a-z0-9]+", gpu_name.lower())
    return "-".join(words if words[:1] == ["nvidia"] else ["nvidia", *words])


def find_gpu() -> Gpu | None:
    """The GPU that CUDA will call device 0."""
    return next(iter(find_gpus().values()), None)


def find_gpus() -> dict[str, Gpu]:
    """The first visible GPU and the others of its model, by UUID."""
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    try:
        gpus = installed_gpus() if visible is None or visible.strip()[:1] not in ("", "-") else []
    except MachineFault:  # `doctor` tells of that
        return {}
    if len({gpu.name for gpu in gpus}) > 1 or any(gpu.is_sliced for gpu in gpus):
        gpus = list(_as_cuda_sees(tuple(gpus), visible, os.environ.get("CUDA_DEVICE_ORDER")))
    elif visible is not None and len(gpus) > 1:  # a scheduler that shows one GPU may give its number on the whole host
        gpus = list(_named_in(visible, gpus))
    return {gpu.uuid: gpu for gpu in gpus if gpu.name == gpus[0].name}


def installed_gpus() -> list[Gpu]:
    """In the order of their buses. Raises MachineFault if a driver is installed and does not work."""
    import pynvml  # most jobs can spare its import

    def ask(query: Callable[[Any], Any], handle: Any, unknown: Any) -> Any:
        with contextlib.suppress(pynvml.NVMLError):
            return query(handle)
        return unknown

    try:
        pynvml.nvmlInit()
        driver, cuda = pynvml.nvmlSystemGetDriverVersion(), pynvml.nvmlSystemGetCudaDriverVersion() // 1000
        handles = [ask(pynvml.nvmlDeviceGetHandleByIndex, at, None) for at in range(pynvml.nvmlDeviceGetCount())]
        return [
            Gpu(
                pynvml.nvmlDeviceGetName(handle),
                driver,
                ask(lambda own: pynvml.nvmlDeviceGetMemoryInfo(own).total, handle, 0) // 2**20,
                pynvml.nvmlDeviceGetUUID(handle),
                cuda,
                ask(pynvml.nvmlDeviceGetComputeMode, handle, None) == pynvml.NVML_COMPUTEMODE_EXCLUSIVE_PROCESS,
                ask(pynvml.nvmlDeviceGetMigMode, handle, [None])[0] == pynvml.NVML_DEVICE_MIG_ENABLE,
            )
            for handle in handles
            if handle is not None
        ]
    except pynvml.NVMLError as error:
        if error.value == pynvml.NVML_ERROR_LIBRARY_NOT_FOUND:
            return []
        raise MachineFault(f"NVIDIA's driver does not answer: {error}") from None


def _named_in(visible: str, gpus: list[Gpu]) -> Iterator[Gpu]:
    """CUDA numbers GPUs of one model by their buses, and stops at the first name that fits none."""
    for wanted in dict.fromkeys(map(str.strip, visible.split(","))):
        fitting = [gpu for at, gpu in enumerate(gpus) if wanted == str(at) or (wanted and gpu.uuid.startswith(wanted))]
        if not fitting:
            return
        yield fitting[0]


@functools.cache
def _as_cuda_sees(gpus: tuple[Gpu, ...], *_settings: str | None) -> tuple[Gpu, ...]:
    """Only CUDA knows which model it puts first, and which slice it may use. Asking starts it, so a child does that."""
    asked = subprocess.run(module_command(sys.executable, _LISTER), capture_output=True, text=True, check=False)
    if asked.returncode:
        raise MachineFault(f"CUDA does not list its GPUs: {asked.stderr.strip()[-300:]}")
    whole = {gpu.uuid: gpu for gpu in gpus}
    return tuple(
        Gpu(name, gpus[0].driver, size // 2**20, f"MIG-{uuid}", gpus[0].cuda, is_sliced=True)
        if " MIG " in name
        else whole[f"GPU-{uuid}"]
        for uuid, name, size in json.loads(asked.stdout)
    )


def why_not_shared(gpu: Gpu) -> str | None:
    """Why the judge and a kernel could not each have a process on it. Under MPS they count as one."""
    if gpu.is_exclusive and not Path(os.environ.get("CUDA_MPS_PIPE_DIRECTORY", "/tmp/nvidia-mps"), "control").exists():
        return (
            f"the {gpu.name} is in exclusive-process mode, and the judge and a kernel each need a process on it: "
            f"have it set to the default mode (nvidia-smi -c DEFAULT), or use device={INTERPRETER}"
        )
    return None


def release_of(version: str) -> tuple[int, ...]:
    return tuple(map(int, re.findall(r"\d+", version)[:2]))


def software() -> dict[str, str]:
    """The versions here of all that a verdict or a time can depend on."""
    found = {"python": platform.python_version()}
    for package in "torch", "triton", "numpy":
        try:
            found[package] = importlib.metadata.version(package)
        except importlib.metadata.PackageNotFoundError:
            found[package] = "absent"
    return found


def lock_folder() -> Path:
    """Where each GPU's lock is. Made if need be, and open to all: other users time on these GPUs too."""
    folder = Path(os.environ.get("KERNELMILL_LOCK_DIR", "/tmp/kernelmill-locks"))
    with contextlib.suppress(FileExistsError):
        folder.mkdir(parents=True)
        folder.chmod(0o1777)
    return folder


@contextlib.contextmanager
def open_lock_file(name: str) -> Iterator[int]:
    path = lock_folder() / name
    try:
        with contextlib.suppress(FileExistsError):
            path.touch(exist_ok=False)
            path.chmod(0o666)
    except PermissionError:
        raise MachineFault(
            f"{path.parent} holds the GPUs' locks, and has to be open to all users: have its owner run "
            f"`chmod 1777 {path.parent}`, or name another in KERNELMILL_LOCK_DIR"
        ) from None
    with path.open("rb", buffering=0) as file:
        try:
            yield file.fileno()
        finally:
            fcntl.flock(file, fcntl.LOCK_UN)  # closing would leave it with any process that a reference has forked
