"""What `select` and `compare` time again, and on which GPU. The comparisons are scripted."""

from collections import Counter

import pytest

from kernelmill.benchmark.comparison import Comparison
from kernelmill.engine import Engine, judge
from kernelmill.engine.settings import Settings
from kernelmill.engine.values import Request
from kernelmill.errors import KernelFault, MachineFault
from kernelmill.execution.devices.interpreter import InterpreterDevice
from kernelmill.records.environment import Ceilings, EnvironmentRecord, Platform
from kernelmill.records.measurement import Timing
from kernelmill.records.op import BaselinesRecord
from kernelmill.records.version import BenchmarkRecord, Coverage, RunRecord, ValidateRecord
from kernelmill.report.night import close_night
from kernelmill.report.render import render_reports
from kernelmill.workflow.job import Job
from kernelmill.workflow.perform import perform
from kernelmill.workspace.plan import plan_workspace
from support import ADD_SPEC, INTERPRETER, THREE_ADDS

USUAL = {"v1": 100, "v2": 200, "v3": 300, "eager": 400}
PACE = {"A": 1, "B": 1.5}
THROTTLED = {"doubts": ["throttled"]}
COVERED = {"dtypes": [], "sizes": {}, "ranges": [], "layouts": [], "not_covered": [], "workloads": [0]}


class InThisProcess(Engine):
    def _ask(self, task, op, *arguments):
        return judge.perform(Request(task, self.settings, op, arguments))


class Cluster:
    """`costs` are the microseconds on GPU A. Each cost in `once` serves one timing first; None is a crash."""

    def __init__(self, patch):
        self.card, self.costs, self.once, self.timed = "A", dict(USUAL), {}, Counter()
        self.comparisons, self.traits = [], {}  # `traits` go into every timing
        patch.setattr("kernelmill.verify.harness.open_device", lambda _: InterpreterDevice())
        patch.setattr(InterpreterDevice, "has_clock", True)
        patch.setattr(InterpreterDevice, "identity", property(lambda _: self.card))
        patch.setattr(Comparison, "run", lambda comparison: self._comparison(comparison._contenders))
        self.plan = plan_workspace(INTERPRETER, "e")
        self.op, self._nights = self.plan.ops["add"], 0
        platform = Platform(kind="cuda", name=InterpreterDevice.model, python="3.12", torch="2.11", triton="3.6")
        ceilings = Ceilings(bytes_per_s=1e12, flops_per_s={"bfloat16": 1e14})
        EnvironmentRecord(timeout_s=120, platform=platform, ceilings=ceilings).write(self.plan.environment)
        self.op.snapshot.write(self.op.records["spec"])

    def benchmark(self, **cards):
        """The records of the stages before `select`, each made on the GPU that is named for it, or on the present."""
        for version in self.op.versions:
            self._perform("write", version.records["write"])
            passed = {"op": "add", "version": version.name, "outcome": "passed"}
            timings = {0: self._timing(version.name, cards.get(version.name, self.card))}
            judged = ValidateRecord(**passed, coverage=Coverage(cases=1, most_elements=1, tolerance_used=0, **COVERED))
            for record in RunRecord(**passed), judged, BenchmarkRecord(**passed, timings=timings):
                record.write(version.records[record.stage])
        eager = {0: self._timing("eager", cards.get("eager", self.card))}
        BaselinesRecord(op="add", timings={"eager": eager}).write(self.op.records["baselines"])

    def select(self):
        self._perform("select", self.op.records["select"], self.op.records["baselines"], *self._benchmarks)
        return render_reports(self.plan, draw=False).ops["add"]

    def compare(self):
        self._nights += 1
        night, records = f"2030-01-{self._nights:02}T02-00-00Z", self.op.records
        after = records["select"], records["baselines"], *self._benchmarks
        self.timed.clear()
        self._perform("compare", self.plan.comparison("add", night), *after, night=night)
        return close_night(self.plan, night, ["add"], 5, succeeded=True)

    def night(self):
        self.benchmark()
        self.select()
        return self.compare()

    @property
    def _benchmarks(self):
        return [version.records["benchmark"] for version in self.op.versions]

    def _perform(self, stage, output, *after, night=None):
        settings = Settings(device=INTERPRETER, kind="interpreter", timeout_s=120, key="e", night=night)
        job = Job(stage=stage, settings=settings, output=output, op="add", spec=self.op.records["spec"], after=after)
        perform(job, InThisProcess(settings))

    def _comparison(self, contenders):
        self.comparisons.append({contender.name for contender in contenders})
        for contender in contenders:
            self.timed[contender.name] += 1
            try:
                contender.timings = {0: self._timing(contender.name, self.card)}
            except KernelFault as fault:
                contender.fault = fault
                raise

    def _timing(self, name, card):
        cost = self.once[name].pop(0) if self.once.get(name) else self.costs[name]
        if cost is None:
            raise KernelFault("crashed", "fell over")
        samples = [cost * PACE[card] + step / 10 for step in range(-5, 6)]
        return Timing(gpu=card, samples_us=samples, host_us=1, **self.traits)


