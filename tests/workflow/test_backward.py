"""An op with `gradients`, from its kernel files to the reports, on a stand-in GPU."""

import contextlib
import csv
import io
import subprocess
import sys

import pytest

from kernelmill.authoring.diff import compare_versions
from kernelmill.authoring.workbench import Workbench
from kernelmill.export import surveying
from kernelmill.export.command import export
from manual import examples
from support import StandIns, Workspace, edited

SPEC = """\
op: square
reference: torch.square
inputs:
  x: {shape: [N]}
gradients: [x]
dtypes: [float32]
workloads: [{N: 3000}]
"""
(SQUARE,) = (
    f"import triton\nimport triton.language as tl\n{code}" for code in examples("knowledge/backward.md", "python")
)
BACKWARD = "return launch(x, upstream.contiguous(), True)"
VERSIONS = {
    "right": SQUARE,
    "twice": edited(SQUARE, BACKWARD, f"launch(x, x, True)\n        {BACKWARD}"),
    "forward": edited(SQUARE, "Square.apply(x.contiguous())", "launch(*[x.contiguous()] * 2, False)"),
    "strides": edited(
        SQUARE, "upstream.contiguous()", "upstream if upstream.stride(0) else upstream[:1].repeat(len(x))"
    ),
    "in_torch": edited(SQUARE, BACKWARD, "return 2 * x * upstream"),
    "overwrites": edited(SQUARE, BACKWARD, "return upstream.copy_(launch(x, upstream.contiguous(), True))"),
}


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        StandIns(tmp_path_factory.mktemp("gpu"), patch)
        workspace = Workspace(tmp_path_factory.mktemp("backward"), StandIns.LABEL).add("square", SPEC, VERSIONS)
        command = workspace.kernelmill("gate", config=["seed=1"])
        yield workspace, subprocess.run(command, cwd=workspace.root, capture_output=True, text=True)


@pytest.mark.parametrize(
    ("name", "verdict", "words"),
    [
        ("strides", "wrong", "backward from an upstream gradient (strided): gradient of x: "),
        ("in_torch", "disqualified", "backward: leaves arithmetic to torch: calls aten.mul"),
        ("overwrites", "wrong", "changes the upstream gradient"),
    ],
)
def test_a_failure_names_the_gradient_and_the_scenario(run, name, verdict, words):
    found = run[0].ops["square"]["versions"][name]
    assert found["verdict"] == verdict and words in found["reason"], found


def test_the_repro_fails_until_the_kernel_is_mended(run):
    workspace = run[0]
    found = workspace.ops["square"]["versions"]["strides"]
    assert found["help"] == "gradients" and "upstream gradient is contiguous" in found["hints"][0]
    for files, status in ([], 1), (["specs/square/right.py"], 0):
        done = subprocess.run([sys.executable, found["repro"], *files], cwd=workspace.root, capture_output=True)
        assert (done.returncode, b"values off" in done.stderr) == (status, bool(status)), done.stderr


def test_a_version_with_no_backward_pass_is_ranked_forward_and_fails_the_gate(run):
    workspace, gate = run
    op = workspace.ops["square"]
    assert [name for name, version in op["versions"].items() if version["forward_only"]] == ["forward"]
    assert set(op["workloads"][0]["versions_us"]) == {"right", "twice", "forward"}
    assert gate.returncode == 3 and "square forward: forward only" in gate.stdout
    for page in "summary.md", "triton_square_log.md", "report.html":
        assert "(forward only)" in workspace.report(page)


def test_both_passes_are_timed_and_ranked_together(run):
    workspace = run[0]
    op = workspace.ops["square"]
    forward, both = op["workloads"][0], op["workloads"][0]["backward"]
    assert (op["backward"]["best"], op["backward"]["tied"], set(op["backward"]["speedups"])) == (
        "right",
        [],
        {"eager", "compile"},
    )
    assert forward["versions_us"]["right"] < both["versions_us"]["right"] < both["versions_us"]["twice"]
    assert (forward["bytes"], both["bytes"], both["peak_bytes"]["right"]) == (24000, 60000, 24000)
    assert both["floor_us"] and set(both["baselines_us"]) == {"eager", "compile"}
    rows = csv.DictReader(io.StringIO(workspace.report("results.csv")))
    assert {row["name"] for row in rows if row["pass"] != "forward"} == {"right", "twice", "eager", "compile"}
    assert "## Forward and backward" in workspace.report("triton_square_log.md")
    assert "pictures/backward.svg" in workspace.report("summary.md")


@pytest.mark.parametrize("names", [("right", "forward"), ("strides", "right")])
def test_a_diff_takes_a_version_that_has_no_times_with_the_backward_pass(run, names):
    workspace = run[0]
    with contextlib.chdir(workspace.root):
        results = Workbench([f"device={workspace.device}", *workspace.config, "seed=1"]).results("square")
        lines = compare_versions(results, names).in_words(160).splitlines()
    (row,) = (line for line in lines if "with backward" in line)
    assert row.count(" us") == 1 and row.split().count("-") == 2


def test_an_export_is_judged_and_surveyed_in_both_passes(run, monkeypatch):
    workspace, lines = run[0], []
    monkeypatch.setattr(surveying, "POINTS", 4)
    with contextlib.chdir(workspace.root):
        bench = Workbench([f"device={workspace.device}", *workspace.config, "seed=1"], lines.append)
        exported = export(bench, workspace.root / "winners")
    assert {"square, as exported: passed", "square: timed beside torch at 10 points"} <= set(lines)
    assert len(exported.package.ops["square"].regions) == 4
    assert "with gradients" in (workspace.root / "winners/README.md").read_text()
