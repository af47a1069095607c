"""Tuning, on a stand-in GPU whose clock counts bytes."""

import contextlib
import csv
import json

import pytest

from kernelmill.authoring.checking import check_of
from kernelmill.authoring.workbench import Workbench
from kernelmill.records.tuning import METHOD, SavedTuning
from support import ADD, ADD_SPEC, INTERPRETER, StandIns, Workspace, edited

SPEC = edited(ADD_SPEC, "[float32, bfloat16]", "[float32]", "{N: 3000, dtype: float32}", "{N: 3072}\n  - {N: 1024}")

# Each reads the first AGAIN elements of x a second time, and stops at STOP(n).
CONFIGS = {
    "slow": {"again": 4096},
    "right": {"again": 1024},
    "half_done": {"again": 0, "stop": 512},
    "whole_blocks": {"again": 0, "round": 1024},  # the fastest, and right on both workloads
    "dies": {"exit": 1},
}
TUNABLE = edited(
    ADD,
    "n, BLOCK: tl",
    "n, again, BLOCK: tl",
    "x + y",
    "x + y + tl.load(x_ptr + offs, (offs < n) & (offs < again), 0.0) * 0",
    "def solve(x, y):",
    f"CONFIGS = {list(CONFIGS.values())}\n\n\ndef solve(x, y, config=None):\n"
    '    config = config or {"again": 2048}\n    if "exit" in config:\n        __import__("os")._exit(1)',
    "    n = x.numel()",
    '    n = min(x.numel() - x.numel() % config.get("round", 1), config.get("stop", 9999))',
    "out, n, BLOCK=",
    'out, n, config["again"], BLOCK=',
)


