import pytest

from kernelmill.errors import SpecError
from kernelmill.records.op import SpecRecord
from spec.samples import EVERY_KEY
from support import ADD_SPEC, edited


def test_reads_every_key_of_the_contract(load):
    spec = load(EVERY_KEY)
    first, second = spec.workload_cases
    assert list(spec.shapes(first).values()) == [[2, 8, 32], [8, 16, 3], [8], [8], [8], [8, 16]]
    assert (first.scalars, first.dtype) == ({"gain": 1e-12, "eps": 0.01, "P": 0}, "bfloat16")
    assert (second.scalars, second.dtype) == ({"gain": 1e-12, "eps": 1e-5, "P": 0}, "float16")
    assert [tensor.dtype_in("float16") for tensor in spec.tensors.values()][:3] == ["float16", "float32", "int64"]
    bounds = [tensor.bounds_at(first.sizes, "float16") for tensor in spec.tensors.values()]
    assert bounds == [None, None, (0, 15), (0, 127), (1, 16), (-0.5, 1e-3)]


@pytest.mark.parametrize("bounds", [[1e-12, 1e-2], [0, 1], [-3, 5], [-1e6, -1e-6], [2, 2], [0, 0], [-1e308, 1e308]])
def test_a_floats_levels_begin_with_its_ends_and_stay_between_them(load, bounds):
    given = load(edited(ADD_SPEC, "y: {shape: [N]}", f"y: {{float: {bounds}}}")).scalars["y"]
    assert set(given.levels[:2]) == set(bounds) and all(map(given.allows, given.levels))


@pytest.mark.parametrize("key", ["finite: true", "optional: true", "values: {index: N, unique: true}"])
def test_a_specs_key_changes_with_a_new_key_but_not_with_its_default(load, key):
    def key_of(text):
        return SpecRecord(spec=load(edited(ADD_SPEC, "y: {shape: [N]}", f"y: {{shape: [N], {text}}}"))).key

    assert key_of(key) != key_of(key.replace("true", "false"))
    assert key_of("values: {index: N}, finite: false") == "6012679cece20c08"  # as in release 0.1


