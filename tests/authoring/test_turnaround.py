"""`check` as an author uses it: quickly, on every save, beside other checks, and as a gate."""

import json
import subprocess

import pytest

from support import ADD, ADD_SPEC, DEVICES, WRONG, Workspace, edited, gated, until

SPEC = edited(ADD_SPEC, "[float32, bfloat16]", "[float32]", "3000", "8")


def start(workspace, *words, config=()):
    command = workspace.kernelmill(*words, config=config)
    return subprocess.Popen(command, cwd=workspace.root, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL, text=True)


def test_quick_records_no_pass_and_keeps_the_case_that_fails(workspace):
    workspace.add("add", SPEC, {"v1": ADD, "v2": WRONG})
    quick = workspace.check("add", "v1", "--quick")
    assert (quick["verdict"], quick["quick"]) == (None, True) and quick["cases"] > 10
    wrong = workspace.check("add", "v2", "--quick")
    assert (wrong["verdict"], wrong["failure"]["code"]) == ("wrong", "wrong-values")
    assert (workspace.root / wrong["repro"]).exists() and list(workspace.root.glob("results/*/add/_failed_cases/*"))
    assert not list(workspace.root.glob("results/*/add/v*"))


def test_watch_judges_each_save_of_the_kernel_or_its_helper(workspace):
    helped = f"from _signs import SIGN\n{edited(ADD, 'x + y', 'x + SIGN * y')}"
    workspace.add("add", SPEC, {"v1": helped, "_signs": "import triton.language as tl\nSIGN = tl.constexpr(1)\n"})
    with start(workspace, "check", "specs/add/v1.py", "--watch", "--json") as watch:
        try:
            assert json.loads(watch.stdout.readline())["verdict"] == "passed"
            workspace.add("add", SPEC, {"_signs": "import triton.language as tl\nSIGN = tl.constexpr(2)\n"})
            assert json.loads(watch.stdout.readline())["verdict"] == "wrong"
            workspace.file("add", "v1.py").write_text("no kernel")
            assert json.loads(watch.stdout.readline())["failure"]["code"] == "syntax-error"
        finally:
            watch.kill()


def test_the_verdict_is_printed_before_the_kernel_is_timed(workspace, tmp_path):
    journal = workspace.root / "results" / workspace.device / "log.jsonl"
    held = f"""import os, time
while '"validate"' in open({str(journal)!r}).read() and not os.path.exists({str(tmp_path / "gate")!r}):
    time.sleep(0.1)
"""
    with start(workspace.add("add", SPEC, {"v1": held + ADD}), "check", "specs/add/v1.py") as check:
        assert check.stdout.readline().startswith("add v1: passed ")
        assert ("benchmark", "v1") not in workspace.new_work()
        (tmp_path / "gate").touch()
        assert [line.split()[0] for line in check.stdout][:2] == ["N=8", "Rank"]


@pytest.mark.parametrize("device", DEVICES)
def test_a_kernel_that_sleeps_holds_up_no_check_of_another_op(tmp_path, device):
    workspace = Workspace(tmp_path, device).add("add", SPEC, {"v1": gated(tmp_path / "gate")})
    workspace.add("other", SPEC, {"v1": ADD})
    with start(workspace, "check", "specs/add/v1.py", config=["timeout=120"]) as first:
        until((tmp_path / "gate.reached").exists)
        assert workspace.check("other", "v1", config=["timeout=120"])["verdict"] == "passed"
        assert first.poll() is None
        (tmp_path / "gate").touch()
        assert first.wait() == 0
    assert (workspace.verdicts("add"), workspace.verdicts("other")) == ({"v1": "passed"},) * 2
    assert not any("once more" in log.read_text() for log in tmp_path.glob("results/*/add/v1/*/*.log"))


def test_the_gate_fails_for_any_version_that_is_rejected(workspace):
    def gate(*config):
        with start(workspace, "gate", config=config) as command:
            return command.stdout.read(), command.wait()

    workspace.add("add", SPEC, {"v1": ADD}).add("other", SPEC, {"v1": "no kernel"})
    assert gate("ops=add") == ("The gate passes: 1 of 1 versions passed.\n", 0)
    assert "other" not in workspace.run("ops=add").partition("\nop ")[2]
    printed, status = gate()
    assert status == 3 and printed.startswith("other v1: invalid.")
