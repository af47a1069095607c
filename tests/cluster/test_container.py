"""The image, built from the shipped recipe on a local base, under a real Apptainer."""

import json
import os
import shutil
import ssl
import subprocess
import sys
from pathlib import Path

import pytest

from kernelmill.bundle import module_command
from support import ADD, ADD_SPEC, CHECKOUT, INTERPRETER, SLURM, WRONG, Workspace

pytestmark = pytest.mark.apptainer

ONLY_INSIDE = "import os, sys\nassert sys.prefix == '/opt/venv' and not {'CC', 'PYTHONPATH'} & {*os.environ}\n"


@pytest.fixture(scope="module")
def base(apptainer, tmp_path_factory):
    folder = tmp_path_factory.mktemp("base")
    subprocess.run(["debootstrap", "--variant=minbase", "bookworm", folder], check=True, stdout=subprocess.DEVNULL)
    shutil.copy(ssl.get_default_verify_paths().cafile, folder / "etc/host.crt")  # the host may be behind a proxy
    (folder / "etc/pip.conf").write_text("[global]\ncert = /etc/host.crt\n")
    yield folder
    shutil.rmtree(folder)


@pytest.fixture(scope="module")
def first_run(base, tmp_path_factory):
    """All that it needs lies apart. /tmp is not bound, since that would hide a missing bind."""
    root = tmp_path_factory.mktemp("apart")
    library = Workspace(root / "a library, shared", INTERPRETER).add("add", ADD_SPEC, {"v2": ONLY_INSIDE + WRONG})
    for name in "kernels", "scratch", "temporary", "Zoë's workspace/specs":
        (root / name).mkdir(parents=True)
    (root / "kernels/add.py").write_text(ONLY_INSIDE + ADD)
    library.file("add", "v1.py").symlink_to("../../../kernels/add.py")
    (root / "Zoë's workspace/specs/add").symlink_to(library.root / "specs/add")
    (root / "Zoë's workspace/results").symlink_to(root / "scratch")
    workspace = Workspace(root / "Zoë's workspace", INTERPRETER, config=[f"base={base}"])
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("APPTAINER_NO_MOUNT", "tmp")
        patch.setenv("TMPDIR", str(root / "temporary"))
        patch.setenv("TRITON_CACHE_DIR", str(root / "cache"))
        (workspace.root / "hosts").mkdir()
        (workspace.root / "hosts/torch.py").write_text("raise ImportError('the torch of the host')")
        patch.setenv("PYTHONPATH", str(workspace.root / "hosts"))
        patch.setenv("CC", "/opt/site/gcc")
        assert "environment" in workspace.run(flags=["--dry-run"])
        assert not list(Path(os.environ["KERNELMILL_IMAGE_DIR"]).iterdir())
        run = workspace.start()
        assert run.wait() == 0, run.printed()
    return workspace, run.printed()


@pytest.fixture
def image(first_run, apptainer):
    (built,) = apptainer.glob("*.sif")
    return built


@pytest.fixture
def own_code(tmp_path, monkeypatch):
    """A workspace with a wrong helper, and a wrong entry that lies outside it."""
    (tmp_path / "site").mkdir()
    (tmp_path / "temporary").mkdir()
    (tmp_path / "site/our_package.py").write_text(ONLY_INSIDE + WRONG)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path / "site"))
    monkeypatch.setenv("APPTAINER_NO_MOUNT", "tmp")
    monkeypatch.setenv("TMPDIR", str(tmp_path / "temporary"))
    spec = ADD_SPEC + "versions: [{name: ours, entry: 'our_package:solve'}]\n"
    files = {"_helper": ONLY_INSIDE + WRONG, "v1": "from _helper import solve\n"}
    return Workspace(tmp_path / "workspace", INTERPRETER).add("add", spec, files).root


def test_a_plain_run_builds_the_image_and_its_records_come_from_inside(first_run, image):
    workspace, printed = first_run
    assert workspace.verdicts("add") == {"v1": "passed", "v2": "wrong"}
    platform = json.loads(next(workspace.root.glob("results/*/_environment/*/environment.json")).read_text())[
        "platform"
    ]
    pins = (CHECKOUT / "containers/requirements.txt").read_text().splitlines()
    assert platform["container"] == image.name and f"torch=={platform['torch'].partition('+')[0]}" in pins
    assert all(
        f"in the container {image.name}" in workspace.report(page) for page in ("summary.md", "triton_add_log.md")
    )
    assert "building" in printed and "on the host" not in printed
    assert list((workspace.root.parent / "cache").iterdir()) and not workspace.processes


