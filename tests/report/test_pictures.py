"""The pictures: what they say, and that none is ever out of date."""

import re
import shutil
import subprocess
import sys
from xml.etree import ElementTree

import matplotlib
import pytest

from kernelmill.records.night import Change, Figure, OpNight, VersionNight
from kernelmill.records.summary import Summary
from kernelmill.report.night import close_night
from kernelmill.report.pictures import canvas
from kernelmill.report.pictures.nights import Nights
from kernelmill.report.pictures.progress import Progress
from kernelmill.report.pictures.roofline import Roofline
from kernelmill.report.pictures.speedups import Speedups
from kernelmill.report.pictures.style import GAIN, LOSS
from kernelmill.report.pictures.workloads import Workloads
from kernelmill.report.render import render_reports, reports_are_current
from kernelmill.workspace.plan import plan_workspace
from report.timed import make_up
from support import ADD_SPEC, CHECKOUT, THREE_ADDS

ODD = "$\\no{$ <&名\x01"
ALL = {"speedups.svg", *(f"{op}.{kind}.svg" for op in ("add", "other") for kind in ("progress", "workloads"))}


def texts(svg):
    """Each with its style."""
    return {text.text: text.get("style") for text in ElementTree.fromstring(svg).findall(".//{*}text")}


def linked(folder):
    pages = "".join(page.read_text() for page in folder.glob("*.md"))
    return set(re.findall(r"!\[.*\]\(pictures/(.*)\)", pages))


def shown(plan):
    """The pictures that exist, which have to be just those that are linked."""
    found = {path.name for path in plan.layout.pictures.glob("*")}
    assert found == linked(plan.layout.reports)
    return found


def night_of(name, us, workload="N=1", changes=()):
    figures = {workload: Figure(value=us, low=us, high=us, eager=20)}
    versions = {"v1": VersionNight(verdict="passed", circumstances={}, figures=figures)}
    return OpNight(night=name, op="add", basis="time", winner=None, versions=versions, changes=changes)


@pytest.fixture
def plan(workspace, monkeypatch):
    workspace.device = "nvidia-card"
    workspace.add("add", ADD_SPEC, THREE_ADDS).add("other", ADD_SPEC, THREE_ADDS)
    monkeypatch.chdir(workspace.root)
    plan = plan_workspace(workspace.device, "e")
    make_up(plan, "add")
    make_up(plan, "other", {"eager": [50]})
    return plan


@pytest.fixture
def drawn(monkeypatch):
    """The kinds of picture that are drawn from now on. They come out blank, which takes no time."""
    kinds = []
    monkeypatch.setattr(canvas, "svg_of", lambda draw: kinds.append(type(draw.__self__)) or b"<svg/>")
    return kinds


def test_wins_and_losses_are_shown_in_the_same_bytes_whatever_the_users_settings(plan):
    picture = Speedups.of(render_reports(plan, draw=False))
    svg = canvas.svg_of(picture.draw)
    assert GAIN in texts(svg)["10.00x"] and LOSS in texts(svg)["0.50x"]
    with matplotlib.rc_context({"axes.linewidth": 9, "text.usetex": True}):
        assert canvas.svg_of(picture.draw) == svg


def test_a_name_is_drawn_as_written_and_a_failed_version_keeps_its_place(plan):
    summary = render_reports(plan, draw=False)
    op = Summary.model_validate_json(summary.model_dump_json().replace("v2", r"$\\no{$ <&名\u0001")).ops["add"]
    op.versions["v4"] = op.versions["v1"].model_copy(update={"verdict": "wrong"})
    progress, workloads = (texts(canvas.svg_of(kind.of("add", op).draw)).keys() for kind in (Progress, Workloads))
    assert {ODD.replace("\x01", " "), "90.0"} <= progress & workloads
    assert {"v4", "wrong", "eager 1000.0"} <= progress and "v4" not in workloads


def test_the_roofline_places_work_with_and_without_operations(plan):
    summary = render_reports(plan, draw=False)
    for op, flops in zip(summary.ops.values(), (4 * 10**9, 0), strict=True):
        op.workloads[0] = op.workloads[0].model_copy(update={"bytes": 10**7, "flops": flops})
    picture = Roofline.of(summary)
    assert (picture.arithmetic, picture.traffic) == ({"add": [(400, 50)]}, {"other": [(10, 125)]})  # in 80 us
    assert picture.tflops == {"float32": 10, "tf32": 80}
    assert {"add", "other", "tf32 80", "a copy 1,000"} <= texts(canvas.svg_of(picture.draw)).keys()


