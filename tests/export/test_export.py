"""The command, on records that are made up. The exported code is really judged."""

import contextlib
import importlib
import json
import subprocess
import sys

import pytest
import torch
from torch.autograd import forward_ad

from export.made_up import make_up, run_without_kernelmill
from kernelmill.authoring.workbench import Workbench
from kernelmill.bundle import module_command
from kernelmill.cli import main
from kernelmill.errors import UsageError
from kernelmill.export.destination import write_package
from kernelmill.export.runtime.regions import Leaf, Regions, Split
from support import ADD, ADD_SPEC, INTERPRETER, THREE_ADDS, WRONG, Workspace, edited

CONFIG = [f"device={INTERPRETER}", "container=off"]
SPEC = (
    edited(ADD_SPEC, "[float32, bfloat16]", "[float32, float16]", "N: 3000", "N: 8") + "  - {N: 128}\n  - {N: 2048}\n"
)
TUNABLE = edited(ADD, "def solve(x, y):", 'CONFIGS = [{"a": 1}, {"a": 2}]\n\n\ndef solve(x, y, config=None):')
TIMES = {"eager": [1, 9, 9], "v1": [2, 2, 3], "v2": [3, 3, 2], "v3": [4, 4, 4], "cuda": [1, 1, 1]}

# It changes its input and returns it. Python takes neither its name nor that of its scalar.
IN_PLACE = """\
op: add-in.place
inputs:
  x: {shape: [2*N]}
  y: {shape: [2*N], layout: contiguous}
  lambda: {choice: [1, 2], keyword: true}
mutates: [x]
dtypes: [float32]
where: [N > 1]
workloads: [{N: 64}]
"""
IN_PLACE_REFERENCE = 'def reference(x, y, **named):\n    return x.add_(y, alpha=named["lambda"])\n'
IN_PLACE_KERNEL = edited(ADD, "def solve", "def add") + (
    '\n\ndef solve(x, y, **named):\n    return x.copy_(add(x, y if named["lambda"] == 1 else add(y, y)))\n'
)


@pytest.fixture(scope="module")
def exported(tmp_path_factory):
    workspace = Workspace(tmp_path_factory.mktemp("export"), INTERPRETER)
    workspace.add("add", SPEC, THREE_ADDS | {"v2": TUNABLE, "cuda": f"{ADD}\nSOURCE = '__global__ void add();'"})
    workspace.add("add-in.place", IN_PLACE, {"v1": IN_PLACE_KERNEL}, IN_PLACE_REFERENCE)
    workspace.add("alone", ADD_SPEC, {"v1": ADD}).add("spoilt", ADD_SPEC, {"v1": WRONG}).add("unfinished", ADD_SPEC)
    with contextlib.chdir(workspace.root):
        plan = Workbench(CONFIG).plan()
        make_up(plan, "add", TIMES, {"v2": {2: 1}}, throttled="v3")
        make_up(plan, "add-in.place")
        make_up(plan, "alone", missing="needs 2 more")
        make_up(plan, "spoilt", throttled="v1")
    command = [
        *module_command(sys.executable, "kernelmill.__main__"),
        "export",
        "my-ops",
        "--json",
        "--config",
        *CONFIG,
    ]
    done = subprocess.run(command, cwd=workspace.root, capture_output=True, text=True)
    assert done.returncode == 3, done.stdout + done.stderr
    return workspace.root / "my-ops", json.loads(done.stdout)


@pytest.fixture(scope="module")
def ops(exported):
    """With the CPU taken for the right GPU, and as if it had been timed."""
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(exported[0])
        package = importlib.import_module("my_ops")
        patch.setattr(package._runtime.choice.Chooser, "_check_device", lambda *_: None)
        assert "exported without a GPU" in package.explain(package.add, torch.ones(8), torch.ones(8))
        small = Split("N", 32, Leaf(), Leaf(1, {"dtype": ["float32"]}))
        package._ops.add._OPERATOR.regions[False, False] = Regions(Split("N", 512, small, Leaf(2)))
        package._ops.add_in_place._OPERATOR.regions[False, False] = Regions(Leaf(0))
        package.use("fastest")
        yield package


