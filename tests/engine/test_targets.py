"""One run that compiles for other GPUs; and the portability table and `kernelmill diff`, which read its records."""

import json

import pytest

from kernelmill.cli import main
from support import ADD, ADD_SPEC, IMPORTS, INTERPRETER, Workspace, edited

SPEC = edited(ADD_SPEC, "[float32, bfloat16]", "[float32]", "N: 3000", "N: 32")
CONFIG = ["--config", f"device={INTERPRETER}", "container=off"]

# Its operands take 72 KiB of shared memory, and an MI300X has 64.
GREEDY = f"""{IMPORTS}

@triton.jit
def kernel(x_ptr, out_ptr):
    a = tl.load(x_ptr + tl.arange(0, 128)[:, None] * 256 + tl.arange(0, 256)[None, :]).to(tl.float16)
    b = tl.load(x_ptr + tl.arange(0, 256)[:, None] * 16 + tl.arange(0, 16)[None, :]).to(tl.float16)
    tl.store(out_ptr + tl.arange(0, 128)[:, None] * 16 + tl.arange(0, 16)[None, :], tl.dot(a, b))


def solve(x, y):
    kernel[(1,)](x, y, num_warps=16)
"""
HOPPER = edited(ADD, "x + y", "x - -y", "BLOCK=1024", "BLOCK=1024, num_warps=8") + '\nREQUIRES = "sm_90a"\n'


@pytest.fixture(scope="module")
def compiled(tmp_path_factory):
    workspace = Workspace(tmp_path_factory.mktemp("targets"), INTERPRETER)
    workspace.add("add", SPEC, {"v1": ADD, "v2": HOPPER, "v3": GREEDY}).run("targets=true")
    return workspace


def builds_of(workspace, version):
    (path,) = workspace.root.glob(f"results/*/add/{version}/*/targets.json")
    return {target: build["outcome"] for target, build in json.loads(path.read_text())["builds"].items()}


def test_each_version_is_compiled_for_the_targets_that_it_allows(compiled):
    assert builds_of(compiled, "v1") == dict.fromkeys(
        ["sm_80", "sm_86", "sm_89", "sm_90", "sm_100", "sm_120", "gfx942"], "builds"
    )
    assert [target for target, outcome in builds_of(compiled, "v2").items() if outcome != "not tried"] == ["sm_90"]
    assert (builds_of(compiled, "v3")["sm_90"], builds_of(compiled, "v3")["gfx942"]) == ("builds", "does not fit")
    assert "compiled, not run" in compiled.report("portability.md")
    assert "Hardware limit: 65536" in compiled.report("portability.md")


def test_the_table_joins_other_devices_and_knows_a_changed_file(compiled, tmp_path):
    workspace = compiled.copy_to(tmp_path / "copy")
    summary = json.loads(workspace.report("summary.json"))
    summary["ops"]["add"]["versions"]["v1"]["verdict"] = "crashed"
    summary["ops"]["add"]["versions"]["v2"]["sha256"] = "0"
    for device, text in ("card", json.dumps(summary)), ("cut", "{"):
        (workspace.root / "reports" / device).mkdir()
        (workspace.root / "reports" / device / "summary.json").write_text(text)
    workspace.run()
    table = workspace.report("portability.md")
    assert "| v1 | passed | crashed | unreadable | builds: " in table and "| v2 | passed | changed since |" in table
    assert not workspace.new_work()


def test_the_error_of_a_failed_job_goes_with_the_setting(compiled, tmp_path):
    workspace = compiled.copy_to(tmp_path / "copy")
    (record,) = workspace.root.glob("results/*/add/v1/*/targets.json")
    record.unlink()
    record.with_suffix(".fault").write_text("No space left")
    workspace.run()
    assert not workspace.ops["add"]["error"] and not workspace.new_work()


def test_diff_shows_figures_facts_source_and_compiled_code(compiled, monkeypatch, capsys):
    monkeypatch.chdir(compiled.root)
    monkeypatch.setenv("COLUMNS", "160")
    assert main(["diff", "add", "v1", "v2.py", "--ir", "ttir", *CONFIG]) == 0
    lines = [" ".join(line.split()) for line in capsys.readouterr().out.splitlines()]
    assert "N=32 float32 1.00x the minimum traffic 1.00x the minimum traffic 1.00x" in lines and "warps 4 8" in lines
    assert "11 tl.store(out_ptr + offs, x + y, offs < n) | 11 tl.store(out_ptr + offs, x - -y, offs < n)" in lines
    changed = [line for line in lines[lines.index("+++ v2") + 1 :] if line.startswith(("+", "-"))]
    assert any("arith.addf" in line for line in changed) and not any("tt.load" in line for line in changed)


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        (["add", "v1", "v9"], 'no version "v9"; it has v1, v2, v3'),
        (["add", "v1", "v2", "--workload", "2"], "workloads 1 to 1"),
        (["add", "v1", "v3", "--ir", "ptx"], "no PTX of v3 on workload 1: it is "),
        (["sub", "v1", "v2"], "there is no specs/sub"),
    ],
)
def test_diff_says_what_it_cannot_show(compiled, monkeypatch, capsys, words, cause):
    monkeypatch.chdir(compiled.root)
    assert main(["diff", *words, *CONFIG]) == 2 and cause in capsys.readouterr().err
