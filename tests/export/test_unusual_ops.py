"""Exports of ops that keep state, read values or draw random numbers, and of those that lose their winner."""

import contextlib
import json
import shutil

import pytest

from export.made_up import PLATFORM, make_up, run_without_kernelmill, selected
from kernelmill.authoring.workbench import Workbench
from kernelmill.cli import main
from kernelmill.export.destination import write_package
from kernelmill.export.package import Package
from kernelmill.workspace.plan import plan_workspace
from library.harnesses import SPECS
from support import ADD, ADD_SPEC, INTERPRETER, KEEPS_SCRATCH, WRONG, Workspace, edited

APPEND = """\
op: append
inputs:
  cache: {shape: [S, D]}
  new: {shape: [T, D]}
  slots: {shape: [T], values: {index: S}}
mutates: [cache]
dtypes: [float32]
workloads: [{S: 64, T: 8, D: 16}]
"""
APPEND_REFERENCE = """\
def reference(cache, new, slots):
    for row, slot in zip(new, slots.tolist()):
        cache[slot] = row
    return new.repeat(1, 2), cache.sum(1).half()
"""
NOISE = """\
op: noise
inputs:
  x: {shape: [N]}
  y: {shape: [N]}
  seed: {int: [0, 1000000]}
dtypes: [float32]
workloads: [{N: 64}]
"""
NOISE_REFERENCE = """\
import torch

def reference(x, y, seed):
    torch.manual_seed(seed)
    return torch.nn.functional.dropout(x * y)

def check(inputs, output, rerun):
    return None
"""
KEYS = """\
op: keys
inputs:
  x: {shape: [M, N], layout: rows}
  y: {shape: [M, N], layout: rows}
  lengths: {shape: [M], dtype: int32, values: {range: [1, N]}}
  target: {shape: [M], values: {index: N, also: [-100]}}
  gain: {float: [1.0e-3, 10]}
  bias: {shape: [N], optional: true}
mutates: [x]
dtypes: [float32]
workloads: [{M: 8, N: 64}]
"""
KEYS_REFERENCE = """\
def reference(x, y, lengths, target, gain, bias):
    return (lengths + target).to(x.dtype) * gain, x.mul_(gain).add_(y if bias is None else y + bias)
"""
SCALED = edited(ADD_SPEC, "dtypes", "  factors: {value: [2, 3]}\ndtypes").replace("reference: torch.add\n", "")
SCALED_REFERENCE = "def reference(x, y, factors):\n    return x * factors[0] + y * factors[1]\n"
CONFIG = [f"device={INTERPRETER}", "container=off"]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    workspace = Workspace(tmp_path_factory.mktemp("unusual"), INTERPRETER)
    workspace.add("append", APPEND, {"v1": ADD}, APPEND_REFERENCE).add("noise", NOISE, {"v1": ADD}, NOISE_REFERENCE)
    workspace.add("add", edited(ADD_SPEC, "3000", "16777216"), {"v1": KEEPS_SCRATCH})
    workspace.add("keys", KEYS, {"v1": ADD}, KEYS_REFERENCE)
    workspace.add("scaled", SCALED, {"v1": ADD}, SCALED_REFERENCE)
    for op in "sum", "softmax", "rms_norm", "matmul":
        shutil.copytree(SPECS / op, workspace.root / "specs" / op)
    with contextlib.chdir(workspace.root):
        plan = plan_workspace("card", "key")
        for op in plan.ops:
            make_up(plan, op, returns=1 + (op in ("append", "keys")), scratch=["float32[1]"] * (op == "add"))
        ops = selected(plan)
        write_package(workspace.root, Package("winners", ops, PLATFORM).files())
    return workspace.root


def test_a_reference_that_reads_values_compiles_and_a_seeded_one_keeps_its_seed(folder):
    script = """
        import torch, winners
        from torch.utils.checkpoint import checkpoint
        append = torch.compile(winners.append, fullgraph=True, dynamic=True, backend="aot_eager")
        for size in range(3, 14):  # more sizes than it would compile for
            cache, new = torch.zeros(size + 20, size), torch.ones(2, size)
            doubled, sums = append(cache, new, torch.tensor([1, 4]))
            assert doubled.shape == (2, 2 * size) and sums.dtype == torch.float16
            assert cache.sum(1).nonzero().flatten().tolist() == sums.nonzero().flatten().tolist() == [1, 4]

        def noise(x):
            return winners.noise(x, torch.full([256], 3.0), 5)
        wanted = noise(torch.ones(256))
        assert "torch" in winners.explain(winners.noise, wanted, wanted, 5) and wanted.unique().tolist() == [0, 6]
        # This backend, like Inductor, draws random numbers of its own for whatever it can see.
        compiled = torch.compile(noise, fullgraph=True, backend="aot_eager")
        for way in noise, compiled, lambda x: checkpoint(noise, x, use_reentrant=True):
            x = torch.ones(256, requires_grad=True)
            found = way(x)
            found.sum().backward()
            assert found.equal(wanted) and x.grad.equal(wanted)
    """
    run_without_kernelmill(folder, script)


def test_a_tuple_stands_for_a_list_of_the_spec(folder):
    script = """
        import torch, winners
        winners.use("kernels")
        x = torch.ones(8)
        assert [winners.explain(winners.scaled, x, x, factors) for factors in ((2, 3), [2, 3])] == ["v1", "v1"]
    """
    run_without_kernelmill(folder, script)


