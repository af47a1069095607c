"""The Snakemake command that `kernelmill run` stands for."""

import importlib.util
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import yaml

from kernelmill.bundle import SLURM_PROFILE, SNAKEFILE
from kernelmill.errors import UsageError

_SLURM_NAMES = ("slurm", "profiles/slurm")
_DEFAULT_PROFILE = Path("profiles/default/config.yaml")


def snakemake_command(flags: Sequence[str]) -> list[str]:
    """On all cores, unless a later --cores or a profile says otherwise."""
    words = [word for flag in flags for word in (flag.split("=", 1) if flag.startswith("--profile=") else [flag])]
    settings: dict[str, Any] = {}
    for at in range(1, len(words)):
        if words[at - 1] == "--profile":
            words[at] = _find_profile(words[at])
            settings |= _read_profile(Path(words[at], "config.yaml"))
    if not any(word.startswith("--workflow-profile") for word in words):
        settings |= _read_profile(_DEFAULT_PROFILE)
    if settings.get("executor") == "slurm" and not importlib.util.find_spec("snakemake_executor_plugin_slurm"):
        raise UsageError("that profile needs Snakemake's Slurm plugin: pip install snakemake-executor-plugin-slurm")
    cores = [] if "cores" in settings else ["--cores", "all"]
    return [sys.executable, "-P", "-m", "snakemake", *cores, "-s", str(SNAKEFILE), *words]


def default_config() -> list[str]:
    """The NAME=VALUE words that the workspace's own default profile gives a run with no --config."""
    given = _read_profile(_DEFAULT_PROFILE).get("config") or []
    return [f"{name}={value}" for name, value in given.items()] if isinstance(given, dict) else list(map(str, given))


def _find_profile(name: str) -> str:
    """The package's Slurm profile serves where the user has none of that name."""
    if name.rstrip("/") not in _SLURM_NAMES:
        return name
    from snakemake.cli import get_profile_dir

    own = [place for place in (name, "profiles/slurm") if get_profile_dir(place)]
    return own[0] if own else str(SLURM_PROFILE)


def _read_profile(path: Path) -> dict[str, Any]:
    """Empty if it cannot be read: then Snakemake finds it elsewhere, or says what is wrong with it."""
    try:
        settings = yaml.safe_load(path.read_text())
    except (OSError, ValueError, yaml.YAMLError):
        return {}
    return settings if isinstance(settings, dict) else {}
