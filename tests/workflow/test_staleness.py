"""A verdict belongs to all the code behind it, and results under one setting outlast those under another."""

import json
import os
import subprocess

import pytest

from kernelmill.cli import main
from support import ADD, ADD_SPEC, IMPORTS, INTERPRETER, KEEPS_SCRATCH, Workspace, edited

SPEC = edited(ADD_SPEC, "[float32, bfloat16]", "[float32]", "3000", "8")
HELPER = f"{IMPORTS}\n@triton.jit\ndef plus(x, y):\n    return x + y\n"


def importing(folder, line):
    return f"import sys\nsys.path.append({str(folder)!r})\n{line}\n{edited(ADD, 'x + y', 'plus(x, y)')}"


def rewrite(file, old, new):
    """With the same size and date, which Python's own bytecode cache takes for the same file."""
    before = file.stat()
    file.write_text(edited(file.read_text(), old, new))
    os.utime(file, ns=(before.st_atime_ns, before.st_mtime_ns))


def pending(workspace, *config):
    done = subprocess.run(
        workspace.kernelmill("status", "--json", config=config), cwd=workspace.root, capture_output=True
    )
    ops = json.loads(done.stdout)["ops"]
    return {f"{op}/{name}" for op in ops for name, entry in ops[op]["versions"].items() if not entry["verdict"]}


def install(folder, version):
    for old in folder.glob("*.dist-info"):
        old.rename(folder / f"lib-{version}.dist-info")
    (folder / f"lib-{version}.dist-info").mkdir(parents=True, exist_ok=True)
    (folder / f"lib-{version}.dist-info/RECORD").write_text("lib.py,,\n")
    (folder / "lib.py").write_text(f"{HELPER}# {version}\n")


def test_a_version_is_judged_again_when_code_that_it_loaded_changes_or_appears(workspace, tmp_path):
    own, site = tmp_path / "own", tmp_path / "site"
    own.mkdir()
    (own / "outer.py").write_text("from inner import plus\n")
    (own / "inner.py").write_text(HELPER)
    (own / "fatal.py").write_text(f"import os\nos.abort()\n{HELPER}")
    install(site, "1.0")
    lines = {"helped": "from outer import plus", "lacking": "from later import plus", "dying": "from fatal import plus"}
    versions = {name: importing(own, line) for name, line in lines.items()}
    workspace.add("add", SPEC, versions | {"installed": importing(site, "from lib import plus"), "plain": ADD}).run()
    assert [name for name, verdict in workspace.verdicts("add").items() if verdict != "passed"] == ["dying", "lacking"]
    assert not list(workspace.root.glob("results/*/add/plain/*/*.loaded"))

    (site / "lib.py").write_text(f"{HELPER}# edited in place\n")
    assert pending(workspace) == set()
    install(site, "1.1")
    assert pending(workspace) == {"add/installed"}
    install(site, "1.0")
    rewrite(own / "inner.py", "x + y", "x - y")
    rewrite(own / "fatal.py", "os.abort()", "os.getpid")
    (own / "later.py").write_text(HELPER)
    assert pending(workspace) == {"add/helped", "add/lacking", "add/dying"}
    workspace.file("add", "dying.py").unlink()
    workspace.run()
    assert workspace.verdicts("add") == {
        "helped": "wrong",
        "installed": "passed",
        "lacking": "passed",
        "plain": "passed",
    }
    rewrite(own / "inner.py", "x - y", "x + y")
    assert pending(workspace) == set()


@pytest.mark.slow
def test_an_op_is_judged_again_when_its_dotted_reference_changes(workspace, tmp_path, monkeypatch):
    (tmp_path / "our_ops.py").write_text("def add(x, y):\n    return x + y\n")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=os.pathsep)
    workspace.add("add", edited(SPEC, "torch.add", "our_ops.add"), {"v1": ADD})
    assert workspace.check("add", "v1")["verdict"] == "passed"
    rewrite(tmp_path / "our_ops.py", "x + y", "x - y")
    assert workspace.check("add", "v1")["verdict"] == "wrong"


