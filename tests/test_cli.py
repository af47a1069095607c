import errno
import os
import shutil

import pytest

import kernelmill.cli
from kernelmill.bundle import SLURM_PROFILE
from kernelmill.cli import main
from kernelmill.spec.schema import schema_text
from kernelmill.workflow.command import snakemake_command
from support import CHECKOUT


def test_init_makes_a_workspace_and_overwrites_nothing(tmp_path, capsys):
    (tmp_path / ".gitignore").write_text("mine")
    assert main(["init", str(tmp_path)]) == 0
    assert (tmp_path / ".gitignore").read_text() == "mine\n/results/\n.snakemake/\n.triton/\n/.cache/\n/.config/\n"
    kernel = tmp_path / "specs/vector_add/v1.py"
    assert "def solve" in kernel.read_text()
    assert "kernelmill check" in (tmp_path / "AGENTS.md").read_text()
    kernel.write_text("edited")
    assert main(["init", str(tmp_path)]) == 2
    assert "a workspace already" in capsys.readouterr().err
    assert kernel.read_text() == "edited"


def test_run_outside_a_workspace_says_how_to_make_one(workspace):
    (workspace.root / "specs").rmdir()
    printed = workspace.run(succeeds=False)
    assert "kernelmill init" in printed and "Traceback" not in printed


def test_run_passes_flags_on_to_snakemake(workspace):
    main(["init", str(workspace.root)])
    printed = workspace.run(flags=["--dry-run", "--cores", "1"])
    assert all(f"\n{stage} " in printed for stage in ("write", "run", "validate", "benchmark", "select"))
    assert not (workspace.root / "reports").exists()


def test_init_adds_the_slurm_profile_to_an_old_workspace_once(workspace, capsys):
    assert main(["init", "--slurm", str(workspace.root)]) == 0
    profile = workspace.root / "profiles/slurm/config.yaml"
    assert "executor: slurm" in profile.read_text() and not list(workspace.root.glob("specs/*"))
    profile.write_text("mine")
    assert main(["init", "--slurm", str(workspace.root)]) == 2
    assert "exists" in capsys.readouterr().err and profile.read_text() == "mine"


def test_the_packages_slurm_profile_serves_until_the_workspace_has_its_own(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    command = snakemake_command(["--profile=slurm"])
    assert command[-1] == str(SLURM_PROFILE) and "--cores" not in command
    (tmp_path / "profiles/slurm").mkdir(parents=True)
    (tmp_path / "profiles/slurm/config.yaml").write_text("jobs: 1")
    command = snakemake_command(["--profile", "slurm"])
    assert command[-1] == "profiles/slurm" and "--cores" in command


def test_the_cores_in_a_workspaces_own_default_profile_hold_for_that_workspace(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "profiles/default").mkdir(parents=True)
    (tmp_path / "profiles/default/config.yaml").write_text("cores: 1")
    assert "--cores" not in snakemake_command([])
    assert "--cores" in snakemake_command(["--workflow-profile", "none"])


def test_an_edited_schema_stays_and_one_that_kernelmill_wrote_is_updated(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    schema = tmp_path / "spec.schema.json"
    shutil.copyfile(CHECKOUT / "tests/records/schema_of_0.1.json", schema)
    assert main(["init", "."]) == 0 and schema.read_text() == schema_text()
    schema.write_text(mine := schema_text().replace("kernelmill spec", "our spec"))
    assert main(["new", "softmax"]) == 0 and schema.read_text() == mine
    assert "spec.schema.json has been edited" in capsys.readouterr().out


@pytest.mark.parametrize("writes", [0, 1, 2, 4])
def test_init_on_a_full_disk_names_the_file_and_can_be_repeated(tmp_path, monkeypatch, capsys, writes):
    (tmp_path / ".gitignore").write_text("mine\n")
    left = iter(range(writes))

    def fsync(_):
        if next(left, None) is None:
            raise OSError(errno.ENOSPC, "No space left on device")

    with monkeypatch.context() as patch:
        patch.setattr(os, "fsync", fsync)
        assert main(["init", str(tmp_path)]) == 2
    assert f"No space left on device: '{tmp_path}" in capsys.readouterr().err
    assert not list(tmp_path.glob("specs/*")) and (tmp_path / ".gitignore").read_text().startswith("mine\n")
    assert main(["init", str(tmp_path)]) == 0
    assert len(list(tmp_path.glob("specs/vector_add/v*.py"))) == 3


def test_the_package_offers_main_alone():
    assert not {"init", "add_slurm_profile", "prune", "run"} & set(vars(kernelmill.cli))
