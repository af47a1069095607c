"""The real server, driven by the SDK's client."""

import json
import os
import sys
import threading

import anyio
import psutil
import pytest
from mcp import Client, StdioServerParameters

from kernelmill.authoring.patches import patched
from kernelmill.bundle import module_command
from kernelmill.errors import UsageError
from support import ADD, ADD_SPEC, INTERPRETER, THREE_ADDS, WRONG, edited, gated, until

REFERENCE = "def reference(x, y):\n    print('noise')\n    return x + y\n"
INPUTS = "import torch\nn = 3000\nargs = [torch.randn(n, device='cuda'), torch.randn(n).cuda()]\nkwargs = {}\n"
PRINTS = 'print(\'{"jsonrpc": "2.0"}\')\n' + edited(THREE_ADDS["v2"], "    n = x", "    print(x)\n    n = x")
CRASHES = edited(ADD, "    n = x", "    __import__('ctypes').string_at(0)\n    n = x")
HANGS = edited(ADD, "    n = x", "    __import__('time').sleep(10**6)\n    n = x")
TIMEOUT = "timeout=4"


def converse(workspace, talk, *flags, timeout=TIMEOUT):
    """Starts a server, and gives `talk` a function that calls a tool. Returns the progress that was reported."""
    settings = ["--config", f"device={INTERPRETER}", "container=off", timeout]
    python, *words = [*module_command(sys.executable, "kernelmill.__main__"), "mcp", str(workspace.root), *flags]
    reported = []

    async def note(_done, _total, message):
        reported.append(message)

    async def main():
        async with Client(StdioServerParameters(command=python, args=words + settings, env=dict(os.environ))) as client:

            async def call(tool, refused=False, waits=True, **arguments):
                result = await client.call_tool(tool, arguments, read_timeout_seconds=60, progress_callback=note)
                while waits and "running" in (result.structured_content or {}):
                    result = await client.call_tool("get_result", {}, read_timeout_seconds=60, progress_callback=note)
                assert result.is_error == refused, result.content[0].text
                call.data = result.structured_content
                call.tools.add(tool)
                return result.content[0].text

            call.tools, call.client = set(), client
            await talk(call)

    anyio.run(main)
    return reported


@pytest.mark.slow
def test_a_whole_op_with_a_restart_and_snakemake_agrees(workspace):
    async def begin(call):
        assert "Next: set_kernel_name" in await call("write_kernel_code", refused=True, code=ADD)
        await call("set_kernel_name", name="plus")
        assert "specs/plus/v1.py" in await call("write_kernel_code", code=WRONG)
        assert "Next: validate_correctness" in await call("write_kernel_code", refused=True, code=ADD)
        assert "no spec yet" in await call("measure_kernel_time", refused=True)
        assert "plus v1: ran" in await call("run_triton_kernel", test_input_code=INPUTS)
        reply = await call("validate_correctness", reference_code=REFERENCE, rtol=1e9, atol=1e9)
        assert "plus v1: wrong" in reply and "State: write" in reply
        assert "plus v2: crashed" in await call("run_triton_kernel", code=CRASHES)
        assert "plus v3: timeout" in await call("run_triton_kernel", code=HANGS)
        await call("write_kernel_code", code=PRINTS)

    async def finish(call):
        assert "State: evaluation" in await call("get_current_status")
        reply = await call("validate_correctness", reference_code=REFERENCE, test_input_code=INPUTS)
        assert "plus v4: passed" in reply and "1 more distinct version" in reply
        assert "State: write" in await call("get_best_kernel", refused=True)
        assert "State: end" in await call("benchmark_kernel", kernel_code=ADD)
        best = await call("get_best_kernel")
        assert f"specs/plus/{workspace.ops['plus']['best']}.py" in best and "def solve" in best
        assert "Wrote docs/summarization.md" in await call("check_context_usage")
        assert "State: write" in await call("force_transition_to_write")
        assert "State: end" in await call("set_kernel_name", name="plus")

    assert any("plus v1 validate" in message for message in converse(workspace, begin))
    converse(workspace, finish, "--context-budget", "500")
    verdicts = {"v1": "wrong", "v2": "crashed", "v3": "timeout", "v4": "passed", "v5": "passed"}
    assert workspace.verdicts("plus") == verdicts
    assert "`v1.py`: wrong" in (workspace.root / "docs/summarization.md").read_text()
    calls = [line for line in workspace.journal if line["stage"] == "mcp"]
    assert len(calls) == 18 and workspace.report("triton_plus_log.md").count("| write_kernel_code |") == 3
    workspace.new_work()
    workspace.run(TIMEOUT)
    assert (workspace.new_work(), workspace.verdicts("plus")) == (set(), verdicts)