@pytest.fixture(scope="module")
def first_run(tmp_path_factory):
    workspace = Workspace(tmp_path_factory.mktemp("finished"), INTERPRETER)
    workspace.add("add", SPEC, {"v1": ADD, "v2": KEEPS_SCRATCH}).add("other", SPEC, {"v1": "no kernel"}).judge()
    return workspace


@pytest.fixture
def finished(first_run, tmp_path):
    return first_run.copy_to(tmp_path / "a copy")


def test_the_log_says_which_version_keeps_scratch(first_run):
    versions = first_run.ops["add"]["versions"]
    assert versions["v2"]["verdict"] == "passed" and "float32[8]" in versions["v2"]["scratch"]
    assert not versions["v1"]["scratch"] and first_run.report("triton_add_log.md").count("keeps scratch state") == 1


@pytest.mark.parametrize(("name", "counts"), [("TRITON_DEFAULT_FP_FUSION", True), ("TRITON_PRINT_AUTOTUNING", False)])
def test_a_variable_that_changes_compiled_code_is_part_of_the_key(finished, monkeypatch, name, counts):
    monkeypatch.setenv(name, "0")
    assert bool(pending(finished)) == counts


@pytest.mark.slow
def test_a_check_with_other_settings_and_a_prune_lose_nothing_else(finished, monkeypatch):
    assert finished.check("add", "v1", config=["seed=5"])["verdict"] == "passed"
    assert (finished.verdicts("add"), finished.verdicts("other")) == (
        {"v1": "passed", "v2": "passed"},
        {"v1": "invalid"},
    )
    finished.run("seed=5", "ops=other")
    assert finished.verdicts("add") == {"v1": "passed", "v2": "passed"}
    assert "other settings: container=off" in finished.report("summary.md")

    (old,) = [path.parent for path in finished.root.glob("results/*/add/v2/*/write.json")]
    mine = [
        old / "my_fix.py",
        old / "ir/notes.txt",
        finished.root / "results" / INTERPRETER / "notes/2025/march/plot.png",
    ]
    mine.append(finished.root / "reports" / INTERPRETER / "triton_my_log.md")
    for file in mine:
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_text("mine")
    finished.file("add", "v2.py").unlink()
    monkeypatch.chdir(finished.root)
    assert main(["prune", "--older-than", "0"]) == 0
    assert pending(finished) == set() and "add/v1" not in pending(finished, "seed=5")
    finished.run()
    assert all(file.exists() for file in mine) and set(old.rglob("*.*")) == set(mine[:2])


@pytest.mark.slow
def test_a_timeout_is_tried_once_more_and_then_stands_until_it_is_forced(workspace, tmp_path):
    slow = tmp_path / "the machine is loaded"
    slow.touch()
    workspace.add("add", SPEC, {"v1": f"import os, time\nif os.path.exists({str(slow)!r}):\n    time.sleep(99)\n{ADD}"})
    for _ in range(2):
        workspace.run("timeout=2")
        assert workspace.verdicts("add") == {"v1": "timeout"} and ("run", "v1") in workspace.new_work()
    slow.unlink()
    assert workspace.check("add", "v1", config=["timeout=2"])["verdict"] == "timeout" and not workspace.new_work()
    assert workspace.check("add", "v1", "--force", config=["timeout=2"])["verdict"] == "passed"


@pytest.mark.slow
def test_odd_characters_in_a_name_or_a_message_break_nothing(workspace):
    versions = {
        'say "cheese" \\': ADD,
        "prints": f"print('\\ud800')\n{ADD}",
        "raises": f"raise ValueError('\\ud800 \\udcff')\n{ADD}",
    }
    assert "Traceback" not in workspace.add("add", SPEC, versions).run()
    assert workspace.verdicts("add") == {'say "cheese" \\': "passed", "prints": "passed", "raises": "crashed"}
    assert "ValueError: \\ud800 \\udcff" in workspace.ops["add"]["versions"]["raises"]["reason"]
