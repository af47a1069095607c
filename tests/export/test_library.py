"""The library's ops, exported from records that are made up, in a process without kernelmill."""

import contextlib
import shutil

import pytest
import torch

from export.made_up import PLATFORM, make_up, run_without_kernelmill
from kernelmill.export.destination import write_package
from kernelmill.export.package import Package
from kernelmill.export.selection import select_from
from kernelmill.judge.cases import small_case
from kernelmill.judge.layouts import DENSE, place
from kernelmill.reporting.gather import gather
from kernelmill.workspace.plan import plan_workspace
from library.rigs import SPECS, rig_of
from support import CHECKOUT

CHECK = """
    import functools, torch, winners
    device = sys.argv[2]
    for name, (inputs, wanted) in torch.load(sys.argv[1]).items():
        op, state = getattr(winners, name), torch.get_rng_state()
        inputs = {name: x.to(device) if torch.is_tensor(x) else x for name, x in inputs.items()}
        runs, found = winners.explain(op, **inputs), op(**inputs)
        print(name, runs, flush=True)
        same = functools.partial(torch.testing.assert_close, equal_nan=True, check_device=False)
        if device == "cpu":
            same(found, wanted)
        elif name != "dropout":
            # This is torch in a half dtype. The judge, with its oracle, is the one to say whether a kernel is right.
            largest = max(float(x.abs().max()) for x in (wanted if isinstance(wanted, tuple) else [wanted]))
            same(found, wanted, rtol=0, atol=0.03 * largest)
        torch.compiler.reset()
        same(torch.compile(op, fullgraph=True, backend="aot_eager" if device == "cpu" else "inductor")(**inputs), found)
        assert torch.equal(state, torch.get_rng_state())
        if device == "cuda" and not runs.startswith("torch"):
            graph = torch.cuda.CUDAGraph()
            with torch.cuda.graph(graph):
                replayed = op(**inputs)
            graph.replay()
            same(replayed, found)
    dropout = torch.compile(winners.dropout, fullgraph=True, backend="eager")
    for seed in range(12):  # more than torch.compile would compile for
        same(dropout(torch.ones(64), 0.5, seed), winners.dropout(torch.ones(64), 0.5, seed))
"""


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    root = tmp_path_factory.mktemp("library")
    shutil.copytree(SPECS, root / "specs")
    with contextlib.chdir(root):
        plan, calls = plan_workspace("card", "key"), {}
        for op in plan.ops:
            rig = rig_of(op)
            case = small_case(rig.spec, rig.device.budget).model_copy(
                update={"dtype": rig.spec.workload_cases[0].dtype}
            )
            inputs = rig.reference.inputs(case)
            for name, tensor in rig.spec.tensors.items():  # conv2d wants its channels last
                strides = place(tensor, list(inputs[name].shape), DENSE).strides
                inputs[name] = inputs[name].new_empty_strided(inputs[name].shape, strides).copy_(inputs[name])
            wanted = rig.reference.returned(inputs)
            calls[op] = inputs, tuple(wanted) if wanted[1:] else wanted[0]
            make_up(plan, op, returns=len(wanted))
        ops = {name: select_from(gather(op)) for name, op in plan.ops.items()}
        write_package(root, Package("winners", ops, PLATFORM).files())
    torch.save(calls, root / "calls.pt")
    return root


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_every_op_matches_torch_also_when_compiled(folder, device):
    lines = run_without_kernelmill(folder, CHECK, folder / "calls.pt", device).splitlines()
    assert [line.split()[0] for line in lines] == sorted(path.name for path in SPECS.iterdir())
    if device == "cpu" or torch.cuda.get_device_capability() == (9, 0):
        assert {"torch:" in line for line in lines} == {device == "cpu"}


def test_the_llama_block_is_right(folder):
    script = "import runpy\nsys.argv.pop(0)\nrunpy.run_path(sys.argv[0], run_name='__main__')"
    sizes = ["--tokens=48", "--heads=2", "--kv-heads=1", "--head=64", "--hidden=96"]
    example = CHECKOUT / "examples" / "llama_block.py"
    printed = run_without_kernelmill(folder, script, example, "winners", "--check-only", *sizes)
    assert "attention [1, 2, 48, 64] [1, 2, 48, 64]: " in printed and "Relative error" in printed


def test_the_readme_names_the_workloads_as_the_specs_do(folder):
    assert "...=1 " not in (folder / "README.md").read_text()
