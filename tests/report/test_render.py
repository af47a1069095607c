"""Reports with times, from records written here, since the workflow's tests may have no GPU."""

import pytest

from kernelmill.records.environment import Ceilings, EnvironmentRecord, Platform
from kernelmill.records.measurement import Timing, Work
from kernelmill.records.op import BaselinesRecord, LateFailure, SelectRecord
from kernelmill.records.summary import Summary
from kernelmill.records.version import BenchmarkRecord, Coverage, RunRecord, ValidateRecord, WriteRecord
from kernelmill.report.render import render_reports
from kernelmill.report.terminal import closing_table
from kernelmill.workspace.layout import fault_of
from kernelmill.workspace.plan import plan_workspace
from support import ADD, ADD_SPEC, THREE_ADDS


def timings(*medians):
    return {index: Timing(gpu="GPU-0", samples_us=[us], host_us=5) for index, us in enumerate(medians)}


@pytest.fixture
def plan(workspace, monkeypatch):
    workspace.device = "nvidia-card"
    workspace.add("add", ADD_SPEC + "  - {N: 9000}\n", THREE_ADDS)
    monkeypatch.chdir(workspace.root)
    plan = plan_workspace(workspace.device, "e")
    platform = Platform(kind="cuda", name="StandInGpu", capability="sm_90", python="3.12", torch="2.11", triton="3.6")
    ceilings = Ceilings(bytes_per_s=1e12, flops_per_s={"bfloat16": 1e14})
    EnvironmentRecord(timeout_s=1, platform=platform, ceilings=ceilings).write(plan.environment)

    op = plan.ops["add"]
    covered = {"dtypes": [], "sizes": {}, "ranges": [], "layouts": [], "not_covered": [], "workloads": [0, 1]}
    coverage = Coverage(cases=1, most_elements=1, tolerance_used=0, **covered)
    for version, medians in zip(op.versions, [(11, 44), (40, 25), (1, 1)], strict=True):
        passed = {"op": "add", "version": version.name, "outcome": "passed"}
        for record in (
            WriteRecord(**passed, sha256="0"),
            RunRecord(**passed),
            ValidateRecord(**passed, coverage=coverage),
            BenchmarkRecord(**passed, timings=timings(*medians)),
        ):
            record.write(version.records[record.stage])
        version.records["write"].with_name("kernel.py").write_text(ADD)
    work = Work(bytes=8_000_000, flops=0, memory_us=8, arithmetic_us=0)
    BaselinesRecord(op="add", work={0: work, 1: work}, timings={"eager": timings(80, 20)}).write(
        op.records["baselines"]
    )
    SelectRecord(
        op="add",
        state="end",
        basis="time",
        best="v1",
        ranking=["v1", "v2"],
        head_to_head={"v1": timings(10, 40)},
        failures={"v3": LateFailure(verdict="crashed", reason="fell over")},
    ).write(op.records["select"])
    return plan


def test_the_summary_has_the_best_of_each_workload_with_its_losses(plan, workspace):
    assert "2.00x" in closing_table(render_reports(plan), plan.ops)  # the mean of 8x and 0.5x
    first, second = workspace.ops["add"]["workloads"]
    assert (first["best"], first["floor_us"], first["versions_us"]) == ("v1", 8, {"v1": 10, "v2": 40})
    assert (second["best"], second["speedups"]) == ("v2", {"eager": 0.8})
    summary = workspace.report("summary.md")
    assert "| N=3000 float32 | v1 | 10.0 | 800 GB/s | 80% | 80.0 | 8.00x |\n" in summary
    assert "0.80x **loss**" in summary and "torch 2.11 · Triton 3.6" in summary
    assert "- v3: **crashed** at select. fell over" in summary


def test_a_damaged_record_is_named_and_the_rest_is_still_shown(plan, workspace):
    plan.ops["add"].versions[1].records["validate"].write_text("{")
    render_reports(plan, draw=False)
    op = workspace.ops["add"]
    assert (op["state"], op["best"]) == ("evaluation", None)
    assert workspace.verdicts("add") == {"v1": "passed", "v2": None, "v3": "crashed"}
    assert "validate.json is damaged" in op["error"]


def test_a_choice_from_before_the_best_was_found_wrong_is_not_shown(plan, workspace):
    judged = ValidateRecord(op="add", version="v1", outcome="wrong", reason="off")
    judged.write(plan.ops["add"].versions[0].records["validate"])
    render_reports(plan, draw=False)
    assert (workspace.ops["add"]["state"], workspace.ops["add"]["best"]) == ("evaluation", None)


def test_a_skip_from_before_the_version_passed_is_no_verdict(plan, workspace):
    skipped = BenchmarkRecord(op="add", version="v2", outcome="skipped", reason="timeout at validate")
    skipped.write(plan.ops["add"].versions[1].records["benchmark"])  # as a night leaves it that is cut short
    render_reports(plan, draw=False)
    op = Summary.read(plan.layout.summary_json).ops["add"]
    assert (op.state, op.versions["v2"].verdict, op.versions["v2"].stage) == ("evaluation", None, "benchmark")


def test_earlier_times_are_still_shown_when_the_gpu_is_lost(plan, workspace):
    plan.environment.unlink()  # as a night begins
    fault_of(plan.environment).write_text("CUDA finds no usable GPU")
    assert "2.00x" in closing_table(render_reports(plan, draw=False), plan.ops)
    assert all(text in workspace.report("summary.md") for text in ("CUDA finds no usable GPU", "| v1 | 10.0 |"))
