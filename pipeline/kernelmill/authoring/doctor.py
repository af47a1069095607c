"""Looks at what a run needs on this host, and says how to fix what is amiss."""

import contextlib
import importlib.util
import shutil
import subprocess
from collections.abc import Iterator
from pathlib import Path
from typing import Literal

from kernelmill.authoring.workbench import Workbench, options_from
from kernelmill.errors import KernelmillError
from kernelmill.execution.cuda_cpp import NINJA, NVCC, find_nvcc
from kernelmill.execution.host import Gpu, find_gpus, installed_gpus, release_of, software, why_not_shared
from kernelmill.model import Model
from kernelmill.workspace.container.image import choose_image, runtime

_OLDEST = {"torch": (2, 11), "triton": (3, 6)}
_NEEDS_A_GPU = "it needs a GPU"

Status = Literal["ok", "absent", "broken"]  # a run can do without what is absent


class Finding(Model):
    part: str
    status: Status
    found: str
    remedy: str | None = None


def examine() -> list[Finding]:
    try:
        installed, gpus = installed_gpus(), list(find_gpus().values())
    except KernelmillError as error:
        remedy = "reinstall NVIDIA's driver, or reboot after an upgrade"
        installed, gpus, driver = [], [], Finding(part="driver", status="broken", found=str(error), remedy=remedy)
    else:
        driver = _driver(installed)
    packages, (container, is_ready) = [_package(name) for name in _OLDEST], _container(gpus)
    findings = [_gpu(gpus), driver, *packages]
    can_probe = all(finding.status != "broken" for finding in (findings[0], *packages * (not is_ready)))
    return [*findings, *(_probe(gpus, is_ready) if can_probe else []), _cuda_cpp(), container, _slurm()]


def _gpu(gpus: list[Gpu]) -> Finding:
    if not gpus:
        remedy = "to time kernels, use a host with an NVIDIA GPU, and do not hide it with CUDA_VISIBLE_DEVICES"
        return Finding(
            part="GPU", status="absent", found="none: kernels are judged under the interpreter", remedy=remedy
        )
    why = why_not_shared(gpus[0])
    found = f"{len(gpus)} x {gpus[0].name}, {gpus[0].memory_mib} MiB"
    return Finding(part="GPU", status="broken" if why else "ok", found=found, remedy=why)


def _driver(gpus: list[Gpu]) -> Finding:
    if gpus:
        return Finding(part="driver", status="ok", found=f"{gpus[0].driver}, for CUDA up to {gpus[0].cuda}")
    return Finding(part="driver", status="absent", found="none", remedy="with a GPU, install NVIDIA's driver")


def _package(name: str) -> Finding:
    version, oldest = software()[name], _OLDEST[name]
    if release_of(version) >= oldest:
        return Finding(part=name, status="ok", found=version)
    return Finding(part=name, status="broken", found=version, remedy=f'pip install "{name}>={oldest[0]}.{oldest[1]}"')


def _probe(gpus: list[Gpu], in_image: bool) -> Iterator[Finding]:
    """As the `environment` rule does."""
    try:
        record = Workbench([] if in_image else ["container=off"]).engine.using(keeps_spares=False).probe().value
    except KernelmillError as error:
        remedy = "install a C compiler and Python's headers, which Triton needs"
        if "CUDA IPC" in str(error) or "hook" in str(error):
            remedy = ""  # the error has it
        elif gpus and "CUDA" in str(error):
            remedy = f"install a build of torch for a CUDA that driver {gpus[0].driver} supports, or a newer driver"
        yield Finding(part="kernels", status="broken", found=str(error), remedy=remedy or None)
        return
    where = f"{record.platform.name}, {'in the image' if in_image else 'on the host'}"
    yield Finding(part="kernels", status="ok", found=f"a trivial one compiles, and runs on {where}")
    if not record.ceilings:
        yield Finding(part="timer", status="absent", found=_NEEDS_A_GPU)
    elif record.without_cupti:
        remedy = "end any other profiler on this GPU, and use a torch with the CUPTI that suits the driver"
        yield Finding(part="timer", status="absent", found=f"events only: {record.without_cupti}", remedy=remedy)
    else:
        yield Finding(
            part="timer", status="ok", found=f"CUPTI; a copy reaches {record.ceilings.bytes_per_s / 1e9:.0f} GB/s"
        )
    if why := record.without_sanitizer:
        remedy = "" if why == _NEEDS_A_GPU else "install the CUDA toolkit's compute-sanitizer, or set CUDA_HOME"
        yield Finding(part="sanitizer", status="absent", found=why, remedy=remedy or None)
    else:
        yield Finding(part="sanitizer", status="ok", found="compute-sanitizer finds a planted fault")


def _cuda_cpp() -> Finding:
    remedies = {NVCC: "install the CUDA toolkit, or set CUDA_HOME", NINJA: "pip install ninja"}
    if lacking := [name for name, path in ((NVCC, find_nvcc()), (NINJA, shutil.which(NINJA))) if not path]:
        remedy = f"for versions in CUDA C++: {'; '.join(map(remedies.__getitem__, lacking))}"
        return Finding(part="CUDA C++", status="absent", found=f"no {' and no '.join(lacking)}", remedy=remedy)
    return Finding(part="CUDA C++", status="ok", found="nvcc and ninja")


def _container(gpus: list[Gpu]) -> tuple[Finding, bool]:
    """Also whether a run here would use an image that exists."""

    def found(status: Status, words: str, remedy: str | None = None) -> Finding:
        return Finding(part="Apptainer", status=status, found=words, remedy=remedy)

    if not (program := runtime()):
        remedy = "to run in the CUDA image, install Apptainer or load its module"
        return found("absent", "not on the PATH: rules run on the host", remedy), False
    works, said = _ask(program, "--version")
    if not works:
        return found("broken", said, "reinstall Apptainer, or run with --config container=off"), False
    try:
        image, why = choose_image(options_from(()), next(iter(gpus), None))
    except KernelmillError as error:
        return found("broken", str(error)), False
    if not image:
        remedy = "to run in a container, name an image that suits: --config image=PATH"
        return found("absent", f"rules run on the host, since {why}", None if why == "container=off" else remedy), False
    state = "the first run builds the image, which has not been tried" if image.source else str(image.path)
    return found("ok", f"{said}; {state}"), not image.source


def _slurm() -> Finding:
    def absent(found: str, remedy: str) -> Finding:
        return Finding(part="Slurm", status="absent", found=found, remedy=remedy)

    if not (shutil.which("sbatch") and shutil.which("scontrol")):
        return absent("no sbatch on the PATH", "for cluster runs, use a login node")
    works, said = _ask("scontrol", "ping")
    if not works:
        return absent(said, "for cluster runs, use a login node, or ask why its controller is down")
    if not importlib.util.find_spec("snakemake_executor_plugin_slurm"):
        return absent("Snakemake's plugin is missing", "pip install snakemake-executor-plugin-slurm")
    return Finding(part="Slurm", status="ok", found=said)


def _ask(*command: str) -> tuple[bool, str]:
    """Whether it succeeded, and the first line that it printed."""
    with contextlib.suppress(subprocess.TimeoutExpired, OSError):
        done = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, text=True, timeout=5, check=False)
        return not done.returncode, (done.stdout + done.stderr).strip().partition("\n")[0]
    return False, f"{Path(command[0]).name} does not answer"
