import json
import subprocess
import sys
from collections import Counter

import pytest
import torch

from kernelmill.capture.command import record
from kernelmill.capture.inside.costs import Costs
from kernelmill.cli import main
from kernelmill.spec.editing import with_workloads
from kernelmill.spec.loader import load_spec
from support import CHECKOUT

MODEL = """
import math, torch, torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

class Scaled(nn.Module):
    def __init__(self, offset):
        super().__init__()
        self.gain, self.offset = nn.Parameter(torch.ones(64)), offset
    def forward(self, x, eps=1e-4):
        return (self.offset + self.gain) * x / (x.square().mean(-1, keepdim=True) + eps).sqrt()

class GemmaLike(Scaled):
    pass

class Branching(nn.Module):
    def forward(self, x):
        return x.sin().exp().log1p().cos() if x.sum() > -1e9 else x

torch.manual_seed(0)
model = nn.Sequential(nn.Linear(32, 64), Scaled(0), GemmaLike(1.0), GemmaLike(2.0), Branching())
for rows in 8, 8, 3:
    loss = checkpoint(model, torch.randn(rows, 50, 32), use_reentrant=False).softmax(-1).square().sum()
    loss.backward()
with torch.inference_mode():
    F.linear(torch.randn(7, 32), model[0].weight)
print(loss.item(), model[1].gain.grad.sum().item(), torch.rand(()).item())
"""


@pytest.fixture
def capture(tmp_path, monkeypatch, capfd):
    def run(*command, status=0):
        assert main(["capture", "--json", "--", sys.executable, *map(str, command)]) == status
        printed = capfd.readouterr()
        return json.loads(printed.out), printed.err

    monkeypatch.chdir(tmp_path)
    return run


def test_a_llama_brings_its_ops_with_their_versions_shapes_and_layouts(capture, tmp_path):
    found, _ = capture(CHECKOUT / "examples/train.py", "llama", "--small", "--steps", 2)
    assert set(found["added"]) == {"attention", "linear_cross_entropy", "matmul", "rms_norm", "rotary", "swiglu"}
    assert set(found["swapped"]) == {"linear_cross_entropy", "rms_norm", "rotary", "swiglu"}
    (norm,) = (row for row in found["rows"] if row["op"] == "rms_norm")
    assert norm["calls"] == 6 and norm["backward"] > norm["forward"] > 0 and norm["saving"] > norm["share"] / 2
    assert sum(row["share"] for row in found["rows"]) == pytest.approx(1)
    for op in found["added"]:
        ours, theirs = ({path.name for path in (home / "specs" / op).glob("*.py")} for home in (tmp_path, CHECKOUT))
        assert ours == theirs
    assert load_spec(tmp_path / "specs/rms_norm").workload_cases[-1].sizes == {"M": 512, "N": 128, "eps": 1e-6}
    assert load_spec(tmp_path / "specs/matmul").workload_cases[-1].layouts == {"b": "transposed"}


def test_a_gated_mlp_in_16_bits_also_brings_the_op_that_makes_its_projections(capture, tmp_path):
    (script := tmp_path / "model.py").write_text(
        "import torch\n"
        "class MLP(torch.nn.Module):\n"
        "    def forward(self, x): return self.c(self.b(x) * torch.nn.functional.silu(self.a(x)))\n"
        "mlp = MLP()\n"
        "mlp.a, mlp.b, mlp.c = (torch.nn.Linear(*sizes, bias=False) for sizes in [(8, 24), (8, 24), (24, 8)])\n"
        "with torch.autocast('cpu'):\n"
        "    mlp(torch.ones(2, 150, 8)).sum().backward()\n"
    )
    found, _ = capture(script)
    assert [row["calls"] for row in found["rows"] if row["kind"] == "op"] == [1, 1, 1]
    assert set(found["added"]) == {"linear_swiglu", "swiglu", "matmul"}
    assert load_spec(tmp_path / "specs/linear_swiglu").workload_cases[-1].sizes == {"M": 300, "K": 8, "N": 24}


@pytest.mark.slow
def test_a_loss_is_not_fused_with_a_head_whose_logits_are_capped(capture, tmp_path):
    (script := tmp_path / "model.py").write_text(
        "import torch, transformers\n"
        "sizes = dict(hidden_size=32, intermediate_size=32, num_hidden_layers=1, head_dim=16, vocab_size=999)\n"
        "model, words = transformers.Gemma2ForCausalLM(transformers.Gemma2Config(**sizes)), torch.ones(2, 8).long()\n"
        "model(words, labels=words).loss.backward()\n"
    )
    found, _ = capture(script)
    assert "linear_cross_entropy" not in found["added"]
    assert "a head whose logits change before the loss" in [row["op"] for row in found["rows"]]


