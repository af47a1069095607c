import subprocess
import sys
from pathlib import Path

import pytest

from execution.inspection.described import CHIP, describing
from kernelmill.authoring import knowledge
from kernelmill.benchmark.diagnosis.findings import diagnose
from kernelmill.benchmark.diagnosis.observation import Observation
from kernelmill.records.measurement import Timing, Work
from support import line_of

TWINS = Path(__file__).with_name("twins.py")
MEMORY = Work(bytes=2**26, flops=0, memory_us=16, arithmetic_us=0, launch_us=1.2)
LAUNCH = MEMORY.model_copy(update={"memory_us": 0.1})
ARITHMETIC = MEMORY.model_copy(update={"arithmetic_us": 2700})

# The flawed launcher, its finding, the line's comment, a part of the evidence, and the twin.
FLAWS = [
    ("held_in_few_registers", "spills", "scale_held: load", "beyond its 24 registers", "held"),
    ("small_blocks", "narrow-access", "double: load", "128 is too small for 128 threads", "plain"),
    ("odd_length", "narrow-access", "double: load", "2 bytes at a time in each thread", "plain"),
    ("narrow_stores", "narrow-access", "fill: store", "store of out_ptr moves 4 bytes", "wide_stores"),
    ("single_columns", "uncoalesced", "sum_columns: load", "uses 2 bytes of each 32", "sliced_columns"),
    ("scattered_stores", "uncoalesced", "fill: store", "store of out_ptr uses 8 bytes", "wide_stores"),
    ("whole_columns", "too-few-programs", "sum_columns: launch", "32 programs for 132", "sliced_columns"),
    ("a_wave_and_a_bit", "last-wave", "multiply: launch", "the last has only 12", "one_wave"),
    ("held_alone", "occupancy", "scale_held: load", "Only one program", "held"),
    ("two_sweeps", "extra-passes", "scale_in_sweeps: second", "x_ptr (33.6 MB) is read 2 times", "held"),
    ("in_two_steps", "extra-passes", "double: load", "only to be read back", "plain"),
    ("copied_first", "extra-passes", "double: load", "torch copies", "plain"),
    ("product_by_hand", "tensor-cores", "multiply: by hand", "two broadcast blocks", "product"),
    ("product_in_float32", "tensor-cores", "multiply: cast", "plain multiplies", "product"),
    ("product_in_small_tiles", "small-tiles", "multiply: dot", "makes 64 operations", "product"),
    ("row_by_row", "launch-overhead", "double: launch", "64 launches", "all_rows_at_once"),
]


@pytest.fixture(scope="module")
def seen():
    """Makes the observation of a launcher; with a time, as on a GPU."""
    with describing(TWINS) as kernels_of:

        def observe(name, us=None, work=MEMORY, doubts=(), **more):
            timed = {"timing": Timing(gpu="", samples_us=[us], host_us=5, doubts=doubts), "work": work} if us else {}
            return Observation(kernels_of(name), CHIP, **timed, **more)

        yield observe


def kinds(*observed):
    return [finding.kind for finding in diagnose(dict(enumerate(observed)))]


@pytest.mark.parametrize("us", [None, 100], ids=["counted", "timed"])
@pytest.mark.parametrize(("flawed", "kind", "place", "evidence", "mended"), FLAWS, ids=[flaw[0] for flaw in FLAWS])
def test_a_flaw_comes_first_with_its_line_and_its_twin_has_none(seen, us, flawed, kind, place, evidence, mended):
    first, *_ = diagnose({0: seen(flawed, us)})
    assert (first.kind, first.line) == (kind, line_of(TWINS.read_text(), f"# {place}"))
    assert evidence in first.evidence
    assert kinds(seen(mended, us)) == []


def test_mma_is_named_where_wgmma_is_to_be_had(seen):
    evidence = {finding.kind: finding.evidence for finding in diagnose({0: seen("product_by_mma")})}
    assert "only wgmma" in evidence["tensor-cores"]
    assert "tensor-cores" not in kinds(
        Observation(seen("product_by_mma").kernels, CHIP.model_copy(update={"target": "sm_80"}))
    )


@pytest.mark.parametrize("small", ["one_row", "few_short_columns"])
def test_a_small_workload_needs_no_more_programs(seen, small):
    assert kinds(seen(small)) == kinds(seen(small, 3, LAUNCH)) == []


def test_traffic_that_the_data_steers_is_not_taken_for_none(seen):
    assert kinds(seen("steered_by_data")) == []


def test_what_torch_is_allowed_to_compute_is_no_copy(seen):
    assert kinds(seen("copied_first", allows_torch=True)) == []


def test_torchs_launches_count_where_the_interpreter_saw_them(seen):
    (finding,) = diagnose({0: seen("one_row", counted_launches=3)})
    assert "3 launches, 2 of them torch's" in finding.evidence


def test_the_floor_silences_a_flaw_on_that_workload_alone(seen):
    flaw, stop = diagnose({0: seen("two_sweeps", 17), 1: seen("two_sweeps", 19)})
    assert (flaw.kind, flaw.workloads, stop.kind, stop.workloads) == ("extra-passes", [1], "at-the-floor", [0])
    assert "stop" not in stop.evidence
    (stop,) = diagnose({0: seen("two_sweeps", 17), 1: seen("one_row", 1.6, LAUNCH)})
    assert stop.workloads == [0, 1] and "17.00 us" in stop.evidence and stop.evidence.endswith("stop.")


def test_no_stop_on_a_floor_or_a_time_that_does_not_hold(seen):
    assert kinds(seen("plain", 16)) == ["at-the-floor"]
    assert kinds(seen("plain", 16, doubts=["busy"])) == kinds(seen("plain", 16, rival_us=12)) == []
    assert kinds(seen("plain", 9)) == []
    assert kinds(seen("product_in_float32", 2700, ARITHMETIC))[0] == "tensor-cores"


def test_flaws_are_ranked_by_weight_and_by_the_time_to_gain(seen):
    assert kinds(seen("odd_length", 18), seen("two_sweeps", 60)) == ["extra-passes", "narrow-access"]
    assert kinds(seen("odd_length", 18), seen("two_sweeps", 60, weight=0.1)) == ["narrow-access", "extra-passes"]
    assert len(kinds(*(seen(flaw[0]) for flaw in FLAWS))) == 3


@pytest.mark.parametrize("unknown", [{"autotuned": True}, {"transfers": []}])
@pytest.mark.parametrize("flawed", ["small_blocks", "whole_columns"])
def test_nothing_is_said_from_facts_that_may_not_hold(seen, flawed, unknown):
    assert kinds(Observation([kernel.model_copy(update=unknown) for kernel in seen(flawed).kernels], CHIP)) == []


def test_each_finding_has_an_entry_with_a_cure():
    topics = {kind for _, kind, *_ in FLAWS} | {"at-the-floor"}
    assert topics == set(knowledge.topics()["findings"])
    for topic in topics:
        assert knowledge.explain(topic).startswith(f"## {topic}\n\n{knowledge.fix(topic)}")


def test_diagnosis_imports_no_torch():
    code = "import sys, kernelmill.benchmark.diagnosis.findings; print(*{'torch', 'triton'} & sys.modules.keys())"
    source = Path(sys.modules["kernelmill"].__file__).parents[1]
    assert subprocess.check_output([sys.executable, "-c", code], cwd=source, text=True) == "\n"
