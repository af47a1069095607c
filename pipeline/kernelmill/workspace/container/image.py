"""Which image a run uses, and building it when it is missing."""

import contextlib
import fcntl
import getpass
import os
import platform
import re
import shutil
import subprocess
import sys
import time
from dataclasses import dataclass
from pathlib import Path

from kernelmill.bundle import BUNDLE
from kernelmill.errors import MachineFault, UsageError
from kernelmill.execution.host import Gpu
from kernelmill.files import digest, digest_files
from kernelmill.workspace.settings import Options

_RECIPE = ("containers/kernelmill.def", "containers/install.sh", "containers/requirements.txt")
_CUDA = 13  # that the recipe's torch is built for
_SUBUID = Path("/etc/subuid")
_SHOWN_LINES = 8


@dataclass(frozen=True)
class Image:
    path: Path
    identity: str
    source: tuple[str, ...] = ()  # the flags that build it, then the recipe or the URL; empty if it exists
    date: int = 0  # the modification time that it will be given, which is how it has an identity before it exists


def runtime() -> str | None:
    return shutil.which("apptainer") or shutil.which("singularity")


def choose_image(options: Options, gpu: Gpu | None, *, demanded: bool = False) -> tuple[Image | None, str]:
    """Or None, and why the run is on the host. `demanded` stands for Snakemake's own flag, --sdm apptainer."""
    if options.container == "off":
        if demanded:
            raise UsageError("container=off contradicts --sdm apptainer: leave one of them out")
        return None, "container=off"
    named = "image" in options.model_fields_set
    if not runtime():
        if demanded or options.container == "required":
            raise UsageError(
                "a container is required, but `apptainer` is not on the PATH: install it or load its module"
            )
        return None, "Apptainer is not installed"
    if "://" in options.image:
        image = _cached(digest(options.image), options.image)
    elif named or (Path(options.image).exists() and not options.base):
        image = _existing(Path(options.image).expanduser())
    else:
        image = _from_recipe(options.base)
        if why := _obstacle_to(image, None if (options.device or "").startswith("cpu") else gpu):
            if demanded or options.container == "required" or options.base:
                raise UsageError(f"{why}: name another image with --config image=PATH, or give container=off")
            return None, why
    _demand_plain_paths(image.path)
    return image, ""


def _obstacle_to(image: Image, gpu: Gpu | None) -> str | None:
    """For one of the shipped recipe."""
    if gpu and 0 < gpu.cuda < _CUDA:
        return f"the image needs CUDA {_CUDA}, and driver {gpu.driver} supports CUDA {gpu.cuda} at most"
    if image.source and _needs_fakeroot() and not _has_fakeroot():
        return "Singularity needs root or fakeroot to build the image, and /etc/subuid does not list you"
    return None


def _needs_fakeroot() -> bool:
    """Apptainer finds a way by itself."""
    return Path(runtime() or "").resolve().name == "singularity" and os.geteuid() != 0


def _has_fakeroot() -> bool:
    lines = _SUBUID.read_text().splitlines() if _SUBUID.exists() else []
    return any(line.partition(":")[0] in (getpass.getuser(), str(os.geteuid())) for line in lines)


def _demand_plain_paths(image: Path) -> None:
    """Snakemake hands a shell the image's path as it is, and the working directory's as Python would quote it."""
    if re.search(r"""[\s"'`$\\;&|<>()*?\[\]{}]""", str(image)):
        raise UsageError(
            f"Snakemake cannot use an image whose path has a space, a quote or the like: link to {image} from elsewhere"
        )
    here = str(Path.cwd())
    if repr(here)[1:-1] != here or ("'" in here and {"$", "`"} & set(here)):
        raise UsageError(f"Snakemake cannot pass {here} to Apptainer: rename the folder, or give container=off")


def build(image: Image) -> None:
    """Does nothing if the image exists. Workspaces share it, so one builds while the others wait."""
    if not image.source:
        return
    image.path.parent.mkdir(parents=True, exist_ok=True)
    draft, log = image.path.with_suffix(f".{platform.node()}.draft"), image.path.with_suffix(".log")
    with image.path.with_suffix(".lock").open("a") as lock:
        print(f"kernelmill: building {image.path}, once. That takes minutes; see {log}", file=sys.stderr)
        with contextlib.suppress(OSError):  # without locks it may be built twice
            fcntl.flock(lock, fcntl.LOCK_EX)
        if image.path.exists():
            return
        fakeroot = ["--fakeroot"] * (_needs_fakeroot() and image.source[-1] == _RECIPE[0])
        command = [str(runtime()), "build", "--force", *fakeroot, *image.source[:-1], str(draft), image.source[-1]]
        with log.open("w") as output:
            # The builder holds the lock too, in case it outlives this process.
            done = subprocess.run(
                command, cwd=BUNDLE, stdout=output, stderr=output, pass_fds=[lock.fileno()], check=False
            )
        if done.returncode:
            draft.unlink(missing_ok=True)
            ending = "\n".join(log.read_text(errors="replace").splitlines()[-_SHOWN_LINES:])
            raise MachineFault(
                f"the image could not be built:\n{ending}\n"
                "Fix that, or give --config image=PATH, base=IMAGE or container=off."
            )
        os.utime(draft, (image.date, image.date))
        draft.replace(image.path)


def _existing(path: Path) -> Image:
    try:
        status = path.stat()
    except FileNotFoundError:
        raise UsageError(f"no image at {path}: name another, or leave out image= to have one built") from None
    return Image(path, f"{status.st_size} {status.st_mtime_ns}")


def _from_recipe(base: str | None) -> Image:
    arguments: list[str] = []
    if base and (folder := Path(base).expanduser()).is_dir():
        arguments = ["--build-arg", "BOOTSTRAP=localimage", "--build-arg", f"BASE={folder.resolve()}"]
    elif base and base.startswith((".", "/", "~")):
        raise UsageError(f"--config base={base}: no such folder; give a root file system, or a name such as debian:12")
    elif base:
        arguments = ["--build-arg", f"BASE={base.removeprefix('docker://')}"]
    return _cached(digest(digest_files(BUNDLE / part for part in _RECIPE), *arguments), *arguments, _RECIPE[0])


def _cached(key: str, *source: str) -> Image:
    caches = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    path = Path(os.environ.get("KERNELMILL_IMAGE_DIR") or caches / "kernelmill").absolute() / f"kernelmill-{key}.sif"
    if path.exists():
        return Image(path, f"{key} {int(path.stat().st_mtime)}")
    date = int(time.time())
    return Image(path, f"{key} {date}", source, date)
