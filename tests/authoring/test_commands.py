import json

import pytest

from kernelmill.authoring import doctor
from kernelmill.cli import main
from support import ADD, ADD_SPEC, INTERPRETER, THREE_ADDS, edited

SETTINGS = ["--config", f"device={INTERPRETER}", "container=off"]


@pytest.fixture
def kernelmill(workspace, monkeypatch, capfd):
    """The exit status, and the JSON that it printed."""
    monkeypatch.chdir(workspace.root)
    return lambda *words: (main([words[0], "--json", *words[1:]]), json.loads(capfd.readouterr().out))


def test_check_judges_one_file_alone_and_a_run_reuses_its_records(workspace, kernelmill):
    ignores_strides = edited(ADD, "x.contiguous(), y.contiguous()", "x, y.contiguous()")
    workspace.add("add", ADD_SPEC, {"v1": ADD, "a, b": THREE_ADDS["v2"]})
    status, check = kernelmill("check", "specs/add/a, b.py", *SETTINGS)
    assert (status, check["verdict"], check["rank"], check["state"]) == (0, "passed", 1, "evaluation")
    assert {version for _, version in workspace.new_work()} == {None, "a, b"}

    (workspace.root / "draft.py").write_text(ignores_strides)
    status, check = kernelmill("check", "draft.py", "--op", "add", *SETTINGS)
    assert (status, check["file"], check["verdict"], check["help"]) == (3, "specs/add/v2.py", "wrong", "strides")
    log = workspace.report("triton_add_log.md")
    assert "kernelmill explain strides" in log and "(seed " in log
    assert "kernelmill run" in kernelmill("status", *SETTINGS)[1]["ops"]["add"]["next"]

    workspace.new_work()
    status, summary = kernelmill("run", *SETTINGS)
    assert (status, summary["ops"]["add"]["state"]) == (0, "end")
    assert {version for _, version in workspace.new_work()} == {None, "v1"}


@pytest.mark.parametrize(
    ("words", "status", "cause"),
    [
        (["check", "nothing.py"], 2, "is not a file"),
        (["check", "specs/add/spec.yaml"], 2, "is no version"),
        (["check", "specs/add/reference.py"], 2, "not be reference.py"),
        (["check", "specs/add/v1.py", "--op", "../other"], 2, "cannot name an op"),
        (["check", "specs/add/v1.py", "--config", "timout=3"], 2, "try timeout"),
        (["check", "specs/add/v1.py", *SETTINGS], 1, "spec.yaml:1"),
        (["new", "add"], 2, "exists"),
        (["import", "nothing.py"], 2, "cannot be read"),
        (["explain", "stride"], 2, "did you mean strides"),
        (["status", "other"], 2, "there are add"),
    ],
)
def test_bad_input_gets_the_cause(workspace, kernelmill, words, status, cause):
    workspace.add("add", "- not a spec", {"v1": ADD}, reference="pass")
    found = kernelmill(*words)
    assert found[0] == status and cause in found[1]["error"]


def test_a_command_to_copy_has_the_files_name_in_quotes(workspace, kernelmill):
    workspace.add("add", ADD_SPEC, {"a; b": ADD})
    assert kernelmill("diff", "add", "a; b", "a; b", *SETTINGS)[1]["error"].endswith("check 'specs/add/a; b.py'")


def test_doctor_runs_a_kernel(kernelmill):
    status, report = kernelmill("doctor")
    parts = {finding["part"]: finding["status"] for finding in report["findings"]}
    assert (status, parts["kernels"], parts["torch"]) == (0, "ok", "ok")
    assert parts.keys() >= {"GPU", "driver", "triton", "timer", "Apptainer", "Slurm"}


def test_doctor_says_how_to_mend_an_old_package(kernelmill, monkeypatch):
    monkeypatch.setattr(doctor, "software", lambda: {"torch": "2.9.1+cpu", "triton": "absent"})
    status, report = kernelmill("doctor")
    remedies = [finding["remedy"] for finding in report["findings"] if finding["status"] == "broken"]
    assert (status, remedies) == (1, ['pip install "torch>=2.11"', 'pip install "triton>=3.6"'])