def test_a_spec_of_the_users_stays_and_a_fault_at_other_inputs_becomes_the_verdict(workspace):
    spec = ADD_SPEC.replace(", bfloat16", "")
    workspace.add("add", spec)
    rare = edited(ADD, "    n = x.numel()", "    n = x.numel() - (x.numel() == 2777)")

    async def talk(call):
        assert "solve(x: [N], y: [N])" in await call("set_kernel_name", name="add")
        assert "do not fit the spec" in await call(
            "validate_correctness", refused=True, kernel_code=rare, test_input_code="args = [torch.randn(5, 5)]"
        )
        reply = await call("measure_kernel_time", test_input_code=INPUTS.replace("3000", "2777"))
        assert "add v1: wrong" in reply and "float32[2777]" in reply
        failure = call.data["failure"]
        assert (failure["code"], failure["case"]["axes"], failure["place"]) == ("unwritten", {"N": 2777}, [2776])
        assert failure["got"] == "NaN" and isinstance(failure["expected"], float) and call.data["text"] == reply

    converse(workspace, talk)
    assert workspace.file("add", "spec.yaml").read_text() == spec
    assert workspace.check("add", "v1", config=[TIMEOUT])["failure"]["got"] == "NaN"  # JSON has no bare NaN
    assert workspace.ops["add"]["versions"]["v1"]["failure"]["got"] == "NaN"


def test_a_server_that_is_killed_in_a_call_leaves_the_workspace_free(workspace, tmp_path):
    workspace.add("add", ADD_SPEC, {"v1": gated(tmp_path / "gate")})

    async def kill():
        await anyio.to_thread.run_sync(until, (tmp_path / "gate.reached").exists)
        (server,) = [child for child in psutil.Process().children() if "mcp" in child.cmdline()]
        server.kill()

    async def talk(call):
        await call("set_kernel_name", name="add")
        async with anyio.create_task_group() as group:
            group.start_soon(kill)
            with pytest.raises(Exception, match="closed"):
                await call("validate_correctness")

    converse(workspace, talk)
    workspace.add("add", ADD_SPEC, {"v1": WRONG})
    assert "waiting" not in workspace.run(TIMEOUT) and workspace.verdicts("add") == {"v1": "wrong"}


def test_the_knowledge_and_bad_input(workspace):
    async def talk(call):
        assert "The contract" in await call("get_overview")
        assert "tl.constexpr" in await call("get_triton_syntax")
        assert "sqrt(mean(x^2)" in await call("get_torch_op_info", op_name="torch.nn.functional.rms_norm")
        assert "did you mean softmax" in await call("get_torch_op_info", refused=True, op_name="sofmax")
        assert "tl.dot" in await call("get_kernel_template", pattern="matmul")
        assert "No GPU" in await call("check_gpu_status")
        assert "Wrote" not in await call("check_context_usage")
        for name in "../outside", "/tmp/outside", "a/b", "..", "", "x" * 300:
            assert "cannot name an op" in await call("set_kernel_name", refused=True, name=name)
        await call("set_kernel_name", name="plus")
        assert "no version yet" in await call("run_triton_kernel", refused=True)
        dying = await call("run_triton_kernel", refused=True, code=ADD, test_input_code="import os\nargs = os._exit(7)")
        assert "exited with status 7" in dying
        workspace.file("plus", "reference.py").write_text("mine")
        assert "but no spec.yaml" in await call("validate_correctness", refused=True, reference_code=REFERENCE)

    converse(workspace, talk)
    assert [path.name for path in workspace.root.parent.iterdir()] == [workspace.root.name]
    assert json.loads((workspace.root / "results" / INTERPRETER / "_mcp/state.json").read_text())["op"] == "plus"


TEST_CODE = """
import torch

def reference(a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
    return a + b

def _test_case_1_data():
    return torch.randn(40, device="cuda"), torch.randn(40, device="cuda")

def _test_case_2_data():
    return torch.randn(20, device="cuda"), torch.randn(20, device="cuda")

def test_case_1(plus_kernel):
    assert plus_kernel.solve(*_test_case_1_data()) is None
"""
NOTES = "torch_equivalent signature description input_shapes output_shape complexity memory_pattern triton_tips"


