"""Specs from code. Most run here and not in a child, which spares each the import of torch."""

import runpy

import pytest
import torch

from kernelmill.authoring.derive import client
from kernelmill.authoring.derive.examples import from_examples
from kernelmill.authoring.derive.kernelbench import from_problem
from kernelmill.authoring.derive.messages import FromExamples, FromProblem
from kernelmill.authoring.first_version import indexing_kernel
from kernelmill.authoring.scaffold import as_yaml, import_problem
from kernelmill.errors import UsageError
from kernelmill.spec.model import Spec
from support import ADD, edited

PROBLEM = """
import torch
from torch import nn

class Model(nn.Module):
    def __init__(self, {settings}):
        super().__init__()
        {init}

    def forward(self, {arguments}):
        return {result}

rows, width = {sizes}

def get_inputs():
    return [{inputs}]

def get_init_inputs():
    return [{init_inputs}]
"""


def problem(result, init="", arguments="x", inputs="torch.rand(rows, width)", sizes="64, 48", **more):
    return PROBLEM.format(**locals(), **({"settings": "width", "init_inputs": "width"} | more))


def imported(source, **more):
    with torch.no_grad():
        return from_problem(FromProblem(op="op", file="problem.py", source=source, **more))


def shapes(derived):
    return {name: given["shape"] for name, given in derived.spec["inputs"].items() if isinstance(given, dict)}


def test_parameters_become_inputs_and_the_reference_gives_what_the_model_gives(tmp_path):
    source = problem(
        "self.norm(self.linear(x)) * self.gain",
        "self.linear, self.norm = nn.Linear(width, 2 * width), nn.BatchNorm1d(2 * width); self.gain = torch.randn(1)",
    )
    derived = imported(source)
    assert shapes(derived) == {
        "x": ["rows", "width"],
        "linear_weight": ["2*width", "width"],
        "linear_bias": ["2*width"],
        "norm_weight": ["2*width"],
        "norm_bias": ["2*width"],
        "gain": [1],
    }
    assert derived.spec["axes"] == {"rows": {"min": 2}}
    for name, text in ("problem", source), ("reference", derived.reference):
        (tmp_path / f"{name}.py").write_text(text)
    theirs, ours = (runpy.run_path(str(tmp_path / f"{name}.py")) for name in ("problem", "reference"))
    model, (x,) = theirs["Model"](48), theirs["get_inputs"]()
    assert torch.equal(ours["reference"](x, *model.parameters(), model.gain), model(x))


def test_labels_stay_integers_and_a_huge_size_takes_no_memory():
    inputs = "torch.rand(rows, width), torch.randint(0, width, (rows,))"
    derived = imported(problem("nn.functional.cross_entropy(x, y)", "", "x, y", inputs, "2**20, 1 << 18"))
    assert derived.spec["inputs"]["y"]["values"] == {"index": "width"}
    assert derived.spec["workloads"][0] == {"rows": 2**20, "width": 2**18, "dtype": "float32"}
    assert len(derived.spec["workloads"]) == 2


def test_a_convolution_keeps_its_filter_and_groups_and_gets_limits():
    source = problem(
        "self.conv(x)", "self.conv = nn.Conv1d(width, 32, 5, groups=4)", inputs="torch.rand(2, width, rows)"
    )
    derived = imported(source)
    assert shapes(derived)["conv_weight"] == [32, "width//4", 5]
    assert derived.spec["axes"] == {"rows": {"min": 5}, "width": {"min": 4, "multiple_of": 4}}
    assert "rows" not in derived.spec["batch_axes"]


def test_values_are_as_wide_as_the_op_allows_and_a_structure_is_kept():
    inputs = "torch.rand(rows, width), torch.rand(rows, width), torch.rand(rows, width).triu()"
    derived = imported(problem("x.log() + y + z", "", "x, y, z", inputs))
    assert [given.get("values") for given in derived.spec["inputs"].values()] == ["positive", None, None]
    assert '"z": args[2]' in derived.reference and '"y"' not in derived.reference


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        (problem("self.drop(x)", "self.drop = nn.Dropout()"), "different results.*--eval"),
        (problem("{'x': x}"), "has to return a tensor"),
        (problem("x[0]", inputs="[torch.rand(rows)]"), "give each tensor as an input"),
        (problem("x", inputs="torch.rand(rows, dtype=torch.complex64)"), "complex64"),
        (problem("x.nothing()"), "problem.py:11: AttributeError"),
        ("class Model: ...", "does not define `get_inputs`"),
        ("class Model(", "problem.py:1: does not parse"),
    ],
)
def test_what_a_spec_cannot_express_is_refused_with_the_cause(source, cause):
    with pytest.raises(UsageError, match=cause):
        imported(source)


def test_a_solution_with_parameters_is_judged_like_any_version(workspace, monkeypatch):
    monkeypatch.chdir(workspace.root)
    source = problem("x + self.shift", "self.shift = nn.Parameter(torch.randn(width))", inputs="torch.rand(width)")
    solution = edited(ADD, "def solve", "def add") + (
        "class ModelNew(torch.nn.Module):\n    def __init__(self, width):\n        super().__init__()\n"
        "        self.other_name = torch.nn.Parameter(0.1 * torch.randn(width))\n"
        "        torch.nn.init.uniform_(self.other_name)\n"
        "    def forward(self, x):\n        return add(x, self.other_name)\n"
    )
    solution = edited(  # a buffer that is derived from the parameter has to follow it
        solution,
        "    def forward",
        "        torch.nn.init.ones_(self.other_name)\n"
        "        self.register_buffer('twice', torch.stack([self.other_name.detach()] * 2))\n    def forward",
        "add(x, self.other_name)",
        "add(x, self.twice[1])",
    )
    files = {"7_Shift.py": source, "right.py": solution, "lazy.py": edited(solution, "add(x, self.", "(x + self.")}
    paths = [workspace.root / name for name in files]
    for path in paths:
        path.write_text(files[path.name])
    for path in paths[1:]:
        import_problem(paths[0], path, None, in_eval_mode=False)
    workspace.judge()
    assert workspace.verdicts("7_shift") == {"v1": "passed", "v2": "disqualified"}