@pytest.mark.parametrize(("noisy", "marked"), [("v1", True), ("v2", False), ("v3", True), ("eager", True)])
def test_a_picture_warns_only_of_a_time_that_it_shows(plan, noisy, marked):
    summary = render_reports(plan, draw=False)
    op = summary.ops["add"]
    assert (op.best, op.workloads[0].best) == ("v1", "v3")
    (op.workloads[0].versions_times | op.workloads[0].baselines_times)[noisy].doubts.append("unsettled")
    assert ("add (noisy times)" in Speedups.of(summary).ops) == marked
    assert Progress.of("add", op).is_noisy


def test_only_what_has_changed_or_is_damaged_is_drawn_again(plan, drawn):
    render_reports(plan)
    assert shown(plan) == ALL
    drawn.clear()
    make_up(plan, "add", {"v3": [500]})  # not the best, so the speed-ups stay
    render_reports(plan)
    assert drawn == [Workloads, Progress] and reports_are_current(plan)
    file = plan.layout.picture("speedups")
    file.write_bytes(file.read_bytes()[1:])
    assert not reports_are_current(plan)
    render_reports(plan)
    assert drawn == [Workloads, Progress, Speedups]


def test_a_render_that_does_not_draw_removes_what_is_out_of_date_and_leaves_it_to_the_next(plan, workspace, drawn):
    render_reports(plan)
    make_up(plan, "add", {"v1": [5]})
    render_reports(plan, draw=False)
    assert shown(plan) == {"other.progress.svg", "other.workloads.svg"} and len(drawn) == len(ALL)
    assert "the next `kernelmill run` draws it" in workspace.report("summary.md")
    assert plan.layout.stamp.exists() and not reports_are_current(plan)
    render_reports(plan)
    assert shown(plan) == ALL


def test_pictures_go_with_their_op_and_with_its_times(plan, workspace, drawn):
    render_reports(plan)
    shutil.rmtree(workspace.root / "specs/other")
    render_reports(plan_workspace(workspace.device, "e"))
    assert shown(plan) == {name for name in ALL if "other" not in name}
    render_reports(plan_workspace(workspace.device, "no records"))
    assert shown(plan) == set() and "picture" not in workspace.report("summary.md")


def test_matplotlib_is_imported_only_to_draw_and_the_reports_do_without_it(plan, workspace, drawn):
    render_reports(plan)
    script = f"""
import sys
sys.path.insert(0, {str(CHECKOUT / "pipeline")!r})
from kernelmill.report.render import render_reports
from kernelmill.workspace.plan import plan_workspace
plan = plan_workspace("nvidia-card", "e")
render_reports(plan)
assert "matplotlib" not in sys.modules
sys.modules["matplotlib"] = None
plan.layout.picture("speedups").unlink()
render_reports(plan)
"""
    subprocess.run([sys.executable, "-c", script], check=True)
    assert shown(plan) == ALL - {"speedups.svg"}
    assert all(text in workspace.report("summary.md") for text in ("matplotlib is not installed", "10.00x"))


def test_the_history_leaves_a_gap_for_other_workloads_and_marks_a_regression():
    slower = [Change(kind="slower", version="v1", what="")]
    nights = [night_of("3", 12, changes=slower), night_of("2", 10), night_of("1", 5, workload="N=2")]
    points = Nights.of({"add": nights}).ops["add"]
    assert [(point.us, point.regressed) for point in points] == [(None, False), (10, False), (12, True)]
    assert Nights.of({"add": [nights[0].model_copy(update={"basis": "traffic"})]}) is None


def test_a_night_draws_the_history_and_other_renders_leave_it(plan):
    for name in "2030-01-01T00-00-00Z", "2030-01-02T00-00-00Z":
        night_of(name, 10).write(plan.comparison("add", name))
        close_night(plan, name, ["add"], 5, succeeded=True)
    render_reports(plan, draw=False)
    assert shown(plan) == {"history.svg"}
    assert {"add", "2030-01-01", "2030-01-02"} <= texts(plan.layout.picture("history").read_bytes()).keys()


def test_the_committed_reports_link_their_pictures():
    folders = [folder.parent for folder in CHECKOUT.glob("reports/nvidia-*/summary.md")]
    assert folders
    for folder in folders:
        assert linked(folder) == {path.name for path in folder.glob("pictures/*")} >= {"speedups.svg"}
