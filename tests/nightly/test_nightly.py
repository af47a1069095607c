"""Nightly runs of the real workflow. Without a GPU a kernel is made slower by having it move more bytes."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from kernelmill.cli import main
from kernelmill.report.night import open_night
from kernelmill.workspace.plan import plan_workspace
from support import ADD, ADD_SPEC, GPU, INTERPRETER, THREE_ADDS, WRONG, Workspace, edited, gated, until

NIGHTLY = ["--nightly"]
SLOWER = edited(ADD, "    return out", "    return out.clone()")


@pytest.fixture(scope="module")
def first_night(tmp_path_factory):
    workspace = Workspace(tmp_path_factory.mktemp("night"), INTERPRETER)
    workspace.add("add", ADD_SPEC, {"v1": ADD, "v2": THREE_ADDS["v2"]}).run(flags=NIGHTLY)
    return workspace


@pytest.fixture
def workspace(first_night, tmp_path):
    return first_night.copy_to(tmp_path / "a copy")


def history(workspace):
    return [json.loads(path.read_text()) for path in sorted(workspace.root.glob("reports/*/history/*/add.json"))]


def scheduled(workspace):
    """As cron runs it."""
    main(["init", "--slurm", str(workspace.root)])
    return subprocess.run(
        ["sh", workspace.root / "profiles/slurm/nightly.sh", "--config", f"device={INTERPRETER}", "container=off"],
        cwd="/",
        env=os.environ | {"PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"},
        capture_output=True,
        text=True,
        check=False,
    )


def test_a_quiet_night_does_all_again_with_new_seeds_and_says_nothing(workspace):
    done = scheduled(workspace)
    assert (done.returncode, done.stdout, done.stderr) == (0, "", "")
    assert {("environment", None), ("validate", "v1"), ("benchmark", "v2"), ("baselines", None)} < workspace.new_work()
    assert len({night["versions"]["v1"]["seed"] for night in history(workspace)}) == 2
    assert "Nothing has changed" in workspace.report("nightly.md")
    workspace.run()
    assert workspace.new_work() == set()


def test_a_slower_and_a_wrong_kernel_are_reported_and_pruning_keeps_the_history(workspace, monkeypatch, capsys):
    done = scheduled(workspace.add("add", ADD_SPEC, {"v1": SLOWER, "v2": WRONG}))
    assert done.returncode == 3, done.stdout
    assert "Slower: add v1: N=3000 float32: 1.00x -> 1.67x the minimum traffic" in done.stdout
    assert "Newly wrong: add v2: wrong." in done.stdout and done.stdout.count(": the kernel.") == 2
    assert all(heading in workspace.report("nightly.md") for heading in ("## Slower", "## Newly wrong"))

    monkeypatch.chdir(workspace.root)
    before = history(workspace)
    workspace.new_work()
    for flags, left in ([], 2), (["--older-than=0", "--dry-run"], 2), (["--older-than=0"], 1):
        assert main(["prune", *flags]) == 0
        assert len(list(workspace.root.glob("results/*/add/v1/*"))) == left
    assert "Would delete" in capsys.readouterr().out
    workspace.run()
    assert (workspace.new_work(), history(workspace)) == (set(), before)
    assert list(workspace.root.glob("results/*/add/_failed_cases/*.json"))


@pytest.mark.parametrize(("versions", "status"), [({}, 1), ({"v2": WRONG}, 4)])
@pytest.mark.slow
def test_a_failure_of_the_run_has_its_own_status_and_hides_no_regression(workspace, versions, status):
    workspace.file("add", "v1.py").unlink()
    workspace.add("add", ADD_SPEC, versions).add("broken", edited(ADD_SPEC, "dtypes", "dtyps"))
    assert "Failed: specs/broken/spec.yaml:6" in workspace.run(flags=NIGHTLY, status=status)
    assert len(history(workspace)) == 2


@pytest.mark.slow
def test_a_night_that_is_killed_is_taken_up_where_it_was(workspace, tmp_path):
    workspace.file("add", "v2.py").unlink()
    run = workspace.add("add", ADD_SPEC, {"held": gated(tmp_path / "gate")}).start(flags=[*NIGHTLY, "--cores", "2"])
    until(lambda: "add v1 benchmark" in run.printed())
    run.kill()
    run.wait()
    assert len(history(workspace)) == 1
    workspace.new_work()
    (tmp_path / "gate").touch()
    workspace.run(flags=NIGHTLY)
    assert {version for _, version in workspace.new_work()} == {"held", None}
    assert [set(night["versions"]) for night in history(workspace)] == [{"v1", "v2"}, {"v1", "held"}]


@pytest.mark.slow
def test_a_night_that_is_taken_up_in_another_environment_judges_again_there(workspace, monkeypatch):
    monkeypatch.chdir(workspace.root)
    open_night(plan_workspace(INTERPRETER, "0"), "2099-01-01T02-00-00Z")
    workspace.run(flags=NIGHTLY)
    assert {("validate", "v1"), ("validate", "v2")} < workspace.new_work()


def test_the_mail_says_why_a_night_could_not_begin(workspace):
    (workspace.root / "profiles/default").mkdir(parents=True)
    (workspace.root / "profiles/default/config.yaml").write_text("no-such-flag: true\n")
    done = scheduled(workspace)
    assert done.returncode == 2 and "--no-such-flag" in done.stdout


@pytest.mark.gpu
def test_on_a_gpu_a_regression_is_timed_again_and_reported(tmp_path):
    spec = edited(ADD_SPEC, "3000", "16777216")
    workspace = Workspace(tmp_path, GPU).add("add", spec, THREE_ADDS)
    workspace.run(flags=NIGHTLY)
    printed = workspace.add("add", spec, {"v1": SLOWER, "v2": WRONG}).run(flags=NIGHTLY, status=3)
    assert "Slower: add v1" in printed and "Newly wrong: add v2" in printed