@pytest.fixture
def cluster(workspace, monkeypatch):
    monkeypatch.chdir(workspace.add("add", ADD_SPEC, THREE_ADDS).root)
    return Cluster(monkeypatch)


def findings(night):
    return [(change.kind, change.version) for change in night.changes.get("add", [])]


def test_times_from_another_card_are_taken_again_before_they_are_ranked(cluster):
    cluster.costs |= {"v2": 110, "v3": 90}  # on GPU B v3 takes 135, which would place it last
    cluster.benchmark(v3="B", eager="B")
    op = cluster.select()
    assert op.best == "v3"
    assert (op.workloads[0].versions_us, op.workloads[0].baselines_us) == (
        {"v1": 100, "v2": 110, "v3": 90},
        {"eager": 400},
    )
    assert cluster.timed["v2"] == 0


@pytest.mark.parametrize("traits", [{"timer": "events"}, {"doubts": ["busy"]}, THROTTLED])
def test_times_of_another_timer_or_a_disturbed_card_are_taken_again_too(cluster, traits):
    cluster.traits, cluster.once["v3"] = traits, [50]
    cluster.benchmark()
    cluster.traits = {}
    (workload,) = cluster.select().workloads
    assert workload.versions_us == {"v1": 100, "v2": 200, "v3": 300}
    assert {(time.timer, *time.doubts) for time in workload.versions_times.values()} == {("cupti",)}


@pytest.mark.parametrize(("traits", "best"), [({}, "v1"), (THROTTLED, "v1 (noisy times)")])
def test_the_summarys_first_table_says_if_its_speed_ups_are_noisy(cluster, traits, best):
    cluster.traits = traits
    cluster.benchmark()
    cluster.select()
    summary = (cluster.plan.layout.reports / "summary.md").read_text()
    assert f"| end | {best} | 4.00x |" in summary
    assert ("100.0 (throttled)" in summary) == bool(traits)


def test_the_leaders_and_the_baselines_meet_in_one_comparison(cluster):
    cluster.benchmark()
    cluster.costs["eager"] = 440
    assert (cluster.select().workloads[0].baselines_us, cluster.comparisons) == (
        {"eager": 440},
        [{"v1", "v2", "eager"}],
    )


def test_when_a_leader_fails_the_next_in_line_moves_up(cluster):
    cluster.benchmark()
    cluster.once["v1"] = [None]
    assert (cluster.select().best, cluster.comparisons[-1]) == ("v2", {"v2", "v3", "eager"})


def test_a_leader_that_failed_once_stays_failed_until_it_is_judged_again(cluster):
    cluster.benchmark()
    cluster.once["v1"] = [None]
    assert [cluster.select().versions["v1"].verdict for _ in range(2)] == ["crashed"] * 2
    cluster.benchmark()
    assert cluster.select().best == "v1"


