"""Versions that live in the user's package, and helpers that live in the workspace."""

import json
import os
import subprocess
import tomllib

from export.made_up import run_without_kernelmill
from support import ADD, ADD_SPEC, IMPORTS, edited

SPEC = edited(ADD_SPEC, "[float32, bfloat16]", "[float32]", "3000", "8")
ENTRY = "versions:\n  - {name: ours, entry: 'our_package.sums:solve', note: as shipped}\n"


def test_an_entry_and_helpers_are_judged_where_they_live_and_exported(workspace, tmp_path, monkeypatch):
    site = tmp_path / "site"
    (site / "our_package").mkdir(parents=True)
    (site / "our_package/__init__.py").touch()
    (site / "our_package/sums.py").write_text(ADD)
    (site / "our_package-1.2.dist-info").mkdir()
    (site / "our_package-1.2.dist-info/METADATA").write_text("Metadata-Version: 2.1\nName: our-package\nVersion: 1.2\n")
    (site / "our_package-1.2.dist-info/RECORD").write_text("our_package/__init__.py,,\nour_package/sums.py,,\n")
    monkeypatch.setenv("PYTHONPATH", str(site), prepend=os.pathsep)
    (workspace.root / "common").mkdir()
    (workspace.root / "common/maths.py").write_text(f"{IMPORTS}\n@triton.jit\ndef plus(x, y):\n    return x + y\n")
    launcher = "from common.maths import (\n    plus,\n)\n" + edited(ADD, "x + y", "plus(x, y)")
    others = {"v2": edited(ADD, "x + y", "x - y"), "v3": edited(ADD, "x + y", "x * y")}
    workspace.add("add", SPEC + ENTRY, others)
    helped = {"_launch": launcher, "v1": "import math, _launch\n\nsolve = _launch.solve\n"}
    workspace.add("helped", SPEC, helped | others).run("strict=true")
    assert (workspace.ops["add"]["best"], workspace.ops["add"]["versions"]["ours"]["note"]) == ("ours", "as shipped")
    check = subprocess.run(workspace.kernelmill("check", "specs/add/ours"), cwd=workspace.root, capture_output=True)
    assert check.stdout.startswith(b"add ours: passed"), check.stderr

    done = subprocess.run(workspace.kernelmill("export", "winners", "--json"), cwd=workspace.root, capture_output=True)
    assert done.returncode == 0 and list(json.loads(done.stdout)["ops"]) == ["add", "helped"], done.stdout + done.stderr
    project = tomllib.loads((workspace.root / "winners/pyproject.toml").read_text())["project"]
    assert "our-package==1.2" in project["dependencies"] and not list(workspace.root.glob("winners/**/sums.py"))
    script = """
        import torch, winners
        winners.use("kernels")
        print(winners.helped(torch.ones(8), torch.ones(8)).sum().item(), {"_launch", "common"} & set(sys.modules))
    """
    assert run_without_kernelmill(workspace.root / "winners", script, TRITON_INTERPRET="1") == "16.0 set()\n"

    copy = workspace.copy_to(tmp_path / "a copy")
    (copy.root / "common/maths.py").write_text(f"{IMPORTS}\n@triton.jit\ndef plus(x, y):\n    return x\n")
    assert copy.check("helped", "v1")["verdict"] == "wrong"
