"""format1/ is a workspace as release 0.1 left it after two nights, on the interpreter and on the tests' stand-in GPU.

Later releases must keep these assertions, and the workspace is never made again. Its logs are left out.
"""

import json
import shutil
from pathlib import Path

import pytest

from kernelmill.records.op import SpecRecord
from kernelmill.records.summary import Summary
from kernelmill.records.version import KeptCase
from kernelmill.report.night import close_night
from kernelmill.report.render import render_reports
from kernelmill.workspace.history import nights_of, read_night
from kernelmill.workspace.layout import Layout
from kernelmill.workspace.plan import plan_workspace
from kernelmill.workspace.repair import repair


@pytest.fixture(params=["cpu-interpreter", "nvidia-stand-in"])
def plan(request, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(Path(__file__).with_name("format1"), tmp_path / "workspace"))
    return plan_workspace(request.param, Layout(request.param).last_environment.read_text())


def as_far_as(old, new):
    """`new` without the keys that have been added since `old`."""
    if isinstance(old, dict) and isinstance(new, dict):
        return {key: as_far_as(old[key], value) for key, value in new.items() if key in old}
    if isinstance(old, list) and isinstance(new, list) and len(old) == len(new):
        return list(map(as_far_as, old, new))
    return pytest.approx(new) if isinstance(new, float) else new


def test_every_record_is_found_and_whole(plan):
    op, layout = plan.ops["add"], plan.layout
    (kept,) = layout.kept_cases("add").iterdir()
    assert set(layout.results.rglob("*.json")) == {plan.environment, kept, *op.all_records}
    assert (repair(plan), op.state, KeptCase.read(kept).version) == ([], "end", "v4")
    stored = SpecRecord.read(op.records["spec"]).spec
    assert [case.sizes for case in stored.workload_cases] == [
        {"N": 3000, "mode": "plain"},
        {"...": [2], "N": 64, "mode": [1, 2]},
    ]
    assert Summary.read(layout.summary_json).ops["add"].best == "v1"


def test_the_reports_say_what_they_said(plan):
    layout = plan.layout
    before = json.loads(layout.summary_json.read_text())
    layout.summary_json.unlink()
    render_reports(plan)
    after = json.loads(layout.summary_json.read_text()) | {"created": before["created"]}
    assert as_far_as(before, after) == before
    assert "v1" in layout.summary_md.read_text()
    assert all(text in layout.op_log("add").read_text() for text in ("1 of 1 values off", "def solve(x, y, mode)"))


def test_the_history_opens_and_its_last_night_is_reported(plan):
    last, first = nights_of(plan.layout, "add")
    assert [night.versions["v4"].verdict for night in (first, last)] == ["passed", "wrong"]
    assert last.versions["v1"].marks and read_night(plan.layout, first.night).exit_status == 0
    assert close_night(plan, last.night, ["add"], 5.0, succeeded=True).exit_status == 3
    assert "add v4: wrong" in plan.layout.nightly_md.read_text()