@pytest.mark.parametrize(
    ("flags", "wait_s"), [(["--answer-within", "1"], 0), pytest.param([], 70, marks=pytest.mark.slow)]
)
def test_each_tool_takes_the_originals_arguments_and_a_slow_op_reaches_its_end(workspace, tmp_path, flags, wait_s):
    inputs, gate = INPUTS.replace("3000", "40"), tmp_path / "gate"
    wasteful = edited(ADD, "def solve", "def launch", "x + y", "x + tl.load(y_ptr + offs, offs < n)")
    (tmp_path / "slow.py").write_text(gated(gate))
    patch = "--- a\n+++ b\n@@ -1,1 +1,1 @@\n-    tl.store(out_ptr + offs, x + 1 * y, offs < n)\n+    pass\n"

    async def talk(call):
        for tool in "get_overview", "get_triton_syntax", "check_gpu_status", "check_context_usage":
            await call(tool)
        await call("get_kernel_template", pattern="fused")
        assert "vector_div" in await call("get_torch_op_info", op_name=None)
        await call("set_kernel_name", name="plus")
        assert "ranked at N=40 float32; N=20 float32" in await call("write_test_code", test_code=TEST_CODE)
        await call("write_kernel_code", code=wasteful)
        assert "does not define" in await call("run_triton_kernel", refused=True, entry_function="other")
        assert "v1: ran" in await call("run_triton_kernel", test_input_code=inputs, entry_function="launch")
        await call("force_transition_to_write")

        assert "plus/v2.py" in await call("write_kernel_code", path=str(tmp_path / "slow.py"))
        threading.Timer(wait_s, gate.touch).start() if wait_s else None
        assert "Next: get_result()" in await call("measure_kernel_time", waits=False, warmup=25, rep=100)
        for _ in range(30):  # on a busy machine the status may be late too, and asking again joins that call
            if "is still running" not in (status := await call("get_current_status", waits=False)):
                break
        assert "measure_kernel_time has not answered yet" in status
        gate.touch() if not wait_s else None
        reply = await call("get_result")
        assert "v2: passed" in reply and "warmup and rep are not used" in reply
        assert "v3: wrong" in await call("validate_correctness", patch=patch, rtol=1e-5, atol=1e-8)
        assert "fits nowhere" in await call("write_kernel_code", refused=True, patch=patch)
        reply = await call("benchmark_kernel", path="specs/plus/v2.py", test_input_code=inputs, warmup=25, rep=100)
        assert "State: end" in reply and "v2.py" in await call("get_best_kernel")

        notes = {name: f"my {name}" for name in NOTES.split()}
        assert "v2 moves 1.33x fewer bytes than v1" in await call(
            "analyze_and_save_optimization", op_name="plus", **notes
        )
        assert "plus v2 moves" in await call("get_optimization_catalog")
        info = await call("get_torch_op_info", op_name="plus")
        assert "my triton_tips" in info and "+def solve(x, y):" in info
        files = {*workspace.root.glob("specs/*/*"), *workspace.root.glob("results/*/plus/**/*.json")}
        for tool in "reset_session", "reset_all_states", "clear_all_states":
            assert "State: start" in await call(tool)
        assert all(path.exists() for path in files) and "plus: end" in await call("list_ops")
        assert (
            call.tools == {tool.name for tool in (await call.client.list_tools()).tools} and len(call.tools) == 22 + 1
        )

    converse(workspace, talk, *flags, timeout="timeout=120")


def test_a_reset_ends_a_call_that_is_still_running(workspace, tmp_path):
    workspace.add("add", ADD_SPEC, {"v1": gated(tmp_path / "gate")})

    async def talk(call):
        await call("set_kernel_name", name="add")
        assert "stays as it is" in await call("write_test_code", test_code=REFERENCE)
        assert "still running" in await call("run_triton_kernel", waits=False)
        assert "State: start" in await call("reset_session")
        assert "no call is waiting" in await call("get_result", refused=True)

    converse(workspace, talk, "--answer-within", "1", timeout="timeout=120")


def test_a_patch_is_placed_by_its_content_and_else_by_its_line_number():
    assert patched("a\nb\n\nc\n", "@@ -7,2 +7,2 @@\r\n b\r\n\r\n-c\r\n+d") == "a\nb\n\nd\n"
    assert patched("a\na\n", "@@ -0,0 +1 @@\n+z\n@@ -2 +3 @@\n-a\n+b\n") == "z\na\nb\n"
    for patch, cause in ("@@\n-a\n+b", "fits in 2 places"), ("-a\n+b", "no hunk"), ("@@\na", "begins with no space"):
        with pytest.raises(UsageError, match=cause):
            patched("a\na\n", patch)
