"""A spec as people and their editors save it gives the clean file's result, or a message with the line and the fix."""

import math

import pytest

from kernelmill.errors import SpecError
from support import ADD_SPEC, edited

CLEAN = """\
# größe
op: add
reference: torch.add
inputs:
  x: {shape: ["...", M, N, 1000], dtype: float32}
  eps: {choice: [0.00001, null], keyword: true}
  P: {int: [0, 4096]}
dtypes: [float16, bfloat16]
axes:
  N: {max: 4096}
workloads:
  - {M: 8, N: 4096, P: 4096, "...": [4096], eps: 0.00001, dtype: bfloat16, weight: 0.5}
"""


@pytest.mark.parametrize(
    "saved",
    [
        *(CLEAN.encode(name) for name in ("utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32")),
        CLEAN.replace("\n", "\r\n").encode("utf-16"),
        *(CLEAN.replace("\n", end) for end in ("\r\n", "\r", "  \n", "\t\n", "\n\n", "\n \t\n")),
        *(CLEAN.replace(": ", colon) for colon in (":\t", ":\N{NO-BREAK SPACE}", " : ")),
        *(CLEAN.replace("4096", size) for size in ("4_096", '"4096"', "'4096'", "4096.0", "4.096e3", "0x1000")),
        *(CLEAN.replace("0.00001", eps) for eps in ("1e-5", "1E-05", "1.0e-5", '"1e-5"', "!!float 1e-5")),
        *(CLEAN.replace("true", word) for word in ("True", "yes", "ON", '"true"')),
        edited(CLEAN, "bfloat16", "BF16", "float16", "half", "float32", "torch.float32"),
        edited(CLEAN, "bfloat16", "tl.bfloat16", "[float16", "[FP16", "float32", "float"),
        edited(CLEAN, "1000", "1e3", "0.5", '"0.5"', "null", "None"),
        edited(CLEAN, "{max: 4096}", "{<<: {max: 1}, max: &most 4096}", "N: 4096", "N: *most"),
        CLEAN.rstrip(),
        f"---\n{CLEAN}...\n",
        f"{CLEAN}---\n",
        f"{CLEAN}versions:\n#  - {{file: v1.py}}\n",
    ],
    ids=lambda saved: "",
)
def test_gives_the_clean_files_result(load, saved):
    assert load(saved).model_dump_json() == load(CLEAN).model_dump_json()


def test_may_be_named_spec_yml_but_not_both(load):
    assert load(CLEAN, "spec.yml").op == "add"
    with pytest.raises(SpecError, match=r"spec\.yml:8: unknown key"):
        load(edited(CLEAN, "dtypes", "types"), "spec.yml")
    with pytest.raises(SpecError, match=r"there is a spec\.yml too"):
        load(CLEAN)


@pytest.mark.parametrize("name", ["Spec.YAML", "spec.yaml.txt", "specs.yaml"])
def test_a_misnamed_file_is_pointed_out(load, name):
    with pytest.raises(SpecError, match=f'if "{name}" is the spec, rename it'):
        load(CLEAN, name)


@pytest.mark.parametrize("axis", ["N", "n", "Y", "no", "on", "OFF", "yes", "e5"])
def test_an_axis_may_have_a_name_that_yaml_knows(load, axis):
    spec = load(ADD_SPEC.replace("N", axis) + f"axes: {{{axis}: {{max: 4000}}}}\nbatch_axes: [{axis}]\n")
    assert (spec.workload_cases[0].axes, spec.largest(axis), spec.batch_axes) == ({axis: 3000}, 4000, [axis])


@pytest.mark.parametrize("note", ["no", "1.10", "2026-01-01", "12:30", "null", "007"])
def test_a_note_is_text(load, note):
    assert load(f"{ADD_SPEC}versions:\n  - file: v1.py\n    note: {note}\n").versions[0].note == note


@pytest.mark.parametrize(
    ("written", "value"),
    [('"no"', "no"), ("none", "none"), ("false", False), ("!!str 1", "1"), ("-inf", -math.inf), ("1.0", 1.0)],
)
def test_an_argument_keeps_its_type(load, written, value):
    found = load(edited(ADD_SPEC, "y: {shape: [N]}", f"y: {written}")).inputs["y"].value
    assert (found, type(found)) == (value, type(value))


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("  - {N", "\t- {N", "8: this line is indented with a tab: use spaces"),
        ("  y:", "  \ty:", "5: this line is indented with a tab: use spaces"),
        ("op: add", "op:add", "1: put a space after the colon"),
        ("op: add", "```yaml\nop: add", "1: this line is Markdown's fence: remove it"),
        ("workloads:", "dtypes: []\nworkloads:", '7: "dtypes" is given twice, first on line 6: keep one of them'),
        ("workloads:", "---\nworkloads:", "8: a second document begins after ---: a file holds one spec"),
        ("dtypes:", "dtype:", '6: unknown key "dtype"; did you mean "dtypes"?'),
        ("inputs:", "INPUTS:", '3: unknown key "INPUTS"; did you mean "inputs"?'),
        ("y: {shape: [N]}", "y: {choise: [1]}", '5: unknown key "choise" in inputs.y; did you mean "choice"?'),
        ("y: {shape: [N]}", "y: no", '5: no could be a truth value or text: write false, or "no" in quotes'),
        ("y: {shape: [N]}", "y: {shape: N}", "put it in [brackets]"),
        ("y: {shape: [N]}", "y: {shape: [in]}", '"in" is a reserved word: give the axis another name'),
        ("y: {shape: [N]}", "y: !!python/tuple 1", "5: a spec takes no tag such as !!python/tuple: remove it"),
        ("y: {shape: [N]}", "y: !%ed%a0%80 1", "remove the tag"),
        ("workloads:", "<word>: 1\nworkloads:", "allow_torch, versions"),
        ("bfloat16]", "fp8]", "did you mean float8_e4m3fn or float8_e5m2?"),
        ("dtype: float32", "wieght: 2", 'did you mean "weight"?'),
        ("N: 3000", "n: 3000", 'did you mean "N"?'),
        ("N: 3000", "N:3000", "put a space after the colon"),
        ("N: 3000", "N: 3,000", "group digits as in 4_096, without commas"),
        ("N: 3000", "N: [1,024]", "leave that out, and group digits as in 1_024, without commas"),
        ("workloads:", "versions: [{file: a.py, note: b, c}]\nworkloads:", "put a note that holds a comma in quotes"),
        ("[N]}\ndtypes", "[N]}\x00\ndtypes", "5: remove the control character '\\x00' in column 18"),
    ],
)  # fmt: skip
def test_a_slip_gets_one_line_with_the_mend(load, old, new, message):
    with pytest.raises(SpecError) as refusal:
        load(edited(ADD_SPEC, old, new))
    (line,) = str(refusal.value).splitlines()
    assert line.endswith(message)


def test_another_encoding_is_not_guessed(load):
    with pytest.raises(SpecError, match=r"spec\.yaml:9: not UTF-8 text: save the file as UTF-8"):
        load(f"{ADD_SPEC}# größe\n".encode("cp1252"))