def test_equal_sizes_in_an_example_are_told_apart_and_later_examples_become_workloads():
    examples = [f"a = torch.randn({n}, {n}, device='cuda')\nargs = [a, torch.randn({n}, {n})]" for n in (64, 512)]
    derived = from_examples(FromExamples(op="op", source="def reference(a, b): return a @ b", examples=examples))
    assert (shapes(derived), derived.pattern) == ({"a": ["M", "N"], "b": ["N", "K"]}, "matmul")
    assert [workload["K"] for workload in derived.spec["workloads"]] == [512, 64]


def test_sizes_in_a_helper_and_a_structure_written_through_a_view_are_found_and_an_old_signature_is_dropped():
    example = "def make():\n    rows, width = 8, 32\n    mask = torch.zeros(rows, width)\n    mask[:, 1:] = -1e9\n"
    example += "    return [torch.randn(rows, width), mask]\nargs = make()"
    source = "def reference(x, mask): return (x + mask).softmax(-1)"
    derived = from_examples(FromExamples(op="op", source=source, examples=["args = [torch.randn(4)]", example]))
    assert (shapes(derived)["mask"], derived.examples) == (["rows", "width"], [example])
    assert '"mask": args[1]' in derived.reference


@pytest.mark.parametrize(
    ("name", "pattern", "inputs"),
    [("hypot", "elementwise", ["x", "y"]), ("amax", "reduction", ["x", "dim"]), ("log_softmax", "fused", ["x", "dim"])],
)
def test_a_function_of_torch_needs_no_example(name, pattern, inputs):
    derived = from_examples(FromExamples(op=name, names=[f"torch.{name}"]))
    assert (derived.pattern, list(derived.spec["inputs"]), derived.reference) == (pattern, inputs, None)
    assert "dtypes: [float32, float16, bfloat16]" in as_yaml(derived.spec)


def test_a_cache_append_gets_unique_slots_and_a_first_version_that_scatters():
    source = "def reference(k, v, k_cache, v_cache, slots):\n    k_cache[slots], v_cache[slots] = k, v"
    example = "T = 8\nnew = torch.randn(T, 4), torch.randn(T, 4)\n"
    example += "args = [*new, torch.zeros(64, 4), torch.zeros(64, 4), torch.randperm(64)[:T]]"
    derived = from_examples(FromExamples(op="op", source=source, examples=[example]))
    assert derived.spec["inputs"]["slots"] == {"shape": ["T"], "values": {"index": "N", "unique": True}}
    assert (derived.spec["where"], derived.spec["mutates"]) == (["T <= N"], ["k_cache", "v_cache"])
    pattern, kernel = indexing_kernel(Spec.model_validate(derived.spec))
    assert (
        pattern == "scatter" and "slots: indices below N; none occurs twice" in kernel and compile(kernel, "", "exec")
    )


def test_a_large_paged_cache_that_is_read_in_a_loop_gets_a_table_and_lengths_and_a_padded_table_is_left_to_the_code():
    source = "def reference(cache, table, lengths):\n    rows = zip(table, lengths.tolist())\n"
    source += "    return torch.stack([cache[pages].flatten()[:n].sum() for pages, n in rows])"
    example = "P, S, B, L = {}, 16, 4, 8\ntable = torch.randperm(P)[: B * L].view(B, L)\n{}\n"
    example += "args = [torch.randn(P, S), table, torch.randint(1, S + 1, [B])]"
    large, padded = (
        from_examples(FromExamples(op="op", source=source, examples=[example.format(*parts)]))
        for parts in [(2**21, ""), (64, "table[:, 1:] = -1")]
    )
    assert [given.get("values") for given in large.spec["inputs"].values()][1:] == [
        {"index": "P"},
        {"range": [1, "S*L"]},
    ]
    assert "make_inputs" in padded.reference and "values: {range: [1, AXIS]}" in padded.notes[0]


def test_a_default_dtype_is_refused_and_not_passed_over():
    example = "torch.set_default_dtype(torch.bfloat16)\nargs = [torch.randn(64)]"
    with pytest.raises(UsageError, match="give each tensor its `dtype=`"):
        from_examples(FromExamples(op="op", names=["torch.exp"], examples=[example]))


def test_a_convolutions_bias_follows_its_channels_and_given_offsets_set_a_least_size():
    source = "import torch\ndef reference(x, w, b): return torch.conv1d(x, w[:, None], b, padding=3, groups=len(w))"
    example = "args = torch.randn(2, 6, 300), torch.randn(6, 4), torch.randn(6)"
    found = shapes(from_examples(FromExamples(op="op", source=source, examples=[example])))
    assert found["b"] == found["w"][:1] == found["x"][1:2] == ["N"]
    source = "import torch\ndef reference(ids, w, at): return torch.nn.functional.embedding_bag(ids, w, at)"
    example = "args = torch.randint(100, (40,)), torch.randn(100, 32), torch.tensor([0, 3, 11, 31])"
    assert from_examples(FromExamples(op="op", source=source, examples=[example])).spec["axes"]["M"]["min"] >= 31


def test_code_that_never_ends_is_stopped(monkeypatch):
    monkeypatch.setattr(client, "SECONDS", 2)
    with pytest.raises(UsageError, match="did not finish in 2 s"):
        client.derive(FromExamples(op="op", source="reference = None\nwhile True: pass"))
