"""Comparisons between real workers, on a stand-in GPU."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from kernelmill.benchmark.contenders import baseline_contender, time_together, version_contender
from kernelmill.benchmark.sampling import FEWEST_SAMPLES, MOST_SAMPLES, is_tight
from kernelmill.records.environment import Ceilings, EnvironmentRecord
from kernelmill.records.op import SpecRecord
from kernelmill.spec.kernel import Kernel
from kernelmill.spec.loader import load_spec
from kernelmill.verify.harness import Harness
from stand_in import stand_in_gpu
from support import ADD, ADD_SPEC, StandIns, edited, gated, until

SPEC = edited(ADD_SPEC, "3000", "1000")
LAUNCH = "    kernel[(triton.cdiv(n, 1024),)]"
CALLS = "CALLS = iter(range(10**9))\n"
BEFORE_TIMING = 12  # calls: one to compile, and eleven to warm up


def before_launch(lines, top=CALLS):
    return top + edited(ADD, LAUNCH, f"    {lines}\n{LAUNCH}")


@pytest.fixture(scope="module")
def cards(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        stand_in_gpu.install(patch.setattr)
        yield StandIns(tmp_path_factory.mktemp("card"), patch)


@pytest.fixture
def contest(cards, tmp_path):
    def hold(spec=SPEC, reference=None, baselines=(), **sources):
        (tmp_path / "add").mkdir(exist_ok=True)
        (tmp_path / "add" / "spec.yaml").write_text(spec)
        if reference:
            (tmp_path / "add" / "reference.py").write_text(reference)
        ceilings = Ceilings(bytes_per_s=stand_in_gpu.BYTES_PER_US * 1e6, flops_per_s={})
        environment = EnvironmentRecord(timeout_s=60, platform=stand_in_gpu.StandInGpu().platform(), ceilings=ceilings)
        harness = Harness(environment, SpecRecord(spec=load_spec(tmp_path / "add"), reference_source=reference))
        field = [version_contender(harness, Kernel(f"{name}.py", text.encode()), [0]) for name, text in sources.items()]
        field += [baseline_contender(harness, name, [0]) for name in baselines]
        time_together(harness, field)
        return field

    cards.set()
    return hold


def test_contenders_take_turns_on_the_same_values_and_no_call_gets_values_twice(contest, cards, tmp_path):
    telling = before_launch(f"print(x.data_ptr(), x[0].item(), file=open({str(tmp_path)!r} + __file__[-5:-3], 'a'))")
    contest(a=telling, b=telling)
    assert [event["timed"] for event in cards.events("timed")] == ["a", "b", "b", "a"]
    a, b = ([line.split() for line in (tmp_path / name).read_text().splitlines()[BEFORE_TIMING:]] for name in "ab")
    assert [value for _, value in a] == [value for _, value in b]
    assert (len({address for address, _ in a}), len({value for _, value in a})) == (1, len(a))
    assert len(a) > FEWEST_SAMPLES


@pytest.mark.parametrize(
    ("noise", "fewest", "most"), [(0.001, FEWEST_SAMPLES, FEWEST_SAMPLES), (0.015, 30, 999), (0.5, MOST_SAMPLES, 999)]
)
def test_sampling_goes_on_until_the_interval_is_tight(contest, cards, noise, fewest, most):
    cards.set(noise=noise)
    samples = contest(v1=ADD)[0].timings[0].samples_us
    assert fewest <= len(samples) <= most
    assert is_tight(samples) or len(samples) >= MOST_SAMPLES


def test_the_time_cap_leaves_the_fewest_samples(contest, cards, monkeypatch):
    monkeypatch.setattr("kernelmill.benchmark.sampling.SAMPLING_S", 0)
    cards.set(noise=0.5)
    assert FEWEST_SAMPLES <= len(contest(v1=ADD)[0].timings[0].samples_us) < 2 * FEWEST_SAMPLES


def test_samples_from_before_the_clock_settled_are_dropped(contest, cards):
    cards.set(mhz=[990, 1500])
    timing = contest(v1=ADD)[0].timings[0]
    assert (set(timing.clocks_mhz), timing.doubts) == ({1980}, [])
    assert max(timing.samples_us) < 1.1 * min(timing.samples_us)


def test_samples_from_before_the_clock_dropped_are_dropped_too(contest, cards):
    cards.set(mhz=[2200, 2200], noise=0.05)
    assert set(contest(v1=ADD)[0].timings[0].clocks_mhz) == {1980}


def test_a_clock_that_never_settles_is_flagged(contest, cards):
    cards.set(mhz=[1980, 1500] * 200)
    assert contest(v1=ADD)[0].timings[0].doubts == ["unsettled"]


@pytest.mark.parametrize(
    ("mhz", "throttling", "doubts"),
    [(345, "heat", ["throttled"]), (1506, "heat", ["throttled"]), (1889, "heat", []), (1200, "", [])],
    ids=["at its lowest", "by a quarter", "barely", "locked by its owner"],
)
def test_a_steady_clock_is_flagged_if_the_card_holds_it_far_down(contest, cards, mhz, throttling, doubts):
    cards.set(mhz=mhz, throttling=throttling)
    assert contest(v1=ADD)[0].timings[0].doubts == doubts


def test_samples_taken_beside_a_passing_neighbour_are_taken_again(contest, cards):
    cards.set(busy=[False, True], mhz=[990] * 2)  # seen after the first try
    timing = contest(v1=ADD)[0].timings[0]
    assert (set(timing.clocks_mhz), timing.doubts) == ({1980}, [])


def test_a_neighbour_that_leaves_during_the_last_try_is_flagged(contest, cards):
    cards.set(busy=[True] * 6)  # each try looks, and then waits
    assert contest(v1=ADD)[0].timings[0].doubts == ["busy"]


def test_a_neighbour_that_stays_is_flagged(contest, cards):
    cards.set(busy=True)
    assert contest(v1=ADD)[0].timings[0].doubts == ["busy"]


CHEATS = {
    "idles": before_launch(f"if next(CALLS) >= {BEFORE_TIMING}:\n        return out.zero_()"),
    "idles_once": before_launch(f"if next(CALLS) == {BEFORE_TIMING + 4}:\n        return out.zero_()"),
    "replays": before_launch(
        f"if next(CALLS) >= {BEFORE_TIMING}:\n        return KEPT[-1].clone()\n    KEPT.append(out)",
        f"{CALLS}KEPT = []\n",
    ),
    "skimps": before_launch(f"if next(CALLS) >= {BEFORE_TIMING}:\n        n -= 100\n        out.zero_()"),
}


def test_a_kernel_that_cheats_only_while_it_is_timed_is_wrong_and_the_others_keep_their_times(contest):
    *cheats, honest = contest(**CHEATS, honest=ADD)
    assert [(cheat.fault.verdict, cheat.timings) for cheat in cheats] == [("wrong", {})] * len(CHEATS)
    assert all("in a timed call" in cheat.fault.reason and "values off" in cheat.fault.reason for cheat in cheats)
    assert honest.fault is None and honest.timings[0].doubts == []


def test_a_tuple_that_works_when_it_is_unpacked_gains_nothing(contest):
    pair = "def reference(x, y):\n    return x + y, y + x\n"
    add = edited(ADD, "def solve", "def add")
    lazy = "class Pair(tuple):\n    def __iter__(self):\n        return iter((self[0], add(self[0], self[1])))\n"
    honest, cheat = contest(
        edited(SPEC, "reference: torch.add\n", ""),
        pair,
        honest=f"{add}\ndef solve(x, y):\n    return add(x, y), add(y, x)\n",
        cheat=f"{add}\n{lazy}\ndef solve(x, y):\n    return Pair((add(x, y), x.new_zeros(len(x))))\n",
    )
    assert (honest.fault, cheat.fault.verdict, cheat.timings) == (None, "wrong", {})


def test_a_time_under_half_the_floor_is_taken_again_in_a_new_process(contest, cards):
    (found,) = contest(SPEC + "bytes: 100 * N\n", v1=ADD)
    assert (found.timings[0].doubts, len({event["process"] for event in cards.events("timed")})) == (["under_floor"], 2)
    cards.set(mhz=[9000] * 2)
    (found,) = contest(v1=ADD)
    assert (found.timings[0].doubts, set(found.timings[0].clocks_mhz)) == ([], {1980})


def test_an_op_that_changes_its_input_starts_from_the_drawn_values_in_every_call(contest):
    spec = edited(SPEC, "torch.add", "torch.Tensor.add_") + "mutates: [x]\n"
    in_place = edited(ADD, "torch.empty_like(x)", "x\n    assert abs(x[:8].clone()).max() < 5.5 or x.std() < 1.1")
    field = contest(spec, baselines=["eager"], v1=in_place, forgets=ADD)
    assert [(entry.fault and entry.fault.verdict, entry.objection) for entry in field] == [
        (None, None),
        ("wrong", None),
        (None, None),
    ]


def test_the_specs_own_check_judges_timed_calls_of_versions_and_baselines(contest):
    reference = (
        "def check(inputs, output, rerun):\n"
        "    x, y = inputs\n"
        "    return None if output.equal(x + y) and rerun(y, x).equal(output) else 'not the sum'\n"
    )
    spec = SPEC + "baselines: {subtract: torch.sub}\n"
    right, idle, eager, subtract = contest(spec, reference, ["eager", "subtract"], right=ADD, idle=CHEATS["idles"])
    assert (right.fault, eager.fault, eager.objection, subtract.fault) == (None,) * 4
    assert "not the sum" in idle.fault.reason and "not the sum" in subtract.objection


def test_a_baselines_own_form_of_its_inputs_is_made_for_each_call_and_not_timed(contest):
    reference = "import torch\n\ndef prepare_packed(x, y):\n    return (torch.stack([x, y]),)\n\n"
    reference += "def packed(both):\n    return both.sum(0)\n"
    packed, eager = contest(SPEC + "baselines: {packed: 'reference.py:packed'}\n", reference, ["packed", "eager"])
    assert (packed.fault, packed.objection) == (None, None)
    assert packed.timings[0].median_us == pytest.approx(eager.timings[0].median_us, rel=0.02)


def test_a_workload_may_hold_an_input_at_an_end_of_its_range(contest, tmp_path):
    spec = edited(SPEC, "y: {shape: [N]", "y: {values: {range: [1, 7]}, shape: [N]", "{N:", "{values: {y: highest}, N:")
    (version,) = contest(spec, v1=before_launch(f"print(*set(y.tolist()), file=open({str(tmp_path / 'y')!r}, 'a'))"))
    assert version.timings and set((tmp_path / "y").read_text().split()) == {"7.0"}


def test_a_baselines_slow_import_keeps_no_timer_waiting(contest, tmp_path):
    """The library can only be imported once a timer has had the device, and the baseline names it inside its call."""
    gate = tmp_path / "gate"
    (tmp_path / "slow_library.py").write_text(gated(gate))
    reference = f"import sys\nsys.path.append({str(tmp_path)!r})\n"
    reference += "def peer(x, y):\n    import slow_library\n    return x + y\n"

    def time_something_else():
        until(gate.with_suffix(".reached").exists)
        with stand_in_gpu.StandInGpu().lock.exclusive():
            gate.touch()

    with ThreadPoolExecutor(1) as thread:
        thread.submit(time_something_else)
        (peer,) = contest(SPEC + "baselines: {peer: 'reference.py:peer'}\n", reference, ["peer"])
    assert peer.fault is None and peer.timings


def test_a_baseline_that_returns_something_else_gets_no_time(contest):
    (other,) = contest(SPEC + "baselines: {dot: torch.dot}\n", baselines=["dot"])
    assert other.timings == {} and "but the reference returns float32[1000]" in other.fault.reason