def test_a_version_that_stayed_out_does_not_win_because_the_comparison_ran_slow(cluster):
    cluster.costs |= {"v2": 101, "v3": 106}
    cluster.benchmark()
    cluster.costs |= {"v1": 108, "v2": 111}
    op = cluster.select()
    assert (op.best, op.workloads[0].best, cluster.timed["v3"]) == ("v1", "v1", 0)


def test_a_winner_holds_its_place_until_it_is_beaten(cluster):
    winners = []
    for cost in 99.5, 98.5, 99.5, 100.5, 101.5:
        cluster.costs["v2"] = cost
        cluster.benchmark()
        winners.append(cluster.select().best)
    assert winners == ["v1", "v2", "v2", "v2", "v1"]


def test_a_version_that_fails_on_the_new_card_loses_its_time_and_its_rank(cluster):
    cluster.benchmark(v1="B")
    cluster.once["v1"] = [None]
    op = cluster.select()
    assert (op.best, op.versions["v1"].verdict, set(op.workloads[0].versions_us)) == ("v2", "crashed", {"v2", "v3"})


def test_a_baseline_that_fails_on_the_new_card_is_left_without_times(cluster):
    cluster.benchmark(eager="B")
    cluster.once["eager"] = [None]
    op = cluster.select()
    assert (op.best, op.workloads[0].baselines_us, op.speedups) == ("v1", {}, {})


def test_a_job_on_another_model_of_card_fails_and_records_nothing(cluster, monkeypatch):
    cluster.benchmark()
    monkeypatch.setattr(InterpreterDevice, "model", "NVIDIA A100")
    with pytest.raises(MachineFault, match="was given an NVIDIA A100"):
        cluster.select()
    assert not cluster.op.records["select"].exists()


def test_a_regression_is_reported_after_two_more_timings_and_only_once(cluster):
    cluster.night()
    cluster.costs["v3"] = 330
    night = cluster.night()
    assert (findings(night), night.exit_status, cluster.timed) == ([("slower", "v3")], 3, {"v3": 2})
    assert (findings(cluster.night()), cluster.timed) == ([], {})


def test_one_disturbed_timing_is_no_regression(cluster):
    cluster.night()
    cluster.once["v3"] = [450]
    assert (findings(cluster.night()), cluster.timed) == ([], {"v3": 1})


@pytest.mark.parametrize("traits", [{"timer": "events"}, {"doubts": ["busy"]}])
def test_another_timer_or_a_busy_card_is_no_regression_and_hides_none(cluster, traits):
    cluster.night()
    cluster.traits, cluster.costs["v3"] = traits, 330
    assert findings(cluster.night()) == []
    cluster.traits = {}
    assert findings(cluster.night()) == [("slower", "v3")]


@pytest.mark.parametrize("is_throttled", [(False, True, False), (True, False, False), (True, True, True)])
def test_a_throttled_card_is_no_regression_and_hides_none(cluster, is_throttled):
    found = []
    for throttled, v3 in zip(is_throttled, (300, 300, 330), strict=True):
        cluster.traits = THROTTLED if throttled else {}
        cluster.costs = {name: us * (2 if throttled else 1) for name, us in (USUAL | {"v3": v3}).items()}
        found.append(findings(cluster.night()))
    assert found == [[], [], [("slower", "v3")]]


def test_a_slower_card_is_no_regression_and_hides_none(cluster):
    cluster.night()
    cluster.card = "B"
    assert findings(cluster.night()) == []
    cluster.card, cluster.costs["v3"] = "A", 330
    cluster.benchmark()
    cluster.select()
    cluster.card = "B"  # as when the job is tried again on another node
    assert (findings(cluster.compare()), cluster.timed) == ([("slower", "v3")], {"v3": 2, "eager": 2})


def test_a_version_that_fails_while_it_is_timed_again_is_newly_wrong(cluster):
    cluster.night()
    cluster.once["v3"] = [330, None]
    assert findings(cluster.night()) == [("wrong", "v3")]