def test_code_that_fails_its_judging_is_left_out_like_an_unfinished_op(exported):
    folder, told = exported
    assert told["ops"] == {"add": "add", "add-in.place": "add_in_place"}
    assert told["left_out"]["spoilt"].startswith("its exported code is wrong")
    assert told["left_out"]["unfinished"].startswith("it is at `start`")
    assert sorted(path.name for path in folder.glob("my_ops/_ops/*/*.py") if path.parent.name == "add") == [
        "__init__.py",
        "v1.py",
        "v2.py",
    ]
    assert not list(folder.glob("**/spoilt"))


def test_one_right_version_is_exported_on_request(exported, monkeypatch, capfd):
    assert exported[1]["left_out"]["alone"].endswith("--unfinished exports it anyway")
    monkeypatch.chdir(exported[0].parent)
    assert main(["export", "one", "--unfinished", "--config", *CONFIG, "ops=alone"]) == 0
    assert "one.alone(x, y)" in capfd.readouterr().out
    assert main(["export", "one", "--name", "two", "--unfinished", "--config", *CONFIG, "ops=alone"]) == 2
    assert "holds the package one: give --name one" in capfd.readouterr().err
    (judged,) = exported[0].parent.glob("results/*/_export/ops/alone/validate/*/validate.json")
    assert json.loads(judged.read_text())["outcome"] == "passed"


def test_an_exported_op_is_named_if_even_a_losers_time_is_noisy(exported):
    assert exported[1]["in_doubt"] == ["add"]


@pytest.mark.parametrize(
    ("x", "y", "runs"),
    [
        (torch.ones(31), None, "torch: no kernel was reliably faster"),
        (torch.ones(33), None, "v1"),
        (torch.ones(2048)[::2], None, "v2 with {'a': 2}"),
        (torch.ones(2049), None, "torch: an input is larger than the largest that was judged"),
        (torch.ones(0), None, "torch: N = 0 is outside the spec's limits"),
        (torch.ones(64), torch.ones(1), "torch: N = 1 is outside the spec's limits, or does not agree"),
        (torch.ones(8, 8), None, "v1"),
        (torch.ones(8, 8), torch.ones(8), "torch: x has the shape [8, 8], not [N]"),
        (torch.ones(64).half(), None, "torch: no call of about this size was timed with dtype = float16"),
        (torch.ones(64).double(), None, "torch: float64 is not one of"),
        (torch.ones(64), torch.ones(64).half(), "torch: y is float16, not float32"),
        (torch.ones(64), 2.0, "torch: an argument has another type"),
        (torch.ones(64, requires_grad=True), None, "torch: gradients are needed"),
    ],
)
def test_a_call_runs_what_won_in_its_region_or_torch(ops, x, y, runs):
    y = x if y is None else y
    assert ops.explain(ops.add, x, y).startswith(runs)
    if runs.startswith("torch"):
        torch.testing.assert_close(ops.add(x, y), x + y)


@pytest.mark.parametrize("y", [2.0, torch.ones(1)])
def test_where_kernels_are_demanded_a_call_outside_the_spec_raises(ops, request, y):
    request.addfinalizer(lambda: ops.use("fastest"))
    ops.use("kernels")
    with pytest.raises(ValueError, match="add has no kernel for this call"):
        ops.add(torch.ones(64), y)


def test_gradients_and_tangents_are_torchs(ops):
    x = torch.ones(64, requires_grad=True)
    torch.ops.my_ops.add(x, x).sum().backward()
    assert x.grad.unique() == 2
    with forward_ad.dual_level():
        dual = forward_ad.make_dual(x.detach(), x.detach())
        assert forward_ad.unpack_dual(ops.add(dual, dual)).tangent.unique() == 2
    with torch.autocast("cpu"):
        assert ops.explain(ops.add, x.detach(), x.detach()) == "v1"  # it does nothing to a sum


