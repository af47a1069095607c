"""The command that has Docker run the whole pipeline, with this very copy of kernelmill and as this user."""

import getpass
import os
import shutil
from collections.abc import Sequence
from pathlib import Path

from kernelmill.bundle import BUNDLE, module_command
from kernelmill.errors import UsageError
from kernelmill.execution.host import find_gpus, lock_folder
from kernelmill.workspace.container.binds import IMAGE_PYTHON, bind_arguments, workspace_binds
from kernelmill.workspace.settings import compiler_variables


def in_docker(image: str, words: Sequence[str]) -> list[str]:
    """`words` are kernelmill's arguments."""
    if not (program := shutil.which("docker")):
        raise UsageError("--docker: `docker` is not on the PATH")
    here, locks = str(Path.cwd()), str(lock_folder().absolute())  # or Docker would make that, for root alone
    variables = {
        "HOME": here,
        "USER": getpass.getuser(),
        "KERNELMILL_LOCK_DIR": locks,
        **compiler_variables(os.environ),
    }
    if gpus := find_gpus():
        variables["CUDA_VISIBLE_DEVICES"] = ",".join(gpus)
    return [
        *[program, "run", "--rm", "--init", "--user", f"{os.getuid()}:{os.getgid()}", "--workdir", here],
        *["--gpus", "all"] * bool(gpus),
        *(word for name, value in variables.items() for word in ("--env", f"{name}={value}")),
        *bind_arguments([*workspace_binds(), str(BUNDLE), locks], with_workspace=True),
        image,
        *module_command(IMAGE_PYTHON, "kernelmill.__main__"),
        *words,
    ]
