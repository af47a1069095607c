import json
import re
import shutil

import jsonschema
import pytest
import yaml

from kernelmill.authoring.scaffold import init, new_op
from kernelmill.spec.loader import load_spec
from kernelmill.spec.schema import spec_schema
from spec.samples import EVERY_KEY
from support import CHECKOUT, edited

VALIDATOR = jsonschema.Draft7Validator(spec_schema())


def faults(text):
    return [error.message for error in VALIDATOR.iter_errors(yaml.safe_load(text))]


def test_it_is_a_schema():
    jsonschema.Draft7Validator.check_schema(VALIDATOR.schema)
    assert VALIDATOR.schema["required"] == ["op", "inputs", "dtypes", "workloads"]


@pytest.mark.parametrize("path", sorted(CHECKOUT.glob("specs/*/spec.yaml")), ids=lambda path: path.parent.name)
def test_the_library_keeps_it(path):
    assert faults(path.read_text()) == []


def test_the_examples_in_the_docs_keep_it():
    whole, *parts = re.findall(r"```yaml\n(.*?)```", (CHECKOUT / "docs/specs.md").read_text(), re.DOTALL)
    assert parts
    assert [faults(whole + part) for part in ("", *parts)] == [[]] * (len(parts) + 1)  # a later key replaces an earlier


@pytest.mark.parametrize(
    "replacements",
    [
        (),
        ("bfloat16", "BF16", "float16", "half", "float32", "torch.float32"),
        ("max: 64", 'max: "64"', "weight: 2", "weight: 1e-1", "[0, 3]", '[0, "3"]', "keyword: true", 'keyword: "yes"'),
        ("M: 8,", "M: [4, 8],", "dtype: bfloat16", "dtype: [half, bfloat16]", '"...": [2]', '"...": [[], [2]]'),
        ("dim: -1", "dim: [0, 1]\n  out: null\n  p: {value: {a: 1}}", "2*M*N", "1000", "2*N]", "3]"),
        ("  - {file: v1.py, note: first}\n", ""),
    ],
)
def test_it_allows_what_the_loader_does(load, replacements):
    text = edited(EVERY_KEY, *replacements)
    assert load(text) and faults(text) == []


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("mutates:", "mutate:"),
        ("values: logits", "valeus: logits"),
        ("values: logits", "values: logit"),
        ("{choice: [1e-5", "{choise: [1e-5"),
        ("multiple_of", "multiple"),
        ("{index: N", "{idx: N"),
        ("also: [-100]", "also: -100"),
        ("range: [1, N]", "range: [1]"),
        ("layout: rows", "layout: row"),
        ("optional: true", "optional: maybe"),
        ("float: [1.0e-12, 1]", "float: [1.0e-12, N]"),
        ("note:", "notes:"),
        ("dtype: bfloat16", "dtype: bfloat17"),
        ("max: 64", "max: many"),
        ("max: 64", "max: -1"),
        ("[0, 3]", "[0, 3, 5]"),
    ],
)
def test_it_refuses_a_slip(old, new):
    assert faults(edited(EVERY_KEY, old, new))


def test_an_editor_finds_it_from_each_new_spec(tmp_path, monkeypatch):
    def schema_of(op):
        path = tmp_path / "specs" / op / "spec.yaml"
        assert load_spec(path.parent) and faults(path.read_text()) == []
        (link,) = re.findall(r"^# yaml-language-server: \$schema=(\S+)$", path.read_text(), re.MULTILINE)
        return {key: part for key, part in json.loads((path.parent / link).read_text()).items() if key != "$comment"}

    init(tmp_path)
    assert schema_of("vector_add") == VALIDATOR.schema
    shutil.copyfile(CHECKOUT / "tests/records/schema_of_0.1.json", tmp_path / "spec.schema.json")
    monkeypatch.chdir(tmp_path)
    assert [schema_of(new_op(name).op) for name in ("softmax", "silu")] == [VALIDATOR.schema] * 2
