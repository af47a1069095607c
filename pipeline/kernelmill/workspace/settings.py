"""The settings of a run, from `--config`."""

import difflib
import os
import re
from collections.abc import Mapping
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field, NonNegativeInt, ValidationError

from kernelmill.bundle import PACKAGE
from kernelmill.engine.settings import THRESHOLD_PERCENT, Settings, TimerChoice
from kernelmill.errors import UsageError
from kernelmill.execution.host import INTERPRETER, Gpu, label_of, software
from kernelmill.files import digest, digest_files
from kernelmill.model import Model
from kernelmill.records.environment import MEMORY_GB

# The code that can change a record.
_JUDGE = (
    "failures.py",
    "benchmark/*.py",
    *(f"{package}/**/*.py" for package in ("engine", "execution", "spec", "verify")),
)
_GPU_TIMEOUT_S, _INTERPRETER_TIMEOUT_S = 15, 30  # a hang holds up everyone on a GPU, and for twice this long

# The variables that change compiled code, its arithmetic or its time. One of Triton's counts unless it is known not to.
_COMPILER_VARIABLES = (
    "CUBLAS", "CUDA_LAUNCH_BLOCKING", "DISABLE_FAST_REDUCTION", "DISABLE_LLVM_", "DISABLE_MMA_", "DISABLE_PTXAS_",
    "LLVM_", "NVCC_", "NVIDIA_TF32_", "PTXAS_", "TORCH_ALLOW_TF32_", "TORCH_CUDA_ARCH_", "TORCHDYNAMO_",
    "TORCHINDUCTOR_", "TRITON_",
)  # fmt: skip
_HARMLESS_VARIABLES = (
    "TORCHINDUCTOR_CACHE_DIR", "TORCHINDUCTOR_COMPILE_THREADS", "TRITON_ALWAYS_COMPILE", "TRITON_CACHE_DIR",
    "TRITON_DUMP_DIR", "TRITON_HOME", "TRITON_INTERPRET", "TRITON_KERNEL_DUMP", "TRITON_PRINT_AUTOTUNING",
)  # fmt: skip

NIGHTLY = "_KERNELMILL_NIGHTLY"  # how --nightly gets here: a second --config would replace the first

Positive = Annotated[float, Field(gt=0, allow_inf_nan=False)]


def _names(value: Any) -> Any:
    items = value if isinstance(value, list | tuple) else str(value).split(",")
    return [name for item in items if (name := str(item).strip())]


def _switch(value: Any) -> Any:
    """YAML reads a bare `off` as False."""
    return "off" if value is False else value


class Options(Model):
    """As the user gives them."""

    ops: Annotated[list[str], BeforeValidator(_names), Field(min_length=1)] | None = None
    strict: bool = False
    device: str | None = None
    timeout: Positive | None = None
    memory: Positive = MEMORY_GB
    seed: NonNegativeInt | None = None
    timer: TimerChoice = "auto"
    container: Annotated[Literal["auto", "required", "off"], BeforeValidator(_switch)] = "auto"
    image: str = "containers/kernelmill.sif"
    base: str | None = None
    targets: bool = False
    retune: bool = False
    nightly: bool = Field(default_factory=lambda: NIGHTLY in os.environ)
    threshold: Positive = THRESHOLD_PERCENT


def read_options(config: Mapping[str, Any]) -> Options:
    try:
        options = Options.model_validate(config)
    except ValidationError as error:
        first = error.errors()[0]
        name = str(first["loc"][0])
        if first["type"] != "extra_forbidden":
            raise UsageError(f"--config {name}={config[name]}: {first['msg']}") from None
        known = difflib.get_close_matches(name, Options.model_fields, n=1) or Options.model_fields
        raise UsageError(f"--config {name} is not a setting; try {', '.join(known)}") from None
    if options.device is not None and not re.fullmatch(r"[A-Za-z0-9][\w.-]*", options.device):
        raise UsageError(f"--config device={options.device}: give a label such as nvidia-h200 or {INTERPRETER}")
    if options.nightly and options.seed is not None:
        raise UsageError("a nightly run judges with new seeds: leave out seed=, or --nightly")
    if options.base and "image" in options.model_fields_set:
        raise UsageError("base= builds an image and image= names one that exists: leave one of them out")
    return options


def unusual(options: Options) -> str:
    """In words, the settings that results depend on and that are not the defaults."""
    chosen = options.model_dump(
        include={"timeout", "memory", "seed", "timer", "container", "image", "base"}, exclude_defaults=True
    )
    named = chosen | compiler_variables(os.environ)
    return " ".join(f"{name}={value:g}" if type(value) is float else f"{name}={value}" for name, value in named.items())


def compiler_variables(environment: Mapping[str, str]) -> dict[str, str]:
    names = [name for name in environment if name.startswith(_COMPILER_VARIABLES) and name not in _HARMLESS_VARIABLES]
    return {name: environment[name] for name in sorted(names)}


def settle(options: Options, gpu: Gpu | None, image: str | None = None) -> Settings:
    """`image` is the container's identity; None on the host."""
    device = options.device or (label_of(gpu.name) if gpu else INTERPRETER)
    on_gpu = device.startswith("nvidia") or (gpu is not None and not device.startswith("cpu"))
    hardware = f"{gpu.name} {gpu.driver}" if gpu and on_gpu else ""
    timeout_s = float(options.timeout or (_GPU_TIMEOUT_S if on_gpu else _INTERPRETER_TIMEOUT_S))
    judge = digest_files(path for pattern in _JUDGE for path in PACKAGE.glob(pattern))
    machine, programs = digest(judge, hardware), image or repr(software())
    chosen = repr((timeout_s, options.memory, options.seed, options.timer, compiler_variables(os.environ)))
    return Settings(
        device=device,
        kind="cuda" if on_gpu else "interpreter",
        timeout_s=timeout_s,
        memory_gb=options.memory,
        seed=options.seed,
        timer=options.timer,
        threshold_percent=options.threshold,
        machine=digest(machine, repr(software())),
        in_image=image is not None,
        key=digest(machine, programs, chosen),
    )
