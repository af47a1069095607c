"""The whole workflow with times, on a host with three stand-in GPUs of which two are visible."""

import json
from datetime import datetime
from itertools import accumulate

import pytest

from kernelmill.authoring.workbench import Workbench
from kernelmill.export.selection import select_from
from kernelmill.records.op import Behaviour
from support import ADD, ADD_SPEC, WRONG, StandIns, Workspace, edited

SPEC = edited(ADD_SPEC, "[float32, bfloat16]", "[float32]") + (
    "  - {N: 2}\nbaselines: {subtract: torch.sub, absent: no_such.library}\n"
)


def reading_again(share):
    """Reads so much of x a second time."""
    again = f"tl.load(x_ptr + offs, offs < n * {share}, 0.0) * 0"
    return edited(ADD, "x + y", f"x + y + {again}")


VERSIONS = {"v1": reading_again(0.5), "v2": reading_again(0.01), "v3": ADD, "v4": WRONG}


@pytest.fixture(scope="module")
def cards(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        found = StandIns(tmp_path_factory.mktemp("cards"), patch, count=3, memory_mib=8192)
        patch.setenv("CUDA_VISIBLE_DEVICES", "2,1")
        yield found


@pytest.fixture(scope="module")
def first_run(cards, tmp_path_factory):
    workspace = Workspace(tmp_path_factory.mktemp("timed"), StandIns.LABEL).add("add", SPEC, VERSIONS)
    cards.set(power_w=650, throttling="heat")
    printed = workspace.run(flags=["--cores", "8"])
    return workspace, printed, cards.events("hosted"), cards.events("timed")


@pytest.fixture
def timed(first_run, cards, tmp_path):
    cards.set()
    return first_run[0].copy_to(tmp_path / "copy")


def record(workspace, pattern):
    paths = workspace.root.glob(f"results/*/add/{pattern}.json")
    return json.loads(max(paths, key=lambda path: path.stat().st_mtime).read_text())


def test_versions_within_a_percent_tie_and_the_earlier_is_named(first_run):
    workspace, printed, *_ = first_run
    op = workspace.ops["add"]
    assert (op["best"], op["tied"], op["basis"]) == ("v2", ["v3"], "time")
    assert (op["workloads"][0]["best"], op["workloads"][0]["tied"]) == ("v2", ["v3"])
    assert all("v2, tied with v3" in text for text in (printed, workspace.report("summary.md")))
    assert "v2 ties with v3" in workspace.report("triton_add_log.md")


def test_the_reports_show_the_spread_the_bound_and_the_state_of_the_card(first_run):
    workspace = first_run[0]
    large, small = workspace.ops["add"]["workloads"]
    assert (large["bound"], small["bound"]) == ("memory", "launch")
    time, samples = large["versions_times"]["v2"], record(workspace, "_op/*/select")["head_to_head"]["v2"]["0"]
    assert time["min_us"] <= time["low_us"] + 0.02 < time["median_us"] + 0.02 and time["median_us"] < time["high_us"]
    assert (time["median_us"], time["samples"]) == (large["versions_us"]["v2"], len(samples["samples_us"]))
    log = workspace.report("triton_add_log.md")
    assert f"{time['low_us']:.2f} to {time['high_us']:.2f}" in log
    assert "1980 to 1980 MHz, memory at 2619 MHz, up to 650 W, throttled by heat" in log


def test_baselines_are_checked_and_one_that_is_not_installed_is_absent(first_run):
    workspace = first_run[0]
    op = workspace.ops["add"]
    assert set(op["workloads"][0]["baselines_us"]) == {"eager", "compile", "subtract"}
    assert (op["absent_baselines"], list(op["inexact_baselines"])) == (
        {"absent": "no_such is not installed"},
        ["subtract"],
    )
    assert "subtract is timed, but would not pass" in workspace.report("summary.md")
    assert "`float32_matmul_precision=highest " in workspace.report("triton_add_log.md")


def test_no_more_jobs_run_at_once_than_the_cards_have_memory_for(first_run):
    """Two GPUs of 8 GB take two each, however many cores there are."""
    weights = {"environment": 1, "spec": 1, "run": 1, "validate": 1, "benchmark": 1, "baselines": 2, "select": 2}
    changes = []
    for line in first_run[0].journal:
        ended, weight = datetime.fromisoformat(line["time"]).timestamp(), weights.get(line["stage"], 0)
        changes += [(ended - line["seconds"], weight), (ended, -weight)]
    assert 2 < max(accumulate(change for _, change in sorted(changes))) <= 4


def test_the_visible_cards_share_the_jobs_and_one_of_them_takes_all_the_times(first_run):
    workspace, _, hosted, timed = first_run
    assert {event["hosted"] for event in hosted} == {"GPU-1", "GPU-2"}
    home = (workspace.root / "results" / StandIns.LABEL / "add" / "_card").read_text()
    assert {event["card"] for event in timed if event["timed"] in VERSIONS} == {home}
    selection = record(workspace, "_op/*/select")
    tables = [*selection["head_to_head"].values(), *selection["baselines"].values()]
    assert {timing["gpu"] for table in tables for timing in table.values()} == {home}


@pytest.mark.slow
def test_a_new_version_far_behind_leaves_the_leaders_times_and_an_equal_one_leaves_the_winner(timed, cards):
    before = timed.ops["add"]["workloads"][0]["versions_us"]
    slow = edited(
        ADD, "    return out", "    kernel[(triton.cdiv(n, 1024),)](x, y, out, n, BLOCK=1024)\n    return out"
    )
    timed.add("add", SPEC, {"v5": slow}).run()
    assert {event["timed"] for event in cards.events("timed")} == {"v5"}
    assert timed.ops["add"]["workloads"][0]["versions_us"].items() > before.items()
    timed.add("add", SPEC, {"v0": edited(ADD, "x + y", "y + x")}).run()
    assert (timed.ops["add"]["best"], timed.ops["add"]["tied"]) == ("v2", ["v0", "v3"])


@pytest.mark.slow
def test_without_cupti_every_figure_is_labelled_and_cupti_can_be_demanded(cards, tmp_path):
    cards.set(cupti=False)
    workspace = Workspace(tmp_path, StandIns.LABEL).add("add", SPEC.partition("  - {N: 2}")[0], {"v1": ADD})
    assert "Timed with CUDA events, not CUPTI: CUPTI gave 0" in workspace.run()
    (workload,) = workspace.ops["add"]["workloads"]
    times = workload["versions_times"] | workload["baselines_times"]
    assert {name: time["timer"] for name, time in times.items()} == dict.fromkeys(["v1", "eager", "compile"], "events")
    assert f"{workload['versions_us']['v1']:.1f} (events)" in workspace.report("triton_add_log.md")
    assert "timer=cupti, but CUPTI gave 0" in workspace.run("timer=cupti", flags=["--retries", "0"], succeeds=False)


def test_a_workload_is_timed_in_its_layouts_and_one_too_large_is_neither_ranked_nor_exported(
    cards, tmp_path, monkeypatch
):
    spec = edited(ADD_SPEC, "[N]", "[2, N]", ", bfloat16", "", "dtype: float32}", "layouts: {y: transposed}}")
    spec += "  - {N: 5000}\n"
    slower_if_transposed = edited(
        reading_again("1 * y_step"), "n, BLOCK: ", "n, y_step, BLOCK: ", "n, BLOCK=", "n, step, BLOCK="
    )
    kernel = edited(slower_if_transposed, "    x, y = x.cont", "    step = int(y.stride(1) == 2)\n    x, y = x.cont")
    cards.set(elements=8000)  # as on a GPU of 12 GB, the judge has no room for the second workload
    others = {"v2": edited(kernel, "x + y", "y + x"), "v3": WRONG}
    workspace = Workspace(tmp_path, StandIns.LABEL).add("add", spec, {"v1": kernel, **others})
    workspace.judge()
    first, _ = workspace.ops["add"]["workloads"]
    assert first["versions_us"]["v1"] == pytest.approx(4 * 6000 * 4 / 500 + 1, rel=0.02)  # with its fourth pass
    summary = workspace.report("summary.md")
    assert "N=3000 float32, y transposed" in summary and "v1 (on 1 of 2 workloads)" in summary
    assert "The ranking does not cover N=5000 float32" in summary
    monkeypatch.chdir(workspace.root)
    results = Workbench([f"device={StandIns.LABEL}", "container=off"]).results("add")
    assert 6000 <= select_from(results, lambda _: Behaviour()).most_elements < 10000
