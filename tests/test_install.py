"""Installed outside the checkout, the package carries all that it needs to run, and does what the manual shows."""

import os
import re
import shutil
import subprocess
import sys
import sysconfig
import tomllib
import venv
from pathlib import Path

import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from manual import examples, follow, pattern_of
from support import CHECKOUT

NO_GPU = {"CUDA_VISIBLE_DEVICES": ""}  # as where the guides' output is from


def run(*command, cwd, status=0, **settings):
    """The output of a command that must end with `status`, and that no variable leads back to the checkout."""
    variables = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"} | settings
    done = subprocess.run(command, cwd=cwd, env=variables, capture_output=True, text=True, timeout=600, check=False)
    assert done.returncode == status, f"{command} exited with {done.returncode}\n{done.stdout}\n{done.stderr}"
    return done.stdout


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    """A repository whose one commit is the working tree, so that uncommitted changes are tested too."""
    folder = tmp_path_factory.mktemp("repository")
    run("git", "init", cwd=folder)
    git = ["git", "--git-dir", folder / ".git", "-c", "user.name=test", "-c", "user.email=", "-c", "commit.gpgsign=no"]
    run(*git, "--work-tree", CHECKOUT, "add", "--all", cwd=CHECKOUT)
    run(*git, "commit", "--no-verify", "--message", "Copy the working tree", cwd=folder)
    run(*git, "reset", "--hard", cwd=folder)
    return folder


@pytest.fixture(scope="module")
def distributions(repository, tmp_path_factory):
    """The wheel is built by way of the source distribution."""
    folder = tmp_path_factory.mktemp("dist")
    run(sys.executable, "-m", "build", "--outdir", folder, repository, cwd=folder)
    return folder


@pytest.fixture
def wheel(distributions):
    [built] = distributions.glob("*.whl")
    return built


@pytest.fixture
def sources(distributions, tmp_path):
    """In place of a checkout, so that what the source distribution lacks is missed."""
    shutil.unpack_archive(*distributions.glob("*.tar.gz"), tmp_path / "my sources")
    [folder] = (tmp_path / "my sources").iterdir()
    return folder


@pytest.fixture
def git_url(repository):
    return f"git+{repository.as_uri()}"


@pytest.fixture
def environment(tmp_path):
    """A new venv that borrows this interpreter's packages, which spares it a download of torch."""
    folder = tmp_path / "new environment"
    venv.create(folder, with_pip=True, symlinks=True)
    site = Path(sysconfig.get_path("purelib", "venv", {"base": folder}))
    borrowed = [entry for entry in sys.path if entry.endswith(("site-packages", "dist-packages"))]
    (site / "borrowed.pth").write_text("\n".join(borrowed))
    return folder


@pytest.fixture
def path(environment, tmp_path):
    """A PATH with the new environment first, and without Apptainer, whose first run would build the image."""
    folder = tmp_path / "programs"
    folder.mkdir()
    programs = {file.name: file for entry in reversed(os.get_exec_path()) for file in Path(entry).absolute().glob("*")}
    for name in programs.keys() - {"apptainer", "singularity", "kernelmill"}:
        (folder / name).symlink_to(programs[name])
    return f"{environment / 'bin'}:{folder}"


@pytest.mark.installs
@pytest.mark.parametrize(
    ("guide", "source"),
    [("speed-up-a-model", "wheel"), ("write-a-fast-kernel", "git_url"), ("test-your-kernels", "wheel")],
)
def test_a_guides_commands_print_what_it_shows(guide, source, environment, path, tmp_path, request):
    python, folder = environment / "bin/python", tmp_path / "empty folder"
    # Without --ignore-installed, pip would count the checkout's editable install as this one.
    run(
        python, "-m", "pip", "install", "--ignore-installed", "--no-deps", request.getfixturevalue(source), cwd=tmp_path
    )
    imported = run(python, "-c", "import kernelmill; print(kernelmill.__file__)", cwd=tmp_path)
    assert Path(imported.strip()).is_relative_to(environment)
    (environment / "bin/pytest").write_text(f'#!/bin/sh\nexec "{python}" -m pytest "$@"\n')
    (environment / "bin/pytest").chmod(0o755)
    variables = {name: value for name, value in os.environ.items() if not name.startswith(("PYTHONPATH", "PYTEST"))}
    folder.mkdir()
    for command, shown, done in follow(f"docs/guides/{guide}.md", folder, variables | {"PATH": path, **NO_GPU}):
        assert done.returncode == ("AssertionError: softmax" in "".join(shown)), f"{command}\n{done.stdout}"
        assert re.search("(?s:.*?)".join(map(pattern_of, shown)), done.stdout), f"{command}\n{done.stdout}"


@pytest.mark.installs
def test_a_wheel_has_the_slurm_profile_and_the_catalogue(wheel, environment, tmp_path):
    python, kernelmill = environment / "bin/python", environment / "bin/kernelmill"
    run(python, "-m", "pip", "install", "--ignore-installed", "--no-deps", wheel, cwd=tmp_path)
    run(kernelmill, "init", workspace := tmp_path / "new workspace", cwd=tmp_path)
    assert "specs/rms_norm/v1.py" in run(kernelmill, "new", "rms_norm", cwd=workspace)
    flags = "--profile", "slurm", "--dry-run", "--config", "container=off", "timeout=9"
    assert "validate" in run(kernelmill, "run", *flags, cwd=workspace)


@pytest.mark.slow
@pytest.mark.installs
def test_the_other_examples_work_as_they_are_written(sources, path):
    def shell(script, cwd=sources / "mine"):
        return run("bash", "-euc", script, cwd=cwd, PATH=path)

    shell("pip install . && kernelmill init mine", cwd=sources)
    assert "winners.vector_add(x, y)" in shell(*examples("docs/export.md", "sh"))
    [use] = examples("docs/export.md", "python")
    (sources / "mine/use.py").write_text(f"{use}torch.testing.assert_close(total, x + y)\n")
    assert shell("python use.py").startswith(("v", "torch: "))

    loop, own_op = examples("knowledge/AGENTS.md", "sh")
    assert "passed" in shell(loop)
    (sources / "mine/my_op.py").write_text("def reference(x, weight, eps):\n    return x * weight + eps\n")
    assert "specs/my_op/v1.py" in shell(own_op)


def test_the_image_pins_every_dependency_within_its_range():
    lines = (CHECKOUT / "containers/requirements.txt").read_text().splitlines()
    pins = dict(line.split("==") for line in lines if not line.startswith("#"))
    project = tomllib.loads((CHECKOUT / "pyproject.toml").read_text())["project"]
    for needed in map(Requirement, project["dependencies"]):
        pin = pins.get(canonicalize_name(needed.name))
        assert pin and pin in needed.specifier, f"renew containers/requirements.txt: {needed} is needed, not {pin}"
