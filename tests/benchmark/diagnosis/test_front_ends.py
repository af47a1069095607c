"""Findings from records that are given as data, in the log, `check` and the MCP server's replies."""

import json

import pytest

from kernelmill.authoring import knowledge
from kernelmill.authoring.workbench import Workbench
from kernelmill.cli import main
from kernelmill.execution.devices.chips import CHIPS
from kernelmill.mcp.context import HAND_OVER, Usage
from kernelmill.mcp.tools import Tools
from kernelmill.records.conversation import Conversation
from kernelmill.records.measurement import CompiledKernel, Timing, Work
from kernelmill.records.op import BaselinesRecord
from kernelmill.records.version import BenchmarkRecord, Coverage, RunRecord, ValidateRecord, WriteRecord
from kernelmill.report.render import render_reports
from kernelmill.workflow.direct import DirectRun
from support import ADD, ADD_SPEC, INTERPRETER, THREE_ADDS

CONFIG = [f"device={INTERPRETER}", "container=off"]
SPILLS = "spills at line 7, on N=3000 float32: Each thread of kernel spills 512 bytes beyond its 255 registers."


@pytest.fixture
def bench(workspace, monkeypatch):
    """v1 spills, v2 does so at the floor, and v3 is slow for no known reason. Nothing is left to run."""
    workspace.add("add", ADD_SPEC, THREE_ADDS)
    monkeypatch.chdir(workspace.root)
    monkeypatch.setattr(DirectRun, "_make", lambda *_: None)
    monkeypatch.setattr("kernelmill.authoring.workbench.repair", lambda _: [])
    bench = Workbench(CONFIG)
    op = bench.plan().ops["add"]
    covered = {"dtypes": [], "sizes": {}, "ranges": [], "layouts": [], "not_covered": [], "workloads": [0]}
    for version, (us, spilled) in zip(op.versions, [(40, 512), (10.5, 512), (20, 0)], strict=True):
        passed = {"op": "add", "version": version.name, "outcome": "passed"}
        kernel = CompiledKernel(name="kernel", registers=255, spilled_bytes=spilled, shared_bytes=0, line=7)
        timing = Timing(gpu="GPU-0", samples_us=[us], host_us=5)
        for record in (
            WriteRecord(**passed, sha256="0"),
            RunRecord(**passed),
            ValidateRecord(**passed, coverage=Coverage(cases=1, most_elements=1, tolerance_used=0, **covered)),
            BenchmarkRecord(**passed, timings={0: timing}, chip=CHIPS["sm_90"], compiled={0: [kernel]}),
        ):
            record.write(version.records[record.stage])
        version.records["write"].with_name("kernel.py").write_text(ADD)
    work = Work(bytes=40_000_000, flops=0, memory_us=10, arithmetic_us=0)
    BaselinesRecord(op="add", work={0: work}).write(op.records["baselines"])
    return bench


def test_the_log_and_the_summary(bench, workspace):
    render_reports(bench.plan())
    log = workspace.report("triton_add_log.md")
    assert log.count(f"1. {SPILLS} Read: `kernelmill explain spills`") == log.count("1. at-the-floor, on N=3000") == 1
    found = [[finding["kind"] for finding in entry["findings"]] for entry in workspace.ops["add"]["versions"].values()]
    assert found == [["spills"], ["at-the-floor"], []]


def test_check(bench, capfd):
    def check(version, *flags):
        assert main(["check", *flags, f"specs/add/{version}.py", "--config", *CONFIG]) == 0
        return capfd.readouterr().out

    assert f"1. {SPILLS}\n  Try: {knowledge.fix('spills')} More: `kernelmill explain spills`" in check("v1")
    spilling, done, slow = (json.loads(check(version, "--json")) for version in THREE_ADDS)
    assert (spilling["help"], spilling["findings"][0]["line"], spilling["findings"][0]["workloads"]) == (
        "spills",
        7,
        [0],
    )
    assert (done["help"], done["advice"]) == ("at-the-floor", knowledge.fix("at-the-floor"))
    assert (slow["help"], slow["findings"]) == ("tuning", []) and "N=3000" in slow["advice"]


def test_mcp(bench):
    usage = Usage(budget=1)
    tools = Tools(bench, Conversation(op="add", state="write", version="v1"), usage)
    reply = tools.validate_correctness()
    assert SPILLS in reply and 'get_torch_op_info("spills")' in reply
    assert tools.get_torch_op_info("spills").startswith("## spills")
    assert "v1: passed; spills (line 7)\nv2: passed; at-the-floor\nv3: passed" in tools.get_current_status()
    usage.add(reply)
    tools.check_context_usage()
    assert "Findings: spills (line 7)." in HAND_OVER.read_text()