def test_modules_are_known_by_what_they_compute_and_edits_stay(capture, tmp_path, capfd):
    (script := tmp_path / "model.py").write_text(MODEL)
    (folder := tmp_path / "specs/rms_norm").mkdir(parents=True)
    (folder / "reference.py").write_text((CHECKOUT / "specs/rms_norm/reference.py").read_text())
    mine = (CHECKOUT / "specs/rms_norm/spec.yaml").read_text().partition("versions:")[0] + "# mine\n"
    (folder / "spec.yaml").write_text(mine)

    found, printed = capture(script)
    exec(MODEL, {})
    assert capfd.readouterr().out in printed  # the script computes and draws what it would have
    calls = [(row["op"], row["shapes"], row["calls"]) for row in found["rows"]]
    assert ("rms_norm", {"x": [8, 50, 64], "weight": [64]}, 2) in calls
    assert ("matmul", {"a": [7, 32], "b": [32, 64]}, 1) in calls
    assert found["written"] == ["gemma_like", "gemma_like_2"] and set(found["added"]) == {"matmul", "softmax"}
    assert found["notes"] == ["Branching got no spec: its forward branches on its input, or cannot be traced."]
    edited = (folder / "spec.yaml").read_text().splitlines(keepends=True)
    assert "".join(line for line in edited if "eps: 0.0001" not in line) == mine and not list(folder.glob("v*.py"))
    often, once = load_spec(folder).workloads[-2:]
    assert (often.named["M"], once.named["M"]) == (400, 150) and often.weight > 4 * once.weight
    written = load_spec(tmp_path / "specs/gemma_like")
    assert written.gradients == ["x", "gain"] and len(written.workloads) == 2

    before = {path: path.read_bytes() for path in tmp_path.glob("specs/*/*")}
    found, _ = capture(script)
    assert before == {path: path.read_bytes() for path in tmp_path.glob("specs/*/*")}
    assert ("op", "gemma_like") in [(row["kind"], row["op"]) for row in found["rows"]]


def test_a_script_gives_the_same_results_however_it_uses_torch(tmp_path, monkeypatch, capfd):
    monkeypatch.chdir(tmp_path)
    command = [sys.executable, str(CHECKOUT / "tests/capture/unusual_script.py")]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as plain:
        units = record(command)
        assert capfd.readouterr().out == plain.communicate()[0]
    calls = Counter()
    for unit in (unit for unit in units if unit.kind == "op" and "x" in unit.tensors):
        calls[unit.name, unit.tensors["x"].shape[0]] += unit.calls
    assert calls["rms_norm", 2] == 1  # recognised within torch.func's transforms
    assert calls["layer_norm", 3] == 2  # not compiled
    assert calls["layer_norm", 10] == 3  # once before the fork, and twice in the child
    assert calls["layer_norm", 12] == 24  # from four threads
    assert calls["dropout", 9] == 2 and {unit.values["p"].value for unit in units if unit.name == "dropout"} == {0.25}
    assert calls["dropout", 11] == 1 and "swiglu" in {unit.name for unit in units}  # it is no part of the activation


@pytest.mark.parametrize(("code", "cause"), [("exit(4)", "ended with status 4"), ("pass", "called no module or op")])
def test_a_script_that_fails_or_computes_nothing_changes_nothing(capture, tmp_path, code, cause):
    assert cause in capture("-c", code, status=2)[0]["error"] and not list(tmp_path.iterdir())


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize(
    ("before", "after"),
    [
        ("workloads: [{N: 1}] # é\n", "workloads: [{N: 1}, {N: 2}] # é\n"),
        ("workloads:\n- {N: 1} # a-b", "workloads:\n- {N: 1} # a-b\n- {N: 2}"),
        (
            "workloads:\r\n    - N:\r\n      - 1\r\n# c\r\nop: a\r\n",
            "workloads:\r\n    - N:\r\n      - 1\r\n    - {N: 2}\r\n# c\r\nop: a\r\n",
        ),
        ("a: &w [{N: 1}]\nworkloads: *w\n", None),
    ],
)
def test_a_workload_is_added_to_a_spec_however_it_is_written(before, after, encoding):
    assert with_workloads(before.encode(encoding), [{"N": 2}]) == (after and after.encode(encoding))


def test_calls_that_differ_in_a_size_or_a_dtype_have_their_own_costs():
    costs = Costs()
    for size, dtype in (4, torch.float32), (1000, torch.float32), (1000, torch.float16), (4, torch.float32):
        costs.run(torch.ops.aten.zeros.default, ([size],), {"dtype": dtype})
    assert [(cost.bytes, cost.count) for cost in costs.known.values()] == [(16, 2), (4000, 1), (2000, 1)]
