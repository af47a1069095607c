"""Looks at what a run needs on this host, and says how to fix what is amiss."""

import contextlib
import importlib.util
import re
import shutil
import subprocess
from collections.abc import Iterator
from pathlib import Path
from typing import Literal

from kernelmill.authoring.workbench import Workbench
from kernelmill.errors import KernelmillError
from kernelmill.execution.host import Gpu, find_gpus, software
from kernelmill.model import Model
from kernelmill.workspace.container.image import runtime

_OLDEST = {"torch": (2, 11), "triton": (3, 6)}
_NEEDS_A_GPU = "it needs a GPU"


class Finding(Model):
    part: str
    status: Literal["ok", "absent", "broken"]  # a run can do without what is absent
    found: str
    remedy: str | None = None


def examine() -> list[Finding]:
    try:
        gpus = list(find_gpus().values())
    except KernelmillError as error:
        return [Finding(part="driver", status="broken", found=str(error), remedy="reload the driver, or reboot")]
    packages = [_package(name) for name in _OLDEST]
    probed = _probe(gpus) if all(finding.status == "ok" for finding in packages) else []
    return [*_hardware(gpus), *packages, *probed, _apptainer(), _slurm()]


def _hardware(gpus: list[Gpu]) -> Iterator[Finding]:
    if gpus:
        yield Finding(part="GPU", status="ok", found=f"{len(gpus)} x {gpus[0].name}, {gpus[0].memory_mib} MiB")
        yield Finding(part="driver", status="ok", found=gpus[0].driver)
        return
    remedy = "to time kernels, use a host with an NVIDIA GPU, and do not hide it with CUDA_VISIBLE_DEVICES"
    yield Finding(part="GPU", status="absent", found="none: kernels are judged under the interpreter", remedy=remedy)
    if not shutil.which("nvidia-smi"):
        yield Finding(
            part="driver", status="absent", found="no nvidia-smi", remedy="with a GPU, install NVIDIA's driver"
        )
    else:
        works, said = _ask("nvidia-smi", "-L")
        remedy = "" if works else "reinstall NVIDIA's driver, or reboot after an upgrade"
        yield Finding(part="driver", status="ok" if works else "broken", found=said, remedy=remedy or None)


def _package(name: str) -> Finding:
    version, oldest = software()[name], _OLDEST[name]
    if tuple(map(int, re.findall(r"\d+", version)[:2])) >= oldest:
        return Finding(part=name, status="ok", found=version)
    return Finding(part=name, status="broken", found=version, remedy=f'pip install "{name}>={oldest[0]}.{oldest[1]}"')


def _probe(gpus: list[Gpu]) -> Iterator[Finding]:
    """As the `environment` rule does, on the host."""
    try:
        record = Workbench(["container=off"]).engine.using(keeps_spares=False).probe().value
    except KernelmillError as error:
        remedy = "install a C compiler and Python's headers, which Triton needs"
        if gpus and "CUDA" in str(error):
            remedy = f"install a build of torch for a CUDA that driver {gpus[0].driver} supports, or a newer driver"
        yield Finding(part="kernels", status="broken", found=str(error), remedy=remedy)
        return
    yield Finding(part="kernels", status="ok", found=f"a trivial one compiles, and runs on {record.platform.name}")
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


def _apptainer() -> Finding:
    if not (program := runtime()):
        remedy = "to run in the CUDA image, install Apptainer or load its module"
        return Finding(part="Apptainer", status="absent", found="not on the PATH: rules run on the host", remedy=remedy)
    works, said = _ask(program, "--version")
    remedy = "" if works else "reinstall Apptainer, or run with --config container=off"
    return Finding(part="Apptainer", status="ok" if works else "broken", found=said, remedy=remedy or None)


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
