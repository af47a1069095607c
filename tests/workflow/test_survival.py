"""Runs that are killed, overlapped or starved of disk. benchmarks/survival.py kills them at random moments."""

import os
import re
import signal
import subprocess
import sys

import pytest

from support import ADD, ADD_SPEC, INTERPRETER, WRONG, Workspace, gated, until

VERDICTS = {"v1": "passed", "v2": "wrong"}


@pytest.fixture(scope="module")
def first_run(tmp_path_factory):
    workspace = Workspace(tmp_path_factory.mktemp("finished"), INTERPRETER)
    workspace.add("add", ADD_SPEC, {"v1": ADD, "v2": WRONG}).run()
    return workspace


@pytest.fixture
def finished(first_run, tmp_path):
    return first_run.copy_to(tmp_path / "a copy")


def start_until_held(workspace, gate):
    run = workspace.add("add", ADD_SPEC, {"held": gated(gate)}).start("ops=add")
    until(gate.with_suffix(".reached").exists)
    return run


@pytest.mark.parametrize(
    "end",
    [
        pytest.param(lambda run: run.kill(), id="kill -9"),
        pytest.param(lambda run: os.killpg(run.pid, signal.SIGINT), id="Ctrl-C", marks=pytest.mark.slow),
        pytest.param(lambda run: run.terminate(), id="kill", marks=pytest.mark.slow),
    ],
)
def test_a_run_that_is_ended_leaves_no_process_and_the_same_command_finishes_it(finished, tmp_path, monkeypatch, end):
    with monkeypatch.context() as patch:
        patch.delenv("KERNELMILL_IDLE_S")
        run = start_until_held(finished, tmp_path / "gate")
    assert len(finished.processes) > 4  # Snakemake, a job, its judge, a worker and their servers
    end(run)
    assert run.wait(25) != 0  # sooner than the worker's time limit would end it
    until(lambda: not finished.processes, 20)
    assert finished.new_work() == {("write", "held")}
    (tmp_path / "gate").touch()
    finished.run("ops=add")
    assert finished.verdicts("add") == VERDICTS | {"held": "passed"}
    assert finished.new_work() == {("run", "held"), ("validate", "held"), ("benchmark", "held"), ("select", None)}


def test_runs_wait_for_each_other_and_an_edit_never_gets_the_old_contents_verdict(finished, tmp_path):
    first = start_until_held(finished, tmp_path / "gate")
    finished.file("add", "held.py").write_text(ADD[:150])
    later = [finished.start() for _ in range(2)]
    until(lambda: all("waiting for another run" in run.printed() for run in later))
    assert "Nothing to be done" not in finished.run(flags=["--dry-run"])  # which need not wait
    finished.file("add", "held.py").write_text(WRONG + "# finished\n")
    (tmp_path / "gate").touch()
    assert [run.wait(180) for run in (first, *later)] == [0, 0, 0]
    assert "1 pending" in first.printed()
    assert finished.verdicts("add") == VERDICTS | {"held": "wrong"}
    assert sorted("Nothing to be done" in run.printed() for run in later) == [False, True]


@pytest.mark.slow
def test_files_that_are_cut_short_are_made_again_and_the_rest_is_kept(finished):
    patterns = ["results/*/add/v1/*/benchmark.json", "results/*/add/v2/*/kernel.py", "results/*/add/_failed_cases/*"]
    for path in (path for pattern in patterns for path in finished.root.glob(pattern)):
        os.truncate(path, 20)
    with next(finished.root.glob("results/*/log.jsonl")).open("a") as journal:
        journal.write('{"time": "20')
    assert finished.run().count("was damaged") == 3
    redone = {(stage, "v2") for stage in ("write", "run", "validate", "benchmark")}
    assert finished.new_work() == redone | {("benchmark", "v1"), ("select", None)}
    os.truncate(next(finished.root.glob("reports/*/summary.json")), 20)
    finished.run()
    assert (finished.verdicts("add"), finished.new_work()) == (VERDICTS, set())


def test_a_record_of_a_newer_format_is_refused_and_left_alone(finished):
    record = next(finished.root.glob("results/*/add/v1/*/run.json"))
    record.write_text('{"format": 2}')
    assert "needs a newer kernelmill" in finished.run(succeeds=False)
    assert record.read_text() == '{"format": 2}'


@pytest.fixture
def small_disk(tmp_path):
    disk = tmp_path / "disk"
    disk.mkdir()
    if subprocess.run(["mount", "-t", "tmpfs", "-o", "size=32m", "none", disk], check=False).returncode:
        pytest.skip("needs the right to mount")
    yield disk
    subprocess.run(["umount", "--lazy", disk], check=True)


def fill(disk):
    with pytest.raises(OSError, match="No space"), (disk / "filler").open("wb", buffering=0) as filler:
        while True:
            filler.write(bytes(2**16))


@pytest.mark.slow
def test_a_disk_that_fills_gives_no_verdict_and_loses_nothing(first_run, small_disk, tmp_path, monkeypatch):
    monkeypatch.setenv("TRITON_CACHE_DIR", str(small_disk / "cache"))
    workspace = first_run.copy_to(small_disk / "workspace")
    run = start_until_held(workspace, tmp_path / "gate")
    fill(small_disk)
    (tmp_path / "gate").touch()
    assert run.wait(180) != 0
    assert "No space left" in workspace.run(succeeds=False)
    (small_disk / "filler").unlink()
    workspace.run()
    assert workspace.verdicts("add") == VERDICTS | {"held": "passed"}
    assert {version for _, version in workspace.new_work()} == {"held", None}


@pytest.mark.parametrize("front_end", [["check", "specs/add/held.py"], ["run", "--json"]], ids=lambda words: words[0])
def test_a_command_that_is_killed_alone_leaves_no_lock(finished, tmp_path, front_end):
    finished.add("add", ADD_SPEC, {"held": gated(tmp_path / "gate")})
    command = subprocess.Popen(finished.kernelmill(*front_end), cwd=finished.root, stderr=subprocess.DEVNULL)
    until((tmp_path / "gate.reached").exists)
    command.kill()
    command.wait()
    assert_unlocked(finished)


def test_a_run_whose_output_is_closed_ends(finished, tmp_path):
    finished.add("add", ADD_SPEC, {"held": gated(tmp_path / "gate")})
    run = subprocess.Popen(finished.command(), cwd=finished.root, stdout=subprocess.PIPE, stderr=subprocess.STDOUT)
    until((tmp_path / "gate.reached").exists)
    run.stdout.close()
    (tmp_path / "gate").touch()
    try:
        run.wait(60)
    finally:
        run.kill()
    assert_unlocked(finished)


def assert_unlocked(workspace):
    """Sooner than the time limit of a kernel that is held would end its job."""
    prune = [sys.executable, "-m", "kernelmill", "prune"]
    subprocess.run(prune, cwd=workspace.root, check=True, timeout=25, capture_output=True)


@pytest.mark.slow
def test_a_reference_that_never_returns_is_named_and_tried_once(workspace):
    spec = ADD_SPEC.replace("reference: torch.add\n", "")
    run = workspace.add("add", spec, {"v1": ADD}, "def reference(x, y):\n    while True:\n        pass\n").start(
        "timeout=2"
    )
    try:
        assert run.wait(120) == 1
    finally:
        run.kill()
    assert re.match(r"specs/add/reference.py:[23]: the reference did not return in 20 s", workspace.ops["add"]["error"])
    assert sum("did not return" in line["result"] for line in workspace.journal) == 1
