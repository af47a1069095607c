import pytest

from kernelmill.errors import SpecError
from kernelmill.records.op import SpecRecord

HEAD = """\
op: add
reference: torch.add
inputs:
  x: {shape: ["...", M, N]}
  dim: {choice: [0, 1, [0, 1]]}
  P: {int: [0, 3]}
dtypes: [float16, bfloat16]
where: ["M <= N"]
workloads:
"""


def with_workloads(*entries):
    return HEAD + "".join(f"  - {{{entry}}}\n" for entry in entries)


def test_a_sweep_is_its_product_written_out(load):
    swept = load(with_workloads("M: [1, 16, 256], N: 4096, dtype: [float16, bfloat16], weight: 2", "M: 1, N: 1"))
    product = [f"M: {m}, N: 4096, dtype: {dtype}, weight: 2" for m in (1, 16, 256) for dtype in ("float16", "bfloat16")]
    assert swept.model_dump_json() == load(with_workloads(*product, "M: 1, N: 1")).model_dump_json()
    assert len(swept.workloads) == len(swept.workload_cases) == 7


@pytest.mark.parametrize(
    ("name", "written", "values"),
    [
        ("...", "[2, 8]", [[2, 8]]),
        ("...", "[]", [None]),
        ("...", "[[], [2, 8]]", [None, [2, 8]]),
        ("dim", "[0, 1]", [[0, 1]]),
        ("dim", "[1, 0]", [1, 0]),
        ("dim", "[0, [0, 1]]", [0, [0, 1]]),
        ("P", "[0, 3]", [0, 3]),
    ],
)
def test_a_list_that_is_a_value_is_not_swept_even_when_read_again(load, tmp_path, name, written, values):
    spec = load(with_workloads(f'M: 1, N: 2, "{name}": {written}'))
    assert [case.sizes.get(name) for case in spec.workload_cases] == values
    SpecRecord(spec=spec).write(tmp_path / "spec.json")
    assert SpecRecord.read(tmp_path / "spec.json").spec == spec


def test_a_workload_gets_the_choice_itself_and_not_its_equal(load):
    spec = load(with_workloads("M: 1, N: 2, dim: true", "M: 1, N: 2, dim: [1.0, false]"))
    assert [repr(case.scalars["dim"]) for case in spec.workload_cases] == ["1", "1", "0"]


@pytest.mark.parametrize(
    ("entry", "message"),
    [
        ("M: [1, 9], N: 8", 'workload 2 at M = 9 breaks the relation "M <= N"'),
        ("M: [], N: 8", "workload 2 lists no value for M"),
        ("M: [[1]], N: 8", "workload 2 has M = [1], which is not a whole number"),
        ("M: 1, N: 8, dim: [0, 2]", "workload 2 at dim = 2 has dim = 2, which the input does not allow"),
        ("M: 1, N: 8, dtype: [float16, float17]", "workloads item 2.dtype item 2: "),
        ('M: 1, N: 8, "...": [2, [3]]', 'workload 2 has "..." = 2: give a list of sizes'),
    ],
)
def test_a_refusal_names_the_entry_as_it_is_written(load, entry, message):
    with pytest.raises(SpecError) as refusal:
        load(with_workloads("M: [1, 2, 3], N: 8", entry))
    assert f"spec.yaml:11: {message}" in str(refusal.value)
