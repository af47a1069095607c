"""What can be learned about the machine in a few milliseconds, without importing torch."""

import contextlib
import importlib.metadata
import os
import platform
import re
import shutil
import subprocess
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from kernelmill.errors import MachineFault

INTERPRETER = "cpu-interpreter"


@dataclass(frozen=True)
class Gpu:
    name: str
    driver: str
    memory_mib: int
    uuid: str = ""


def label_of(gpu_name: str) -> str:
    words = re.findall(r"[a-z0-9]+", gpu_name.lower())
    return "-".join(words if words[:1] == ["nvidia"] else ["nvidia", *words])


def find_gpu() -> Gpu | None:
    """The GPU that CUDA will call device 0."""
    return next(iter(find_gpus().values()), None)


def find_gpus() -> dict[str, Gpu]:
    """The first visible GPU and the others of its model, by what CUDA_VISIBLE_DEVICES may call each."""
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    gpus = _installed_gpus() if visible is None or visible.strip()[:1] not in ("", "-") else {}
    found: dict[str, Gpu] = {}
    for wanted in [gpu.uuid for gpu in gpus.values()] if visible is None else map(str.strip, visible.split(",")):
        gpu = gpus.get(wanted) or next((gpu for gpu in gpus.values() if gpu.uuid.startswith(wanted)), None)
        if len(gpus) == 1:  # a scheduler that hides the other GPUs may still give this one's number on the whole host
            (gpu,) = gpus.values()
        if not wanted or not gpu or gpu in found.values():
            break  # as CUDA does
        found[wanted] = gpu
    first = next(iter(found.values()), None)
    return {wanted: gpu for wanted, gpu in found.items() if first and gpu.name == first.name}


def _installed_gpus() -> dict[str, Gpu]:
    """By index."""
    if not shutil.which("nvidia-smi"):
        return {}
    query = ["nvidia-smi", "--query-gpu=index,uuid,name,driver_version,memory.total", "--format=csv,noheader,nounits"]
    try:
        listing = subprocess.run(query, capture_output=True, text=True, timeout=60, check=False).stdout
    except subprocess.TimeoutExpired:
        raise MachineFault(f"nvidia-smi does not answer; fix the driver, or use device={INTERPRETER}") from None
    rows = [fields for line in listing.splitlines() if len(fields := line.split(", ")) == 5]
    return {
        index: Gpu(name, driver, int(memory) if memory.isdigit() else 0, uuid)
        for index, uuid, name, driver, memory in rows
    }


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
    with contextlib.suppress(FileExistsError):
        path.touch(exist_ok=False)
        path.chmod(0o666)
    with path.open("rb", buffering=0) as file:
        yield file.fileno()