@pytest.fixture(scope="module")
def cards(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        yield StandIns(tmp_path_factory.mktemp("cards"), patch)


@pytest.fixture(scope="module")
def tuned(cards, tmp_path_factory):
    workspace = Workspace(tmp_path_factory.mktemp("tuned"), StandIns.LABEL).add("add", SPEC, {"v1": TUNABLE})
    workspace.run()
    return workspace


def saved_in(workspace):
    return workspace.root / "reports" / workspace.device / "tuning" / "add" / "v1.json"


def skipped_by(tuning):
    return {list(CONFIGS)[entry["config"]]: entry["verdict"] for entry in tuning["skipped"]}


def test_the_fastest_right_config_wins_and_is_what_gets_timed(tuned):
    tuning = json.loads(saved_in(tuned).read_text())["tuning"]
    assert skipped_by(tuning) == {"half_done": "wrong", "whole_blocks": "wrong", "dies": "crashed"}
    screening = tuning["heats_us"]["0"]
    assert (
        min(screening.keys() - {"2"}, key=screening.get) == "3"
    )  # half_done can pass a heat, on an earlier call's result
    (winner,) = tuning["winners"].values()  # on the small workload all three read x twice, and the default stays
    large, small = tuned.ops["add"]["workloads"]
    assert (large["versions_configs"], small["versions_configs"]) == ({"v1": CONFIGS["right"]}, {})
    assert large["versions_us"]["v1"] == pytest.approx(winner["us"], rel=0.01) and winner["us"] < winner["default_us"]
    assert "| again=0 round=1024 | float32 | wrong | x = float32[" in tuned.report("triton_add_log.md")


def test_the_csv_has_a_row_for_each_contender_and_workload(tuned):
    rows = list(csv.DictReader(tuned.report("results.csv").splitlines()))
    assert [(row["name"], row["axis:N"]) for row in rows] == [
        (name, size) for size in ("3072", "1024") for name in ("v1", "eager", "compile")
    ]
    assert float(rows[0]["median_us"]) == tuned.ops["add"]["workloads"][0]["versions_us"]["v1"]
    assert (rows[0]["config"], rows[3]["config"]) == ("again=1024", "")


def tune_again(workspace, *config):
    for record in [] if config else workspace.root.glob("results/*/add/v1/*/tune.json"):
        record.unlink()
    workspace.run(*config, flags=["--until", "tune"])
    return next(line["result"] for line in reversed(workspace.journal) if line["stage"] == "tune")


def test_saved_winners_spare_the_search_but_not_the_judging(tuned, cards, tmp_path):
    workspace = tuned.copy_to(tmp_path / "copy")
    cards.set()
    assert "from the saved search" in tune_again(workspace) and not cards.events("timed")
    saved = json.loads(saved_in(workspace).read_text())
    saved["tuning"]["winners"]["0"]["config"] = 3
    saved_in(workspace).write_text(json.dumps(saved))
    assert "saved" not in tune_again(workspace)
    assert json.loads(saved_in(workspace).read_text())["tuning"]["winners"]["0"]["config"] == 1


def test_winners_that_an_earlier_method_of_timing_chose_open_but_are_searched_again(tuned, tmp_path):
    workspace = tuned.copy_to(tmp_path / "copy")
    saved = json.loads(saved_in(workspace).read_text())
    del saved["method"]
    saved_in(workspace).write_text(json.dumps(saved))
    assert SavedTuning.read(saved_in(workspace)).tuning.winners
    assert "saved" not in tune_again(workspace)
    assert SavedTuning.read(saved_in(workspace)).method == METHOD


@pytest.mark.slow
def test_a_search_on_a_throttled_card_is_used_but_not_saved(tuned, cards, tmp_path):
    workspace = tuned.copy_to(tmp_path / "copy")
    saved_in(workspace).unlink()
    cards.set(mhz=990, throttling="heat")
    told = tune_again(workspace)
    cards.set()
    assert "the default is beaten on 1" in told and not saved_in(workspace).exists()


@pytest.mark.slow
def test_a_search_in_which_only_a_finalist_was_throttled_is_not_saved(cards, tmp_path):
    spec = edited(SPEC, "\n  - {N: 1024}", "")
    one_config = edited(TUNABLE, "\n\n\ndef solve", "[1:2]\n\n\ndef solve")
    workspace = Workspace(tmp_path, StandIns.LABEL).add("add", spec, {"v1": one_config})
    workspace.run(flags=["--until", "validate"])
    screening, there_and_back = (
        [1980, 1980],
        [1980, 990, 990, 1980],
    )  # the default starts, and the order turns each round
    cards.set(mhz=screening + there_and_back * 50, throttling="heat")
    told = tune_again(workspace)
    cards.set()
    assert told == "1 config; the default is beaten on 0 of 1 workload" and not saved_in(workspace).exists()


def test_retune_forgets_the_saved_search(tuned, tmp_path):
    workspace = tuned.copy_to(tmp_path / "copy")
    workspace.run("retune=true", flags=["--until", "environment"])
    assert not saved_in(workspace).exists() and not list(workspace.root.glob("results/*/add/v1/*/tune.json"))


def test_without_a_clock_bad_configs_are_listed_and_other_uses_of_the_name_are_let_be(tmp_path):
    other = edited(ADD, "def solve", "CONFIGS = [triton.Config({})]  # one config\n\n\ndef solve")
    few = edited(TUNABLE, "\n\n\ndef solve", "[1:3]\n\n\ndef solve")
    workspace = Workspace(tmp_path, INTERPRETER).add("add", SPEC, {"v1": few, "v2": other})
    workspace.judge()
    assert workspace.verdicts("add") == {"v1": "passed", "v2": "passed"} and not saved_in(workspace).exists()
    assert {line["version"]: line["result"] for line in workspace.journal if line["stage"] == "tune"} == {
        "v1": "2 configs, 1 skipped; none can win without a GPU",
        "v2": "not tuned: CONFIGS is not a list of dicts",
    }
    with contextlib.chdir(workspace.root):
        check = check_of(Workbench([f"device={INTERPRETER}", "container=off"]).results("add"), "v1")
    assert "Tuning: 2 configs, 1 skipped" in check.in_words(str)