@pytest.mark.slow
def test_the_image_is_built_once_and_a_new_one_judges_again(first_run, image):
    workspace = first_run[0]
    assert "Nothing to be done" in workspace.run()
    before = image.stat()
    os.utime(image, (0, 0))
    planned = workspace.run(flags=["--dry-run"])
    os.utime(image, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert "\nvalidate " in planned
    assert "\nvalidate " in workspace.run("container=off", flags=["--dry-run"])


@pytest.mark.slow
def test_a_named_image_serves_from_job_to_job_when_it_is_mounted_through_fuse(image, tmp_path):
    """As it is for a user who is not root. That mount ends with the command that it was made for."""
    workspace = Workspace(tmp_path, INTERPRETER, config=[f"image={image}", "container=required"])
    workspace.add("add", ADD_SPEC, {"v1": ONLY_INSIDE + WRONG}).run(flags=["--apptainer-args=--userns", "--retries=0"])
    assert workspace.verdicts("add") == {"v1": "wrong"}


@pytest.mark.slurm
@pytest.mark.slow
def test_slurms_jobs_run_in_the_container_with_their_gpu_and_the_users_code(slurm, image, own_code):
    workspace = Workspace(own_code, INTERPRETER, config=[f"image={image}"], prefix=slurm.prefix)
    given_one = "import os\nassert os.environ['CUDA_VISIBLE_DEVICES'] in '01'\n"
    workspace.file("add", "_helper.py").write_text(ONLY_INSIDE + given_one + WRONG)
    workspace.run(flags=SLURM)
    assert workspace.verdicts("add") == {"ours": "wrong", "v1": "wrong"}


def test_check_works_in_the_container_and_sees_a_change_to_the_users_package(image, own_code):
    workspace = Workspace(own_code, INTERPRETER, config=[f"image={image}"])
    workspace.file("add", "v1.py").unlink()
    assert workspace.check("add", "ours")["verdict"] == "wrong"
    assert "\nvalidate " not in workspace.run(flags=["--dry-run"])
    (own_code.parent / "site/our_package.py").write_text(ONLY_INSIDE + ADD)
    assert "\nvalidate " in workspace.run(flags=["--dry-run"])


def test_doctor_probes_in_the_image(first_run, base, tmp_path):
    (tmp_path / "profiles/default").mkdir(parents=True)
    (tmp_path / "profiles/default/config.yaml").write_text(f"config: [base={base}, device={INTERPRETER}]")
    doctor = [*module_command(sys.executable, "kernelmill.__main__"), "doctor"]
    assert "interpreter, in the image" in subprocess.run(doctor, cwd=tmp_path, capture_output=True, text=True).stdout


# Gives the container just what `docker run` is told to give it.
DOCKER = """#!{python}
import os, sys
words, flags = sys.argv[1:], ["--containall", "--no-eval", "--writable-tmpfs"]
assert words[:3] == ["run", "--rm", "--init"]
del words[:3]
while words[0].startswith("--"):
    flag, value, *words = words
    if flag == "--env":
        os.environ["APPTAINERENV_" + value.partition("=")[0]] = value.partition("=")[2]
    flags += {{"--mount": [flag, value], "--workdir": ["--pwd", value], "--user": [], "--env": []}}[flag]
os.execvp("apptainer", ["apptainer", "exec", *flags, *words])
"""


@pytest.mark.slow
def test_dockers_command_line_serves_a_workspace_without_a_snakefile(image, workspace, tmp_path, monkeypatch):
    (tmp_path / "docker").write_text(DOCKER.format(python=sys.executable))
    (tmp_path / "docker").chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path), prepend=os.pathsep)
    monkeypatch.setenv("KERNELMILL_LOCK_DIR", str(tmp_path / "locks"))
    workspace.add("add", ADD_SPEC, {"v1": ONLY_INSIDE + WRONG}).run(flags=["--docker", str(image)])
    assert workspace.verdicts("add") == {"v1": "wrong"} and (tmp_path / "locks").stat().st_mode & 0o7777 == 0o1777


def test_a_build_that_fails_says_why_and_what_else_to_do(apptainer, tmp_path):
    (tmp_path / "empty").mkdir()
    workspace = Workspace(tmp_path, INTERPRETER, config=["base=empty"]).add("add", ADD_SPEC)
    printed = workspace.run(status=1)
    assert "could not be built" in printed and "FATAL" in printed and "container=off" in printed
    assert not list(apptainer.glob("*.draft")) and not workspace.journal