def test_an_op_that_changes_its_input_keeps_to_its_relations_and_layouts(ops):
    def runs(x, y, **named):
        return ops.explain(ops.add_in_place, x, y, lambda_=named.get("alpha", 2))

    x, y = torch.ones(2, 64)
    assert runs(x, y) == "v1"  # two rows of one tensor
    assert "overlaps" in runs(x[:32], x[16:48]) and "lambda = 3" in runs(x.clone(), y, alpha=3)
    assert "2*N = 63" in runs(torch.ones(63), y[:63]) and "N > 1" in runs(torch.ones(2), y[:2])
    assert "not dense" in runs(torch.ones(32), y[::2]) and "16 bytes" in runs(torch.ones(62), y[1:63])


def test_autograd_notices_an_input_that_a_kernel_has_changed(ops, monkeypatch):
    kernel = importlib.import_module("my_ops._ops.add_in_place.v1")
    monkeypatch.setattr(kernel, "solve", lambda x, y, **_: x.data.add_(y))  # like a kernel, it bumps no version
    weight, x = torch.ones(8, requires_grad=True), torch.ones(8)
    product = weight * x
    ops.add_in_place(x, torch.ones(8), lambda_=1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        product.sum().backward()


@pytest.mark.installs
def test_it_installs_and_works_alone_also_under_torch_compile(exported, tmp_path):
    install = [sys.executable, "-m", "pip", "install", "--no-deps", "--no-build-isolation", "--target", tmp_path]
    subprocess.run([*install, exported[0]], check=True, capture_output=True)
    script = """
        sys.modules["triton"] = None  # as on a Mac
        import torch, my_ops

        def model(x, y):
            total = my_ops.add_in_place(x, y, lambda_=2)  # x itself, as from the reference
            return my_ops.add(total.add_(1), x)

        x, y = torch.ones(64), torch.ones(64)
        print(model(x, y).unique().item(), x.unique().item(), my_ops.explain(my_ops.add, x, y))
        del sys.modules["triton"]
        compiled = torch.compile(model, fullgraph=True, dynamic=True, backend="aot_eager")
        print(compiled(x, y).unique().item(), x.unique().item())
    """
    assert run_without_kernelmill(tmp_path, script) == "8.0 4.0 torch: cpu is not an NVIDIA GPU\n14.0 7.0\n"


def test_an_export_replaces_an_earlier_one_and_nothing_else(tmp_path):
    (tmp_path / "notes.txt").write_text("mine")
    write_package(tmp_path, {"p/old/a.py": b"1", "README.md": b"1"})
    write_package(tmp_path, {"p/b.py": b"2", "README.md": b"2"})
    assert sorted(path.name for path in tmp_path.rglob("[!.]*")) == ["README.md", "b.py", "notes.txt", "p"]
    with pytest.raises(UsageError, match=r"notes\.txt was not written by an export"):
        write_package(tmp_path, {"notes.txt": b""})
    (tmp_path / "p" / "b.py").write_text("edited")
    with pytest.raises(UsageError, match=r"b\.py has been edited"):
        write_package(tmp_path, {"README.md": b"3"})
    assert (tmp_path / "README.md").read_text() == "2"


def test_hugging_faces_kernels_loads_its_format(exported, monkeypatch):
    monkeypatch.chdir(exported[0].parent)
    for op in "add", "add-in.place":
        assert main(["export", "hub", "--name", "my_ops", "--format", "kernels", "--config", *CONFIG, f"ops={op}"]) == 0
    script = """
    import kernels, pathlib, torch
    ops = kernels.get_local_kernel(pathlib.Path("hub"))
    ops.use("kernels")
    x = torch.randn(128)
    assert ops.add(x, x).equal(2 * x) and ops.stats()["add"]["kernel"] == 1 and len(ops.stats()) == 2
    """
    run_without_kernelmill("nowhere", script, TRITON_INTERPRET="1")
