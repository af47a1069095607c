"""Where a fork server listens, which depends on all that it must have in common with its clients."""

import contextlib
import fcntl
import importlib.util
import os
import site
import sys
from collections.abc import Iterator, Mapping
from pathlib import Path

from kernelmill.bundle import PACKAGE
from kernelmill.errors import MachineFault
from kernelmill.execution.import_path import HOST_PATH
from kernelmill.files import digest, digest_files

SUPERVISOR = "_KERNELMILL_SUPERVISOR"  # the variable that names the socket of the run's supervisor

# Variables that take effect while Python, torch or Triton start: each setting of them has a server of its own.
_READ_AT_IMPORT = (
    "APPTAINER_CONTAINER", "CUBLAS", "CUDA_", "HOME", "KERNELMILL_", "LD_", "NVIDIA_TF32_", "PTXAS_", "PYTHON",
    "PYTORCH_", "SLURM_JOB_ID", "TORCH_", "TORCHDYNAMO_", "TORCHINDUCTOR_", "TRITON_",
)  # fmt: skip
_READ_AT_USE = ("KERNELMILL_IMAGE_DIR", "KERNELMILL_LOCK_DIR", "TORCHINDUCTOR_CACHE_DIR")


def private_folder() -> Path:
    folder = Path(f"/tmp/kernelmill-{os.getuid()}")  # not TMPDIR: a socket's path has to be short
    folder.mkdir(mode=0o700, exist_ok=True)
    if (status := folder.lstat()).st_uid != os.getuid() or status.st_mode & 0o077:
        raise MachineFault(f"{folder} is open to other users, so it cannot hold the fork server's socket: remove it")
    return folder


def supervisor_of(environment: Mapping[str, str]) -> str | None:
    """The supervisor whose run the server ends with. None for a server that stays until it is idle."""
    confined = environment.keys() & {"APPTAINER_CONTAINER", "SLURM_JOB_ID", HOST_PATH}
    return None if "KERNELMILL_IDLE_S" in environment and not confined else environment.get(SUPERVISOR)


def address_for(environment: Mapping[str, str]) -> Path:
    origins = [found.origin for name in ("torch", "triton") if (found := importlib.util.find_spec(name))]
    installed = [f"{origin} {Path(origin).stat().st_mtime_ns}" for origin in origins if origin]
    # A server holds the modules and the search path of its start, and pip touches the folder that it installs into.
    installed += [
        f"{folder} {Path(folder).stat().st_mtime_ns}" for folder in site.getsitepackages() if Path(folder).exists()
    ]
    installed += [str(Path(folder).absolute()) for folder in environment.get("PYTHONPATH", "/").split(os.pathsep)]
    names = [name for name in environment if name.startswith(_READ_AT_IMPORT) and name not in _READ_AT_USE]
    settings = sorted(f"{name}={environment[name]}" for name in names)
    code = digest_files(PACKAGE.rglob("*.py"))
    key = digest(sys.executable, str(PACKAGE), code, supervisor_of(environment) or "", *installed, *settings)
    return private_folder() / f"{key}.sock"


@contextlib.contextmanager
def door(address: Path) -> Iterator[None]:
    """Held to connect and to shut down, so that nobody connects to a server that is leaving."""
    with address.with_name("door").open("a") as file:
        fcntl.flock(file, fcntl.LOCK_EX)
        yield