def test_ranges_rows_and_optional_inputs_are_honoured_and_a_changed_input_is_returned_itself(folder):
    script = """
        import pytest, torch, winners, winners._ops.keys.v1 as kernel
        from winners._ops.keys.reference import reference
        seen = []
        kernel.solve = lambda *given: seen.append(given) or reference(*given)
        lengths, target = torch.tensor([1, 8, 3], dtype=torch.int32), torch.tensor([0, -100, 7])

        def call(op, gain, *bias, lengths=lengths, target=target, parts=lambda fused: (fused[:, 8:16], fused[:, :8])):
            fused = torch.randn(3, 24)
            copy = fused.clone()
            x, y = parts(fused)
            new, same = op(x, y, lengths, target, gain, *bias)
            wanted, _ = reference(*parts(copy), lengths, target, gain, *(bias or [None]))
            assert same is x and fused.allclose(copy, atol=1e-5) and new.allclose(wanted)
            return x

        outside = [
            (11.0, {}),
            (1.0, {"parts": lambda fused: (fused[:, 8::2], fused[:, :8])}),
            (1.0, {"parts": lambda fused: (fused[:, :8], fused[:, :8])}),
        ]
        for gain, more in outside:
            call(winners.keys, gain, **more)
        winners.use("kernels")
        for gain, more in outside:
            with pytest.raises(ValueError, match="has no kernel"):
                call(winners.keys, gain, **more)
        for gain in 1e-3, 0.123, 2:
            assert call(winners.keys, gain).data_ptr() == seen[-1][0].data_ptr()
            assert seen[-1][4:] == (gain, None) and type(seen[-1][4]) is float
        for bad in {"lengths": lengths - 1}, {"lengths": lengths + 1}, {"target": target - 1}:
            with pytest.raises(IndexError, match="out of bounds"):
                call(winners.keys, 1.0, **bad)

        compiled = torch.compile(winners.keys, fullgraph=True, backend="aot_eager")
        for bias in [], [torch.randn(8)]:
            for step in range(1, 12):  # more values than it would compile for
                call(compiled, step / 7, *bias)
                assert seen[-1][4] == step / 7
    """
    run_without_kernelmill(folder, script, TRITON_INTERPRET="1")


def test_calls_of_a_kernel_that_keeps_scratch_do_not_overlap_between_threads(folder):
    script = """
        import time, torch, winners, winners._ops.add.v1 as kernel
        from concurrent.futures import ThreadPoolExecutor
        winners.use("kernels")
        shared = torch.zeros(8)
        def solve(x, y):  # Triton's interpreter takes no threads
            torch.add(x, y, out=shared)
            time.sleep(0.01)
            return shared.clone()
        kernel.solve = solve
        inputs = [torch.full([8], float(value)) for value in range(8)]
        found = ThreadPoolExecutor(4).map(lambda x: winners.add(x, x), inputs)
        assert all(total.equal(2 * x) for total, x in zip(found, inputs))
    """
    run_without_kernelmill(folder, script)


@pytest.mark.gpu
def test_ops_are_right_on_four_streams_at_once(folder):
    script = """
        import torch, winners
        winners.use("kernels")
        def normal(*shape):
            return torch.randn(shape, device="cuda", dtype=torch.bfloat16)
        calls = {
            "add": lambda: (normal(2**24).float(), normal(2**24).float()),
            "sum": lambda: (normal(16384, 256), 0),
            "softmax": lambda: (normal(1024, 4096), -1),
            "rms_norm": lambda: (normal(1024, 4096), normal(4096), 1e-6),
            "matmul": lambda: (normal(16, 4096), normal(4096, 4096)),
        }
        streams = [torch.cuda.Stream() for _ in range(4)]
        for name, draw in calls.items():
            op, right = getattr(winners, name), 0
            for _ in range(150):
                inputs = [draw() for _ in streams]
                wanted, found = [op(*given) for given in inputs], []
                torch.cuda._sleep(4 * 10**6)  # all four start when this ends
                for stream, given in zip(streams, inputs):
                    stream.wait_stream(torch.cuda.default_stream())
                for stream, given in zip(streams, inputs):
                    with torch.cuda.stream(stream):
                        found.append(op(*given))
                torch.cuda.synchronize()
                right += all(map(torch.equal, found, wanted))
            print(name, winners.explain(op, *inputs[0]), right)
    """
    print(printed := run_without_kernelmill(folder, script))
    assert [line.split()[-1] for line in printed.splitlines()] == ["150"] * 5


def test_a_function_whose_op_has_lost_its_winner_or_its_spec_stays_and_runs_torch(workspace, monkeypatch, capfd):
    monkeypatch.chdir(workspace.add("add", ADD_SPEC, {"v1": ADD}).add("gone", ADD_SPEC, {"v1": ADD}).root)
    plan = Workbench(CONFIG).plan()
    for op in plan.ops:
        make_up(plan, op)
    ops = selected(plan)
    write_package(workspace.root / "winners", Package("winners", ops, PLATFORM).files())
    workspace.add("add", ADD_SPEC, {"v1": WRONG})
    shutil.rmtree(workspace.root / "specs/gone")

    assert main(["export", "winners", "--config", *CONFIG]) == 0
    assert "winners.add stays in the package, but runs torch: it is at `evaluation`" in capfd.readouterr().out
    assert main(["export", "winners", "--json", "--config", *CONFIG, "ops=add"]) == 0
    assert json.loads(capfd.readouterr().out)["runs_torch"]["gone"] == "it is not in specs/"
    assert not list(workspace.root.glob("winners/**/v1.py"))
    script = """
        import torch, winners
        winners.use("kernels")
        x = torch.ones(8)
        print(winners.add(x, x).sum().item(), torch.ops.winners.gone(x, x).sum().item(), end=" ")
        print(winners.explain(winners.add, x, x))
    """
    assert run_without_kernelmill(workspace.root / "winners", script).startswith(
        "16.0 16.0 torch: the op had no winner"
    )
