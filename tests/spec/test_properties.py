import contextlib
import json
import math
import re

from hypothesis import assume, given
from hypothesis import strategies as st

from kernelmill.errors import SpecError
from kernelmill.execution.devices.base import Budget
from kernelmill.records.op import SpecRecord
from kernelmill.spec.expression import evaluate, names_in
from kernelmill.spec.inputs import TensorInput
from kernelmill.spec.model import Spec
from kernelmill.spec.writer import as_yaml
from kernelmill.verify.cases.schedule import other_paths, schedule
from kernelmill.verify.cases.sizes import scaled_down
from spec.samples import EVERY_KEY, TRAPS, seeded, specs

TOKENS = re.findall(r"[\w.]+|\s+|.", EVERY_KEY)
SLIPS = st.sampled_from([*sorted(set(TOKENS)), *TRAPS, *"\t&*!|>?%@#'", "&a ", "*a", "---\n"]) | st.text(max_size=3)
SIZES = st.fixed_dictionaries(dict.fromkeys("MNK", st.integers(0, 2**20)))
FORMULAS = st.recursive(
    st.sampled_from("MNK") | st.integers(0, 99).map(str),
    lambda part: st.builds(
        str.format,
        st.sampled_from(["({})", "-{}", "({})**2", "{} + {}", "{} - {}", "{}*{}", "{}//{}", "{} % {}", "{}/{}"]),
        part,
        part,
    ),
    max_leaves=6,
)


@seeded(40)
@given(specs())
def test_a_spec_is_read_as_it_was_written_and_stored_as_it_was_read(load, tmp_path, content):
    spec = load(as_yaml(content))
    assert spec.model_dump_json() == Spec.model_validate(content).model_dump_json()
    assert json.dumps(spec.inputs["fixed"].value) == json.dumps(content["inputs"]["fixed"])
    (written,) = content["workloads"]
    assert len(spec.workloads) == math.prod(len(values) for key, values in written.items() if key != "...")
    SpecRecord(spec=spec).write(tmp_path / "spec.json")
    assert SpecRecord.read(tmp_path / "spec.json").spec.model_dump_json() == spec.model_dump_json()


@seeded(200)
@given(st.dictionaries(st.integers(0, len(TOKENS) - 1), SLIPS, min_size=1, max_size=3))
def test_any_edit_gives_a_sound_spec_or_messages_with_lines(load, edits):
    text = "".join(edits.get(at, token) for at, token in enumerate(TOKENS))
    try:
        spec = load(text)
    except SpecError as error:
        lines = [re.fullmatch(r"specs/add/spec\.yaml:(\d+): \S.*", line) for line in str(error).splitlines()]
        assert lines and all(line and 1 <= int(line[1]) <= len(text.splitlines()) + 1 for line in lines)
    else:
        assert not any(map(spec.objection, spec.workload_cases))


@seeded(150)
@given(FORMULAS, SIZES)
def test_shape_arithmetic_is_pythons_and_gives_only_sizes(formula, sizes):
    expected = found = shape = None
    with contextlib.suppress(ZeroDivisionError):
        expected = eval(formula, {}, sizes)
    with contextlib.suppress(ValueError):
        found = evaluate(formula, sizes)
        shape = TensorInput(shape=["...", formula]).shape_at(sizes, [2])
    assert found == expected
    assert shape == ([2, expected] if expected is not None and expected >= 0 and expected == int(expected) else None)
    assert names_in(formula) == list(dict.fromkeys(re.findall("[MNK]", formula)))


@seeded(15)
@given(specs(), st.integers(0, 2**62), st.sampled_from([2**12, 2**18, math.inf]))
def test_every_case_keeps_its_spec(content, seed, elements):
    spec = Spec.model_validate(content)
    budget = Budget(elements, math.inf, math.inf)
    assume(scaled_down(spec, spec.workload_cases[0], budget))  # else the op is refused before any case is drawn
    plan = schedule(spec, budget, seed)
    assert plan.generated
    fitted = [*plan.generated, *plan.steps, *plan.special, *plan.workloads.values()]
    assert all(math.prod(shape) <= elements for case in fitted for shape in spec.shapes(case).values())
    (written,) = content["workloads"]
    low, high = content["inputs"]["P"]["int"]
    for case in [*fitted, *(other for huge in plan.extremes for other in other_paths(spec, huge))]:
        for name, limits in content["axes"].items():
            size = case.axes[name]
            assert limits.get("min", 1) <= size <= limits.get("max", max(written[name]))
            assert size % limits["multiple_of"] == 0 and size in limits.get("choice", [size])
        assert all(eval(relation, {}, case.sizes) for relation in content["where"])
        assert case.dtype in content["dtypes"] and low <= case.scalars["P"] <= high
        assert json.dumps(case.scalars["mode"]) in map(json.dumps, content["inputs"]["mode"]["choice"])
        assert "..." in written or not case.batch