def test_a_spec_survives_its_snapshot(load, tmp_path):
    spec = load(EVERY_KEY)
    SpecRecord(spec=spec).write(tmp_path / "spec.json")
    assert SpecRecord.read(tmp_path / "spec.json").spec == spec


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("dtypes:", "dtyps:", ':6: unknown key "dtyps"; did you mean "dtypes"?'),
        ("y: {shape: [N]}", "y: {shape: [N], value_s: real}", ':5: unknown key "value_s" in inputs.y'),
        ("y: {shape: [N]}", "y: {shape: [N], values: big}", ":5: inputs.y.values: should be 'real', 'logits'"),
        ("y: {shape: [N]}", "y: {shape: [N()]}", ':5: inputs.y.shape item 1: "N()" is not arithmetic'),
        ("y: {shape: [N]}", 'y: {shape: [N, "..."]}', ':5: inputs.y: "..." can only lead a shape'),
        ("y: {shape: [N]}", "y: {shape: [N], layout: {order: [1]}}", ":5: inputs.y: order must name each"),
        ("y: {shape: [N]}", "y: {int: [3, 1]}", ":5: inputs.y.int: the range runs from 3 down to 1"),
        ("y: {shape: [N]}", "y: {float: [3, 1]}", ":5: inputs.y.float: the range runs from 3.0 down to 1.0"),
        ("y: {shape: [N]}", "y: {float: [0, inf]}", ":5: inputs.y.float item 2: should be a finite number"),
        ("[N]}\ndtypes", "[N], values: {range: [1]}}\ndtypes", ":5: inputs.y.values.range item 2 is missing"),
        ("[N]}\ndtypes", "[N], values: {range: [N, 1]}}\ndtypes", ":8: workload 1 leaves y no value"),
        ("[N]}\ndtypes", "[N], values: {range: [1, S]}}\ndtypes", ":8: workload 1 gives no size for S"),
        (
            "[N]}\ndtypes",
            "[N], values: {rnage: [1, N]}}\ndtypes",
            ':5: unknown key "rnage" in inputs.y.values; did you',
        ),
        (
            "[N]}\ndtypes",
            "[N], values: {index: 9, unique: true}}\ndtypes",
            ":8: workload 1 leaves y 9 indices for 3000",
        ),
        (
            "[N]}\ndtypes",
            "[N], values: {index: N, also: -100}}\ndtypes",
            ":5: inputs.y.values.also: should be a valid list",
        ),
        (
            "[N]}\ndtypes",
            "[N], dtype: int32, values: {index: N, also: [3e9]}}\ndtypes",
            ":5: inputs.y: also has 3000000000",
        ),
        (
            "[N]}\ndtypes",
            "[N], values: {range: [1, N], unique: true}}\ndtypes",
            ':5: unknown key "unique" in inputs.y.values; it goes with "index"',
        ),
        (
            "[N]}\ndtypes",
            "[N], values: {index: N}, unique: true}\ndtypes",
            ':5: unknown key "unique" in inputs.y; it belongs in values',
        ),
        ("[N]}\ndtypes", "[N], optional: true}\nmutates: [y]\ndtypes", ':6: mutates names "y", which is optional'),
        ("y: {shape: [N]}", "x: {shape: [N]}", ':5: "x" is given twice'),
        ("bfloat16]", "float17]", ":6: dtypes item 2: 'float17' is not a dtype; did you mean float16"),
        ("N: 3000,", "N: 3000, K: 4,", ':8: workload 1 names axis "K", but the inputs use N'),
        ("N: 3000,", "N: 3000, layouts: sliced,", ":8: workload 1 has layouts = 'sliced': write them by input"),
        ("N: 3000,", "N: 3000, layouts: {y: odd},", ":8: workload 1 has the layout 'odd', but the layouts are sliced"),
        ("N: 3000,", "N: 3000, layouts: {y: sliced},", ":8: workload 1 has y sliced, which that input's `layout` or"),
        ("N: 3000,", "N: 3000, values: highest,", ":8: workload 1 has values = 'highest': write them by input"),
        ("N: 3000,", "N: 3000, values: {y: highest},", ':8: workload 1 has values for "y", which is not a tensor with'),
        ("N: 3000,", "", ":8: workload 1 gives no size for N"),
        ("N: 3000,", "N: 1.5,", ":8: workload 1 has N = 1.5, which is not a whole number"),
        ("N: 3000,", "N: 0,", ":8: workload 1 has N = 0, which is below the axis's min of 1"),
        ("N: 3000,", "N: 3000, weight: 0,", ":8: workloads item 1.weight: should be greater than 0"),
        ("dtype: float32", "dtype: float16", ":8: workload 1 has dtype float16, but dtypes lists float32 and bfloat16"),
        ("workloads:", "axes:\n  N: {max: 9}\nworkloads:", ":10: workload 1 has N = 3000, which is above"),
        ("workloads:", "axes:\n  Q: {max: 9}\nworkloads:", ':8: axes names axis "Q"'),
        ("workloads:", 'where: ["N < 9"]\nworkloads:', ':9: workload 1 breaks the relation "N < 9"'),
        ("workloads:", "mutates: [z]\nworkloads:", ':7: mutates names "z", but the tensor inputs are x and y'),
        ("workloads:", "baselines: {eager: torch.add}\nworkloads:", ':7: "eager" is always timed'),
        ("reference: torch.add\n", "", ":1: no reference: give a dotted name"),
        ("op: add", "op: sum", ':1: op is "sum", but the folder is named "add"'),
        ("  y: {", "\ty: {", ":5: this line is indented with a tab: use spaces"),
        (ADD_SPEC, "", ":1: a spec is a mapping"),
    ],
)
def test_a_refusal_names_file_line_and_cause(load, old, new, message):
    with pytest.raises(SpecError) as refusal:
        load(edited(ADD_SPEC, old, new))
    assert f"specs/add/spec.yaml{message}" in str(refusal.value)
