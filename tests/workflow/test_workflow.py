"""The real workflow on tiny workspaces."""

import os
import re
import shutil

import pytest

from support import ADD, ADD_SPEC, DEVICES, GPU, INTERPRETER, THREE_ADDS, WRONG, Workspace, edited

STAGES = ["write", "run", "validate", "benchmark"]


def chain(*versions):
    return {(stage, version) for stage in STAGES for version in versions} | {("select", None)}


@pytest.fixture(scope="module")
def first_run(tmp_path_factory):
    workspace = Workspace(tmp_path_factory.mktemp("finished"), INTERPRETER).add("add", ADD_SPEC, THREE_ADDS)
    return workspace, workspace.run("strict=true")


@pytest.fixture
def finished(first_run, tmp_path):
    """A copy of a workspace whose one op is at its end."""
    return first_run[0].copy_to(tmp_path / "a copy")


def test_without_a_gpu_the_best_is_provisional_and_nothing_has_a_time(first_run):
    workspace, printed = first_run
    op = workspace.ops["add"]
    assert (op["state"], op["best"], op["basis"]) == ("end", "v1", "traffic")
    (workload,) = op["workloads"]
    assert (workload["axes"], workload["versions_us"], workload["baselines_us"]) == ({"N": 3000}, {}, {})
    assert workload["versions_traffic"] == dict.fromkeys(THREE_ADDS, 1.0)
    for text in printed, workspace.report("summary.md"), workspace.report("triton_add_log.md"):
        assert "v1 (provisional)" in text and "No GPU" in text
    assert ADD in workspace.report("triton_add_log.md")
    assert "steps (100%) done" in printed and "Finished jobid" not in printed
    assert printed.count("running on the host") == 1 and "on the host" in workspace.report("summary.md")
    assert printed.endswith("Summary: reports/cpu-interpreter/summary.md\n")


def test_the_journal_has_a_line_for_each_stage_in_order(first_run):
    journal = first_run[0].journal
    assert [line["stage"] for line in journal if line["version"] == "v2"] == STAGES
    assert all(line["time"] and line["arguments"] and line["result"] for line in journal)
    assert [journal[-1][key] for key in ("stage", "state_before", "state_after")] == ["select", "evaluation", "end"]


def test_a_touch_or_a_note_judges_nothing_again(finished):
    for file in (finished.root / "specs").rglob("*.*"):
        file.touch()
    printed = finished.run()
    assert "Nothing to be done" in printed and "v1 (provisional)" in printed
    finished.add("add", ADD_SPEC + "versions:\n  - {file: v1.py, note: a | b <i>}\n")
    finished.run()
    assert finished.new_work() == set()
    assert r"a \| b &lt;i>" in finished.report("triton_add_log.md")


def test_an_edit_with_an_old_mtime_is_noticed_and_undoing_it_costs_nothing(finished):
    file = finished.file("add", "v1.py")
    file.write_text(WRONG)
    os.utime(file, (0, 0))
    assert "\nvalidate " in finished.run(flags=["--dry-run"])
    finished.run()
    assert finished.new_work() == chain("v1")
    assert (finished.verdicts("add")["v1"], finished.ops["add"]["best"]) == ("wrong", "v2")
    file.write_text(ADD)
    finished.run()
    assert (finished.new_work(), finished.ops["add"]["best"]) == (set(), "v1")


@pytest.mark.slow
def test_a_deleted_version_leaves_the_reports_and_a_renamed_copy_does_not_replace_it(finished):
    finished.file("add", "v3.py").unlink()
    finished.add("add", ADD_SPEC, {"it's {new}": edited(ADD, "offs", "places")})
    printed = finished.run("strict=true", succeeds=False)
    op = finished.ops["add"]
    assert finished.new_work() == chain("it's {new}")
    assert (op["state"], op["best"], op["versions"]["v1"]["same_as"]) == ("write", None, "it's {new}")
    assert "v3" not in finished.report("triton_add_log.md") + finished.report("summary.json")
    assert all("needs 1 more distinct version" in text for text in (printed, finished.report("summary.md")))
    finished.run()


def test_a_deleted_record_is_made_again(finished):
    next(finished.root.glob("results/*/add/v2/*/validate.json")).unlink()
    finished.run()
    assert finished.new_work() == {("validate", "v2"), ("benchmark", "v2"), ("select", None)}


@pytest.mark.slow
def test_a_limited_run_keeps_the_other_ops_in_the_summary(finished):
    finished.add("other", ADD_SPEC, {"v1": ADD}).add("later", ADD_SPEC, {"v1": ADD}).add("empty", ADD_SPEC)
    finished.run("ops=other,empty")
    states = {name: op["state"] for name, op in finished.ops.items()}
    assert states == {"add": "end", "empty": "start", "later": "evaluation", "other": "write"}
    assert finished.verdicts("other") == {"v1": "passed"}
    shutil.rmtree(finished.root / "specs/other")
    finished.run("ops=add", "strict=true")
    assert "other" not in finished.ops and not list(finished.root.glob("reports/*/*other*"))
    assert 'names "ad", which is not in specs/' in finished.run("ops=ad", succeeds=False)


def test_a_broken_spec_stops_its_own_op_alone_on_every_run(finished):
    finished.add("broken", edited(ADD_SPEC, "dtypes", "dtyps"), {"v1": ADD}).add("add", ADD_SPEC, {"v4": WRONG})
    for _ in range(2):
        assert 'specs/broken/spec.yaml:6: unknown key "dtyps"' in finished.run(succeeds=False)
    assert "dtyps" in finished.ops["broken"]["error"]
    assert (finished.ops["add"]["state"], finished.verdicts("add")["v4"]) == ("end", "wrong")


@pytest.mark.parametrize(
    ("body", "message"),
    [("x.nope()", "specs/bad/reference.py:2: the reference failed: AttributeError"), ("x * 0", "zeros would pass")],
)
def test_a_bad_reference_is_the_specs_fault_and_gives_no_verdict(finished, body, message):
    spec, kernel = edited(ADD_SPEC, "reference: torch.add\n", ""), edited(ADD, "x + y", "x * 0")
    finished.add("bad", spec, {"v1": kernel}, f"def reference(x, y):\n    return {body}\n")
    assert message in finished.run(flags=["--retries", "0"], succeeds=False)
    assert message in finished.ops["bad"]["error"]
    assert (finished.verdicts("bad"), finished.ops["add"]["state"]) == ({"v1": None}, "end")


@pytest.mark.slow
def test_a_fault_of_the_machine_is_retried_and_never_a_verdict(finished, tmp_path):
    full = tmp_path / "the disk is full"
    full.touch()
    finished.add(
        "add",
        ADD_SPEC,
        {"v4": f"import os\nif os.path.exists({str(full)!r}):\n    os.write(os.open('/dev/full', 1), b'!')\n{ADD}"},
    )
    finished.run(succeeds=False)
    assert sum("No space left" in line["result"] for line in finished.journal) == 3
    assert (finished.verdicts("add")["v4"], finished.ops["add"]["state"]) == (None, "evaluation")
    full.unlink()
    finished.run()
    assert (finished.verdicts("add")["v4"], finished.ops["add"]["error"]) == ("passed", None)


@pytest.mark.slow
def test_a_failing_case_is_kept_and_tried_early_whatever_the_seed(finished):
    rare = edited(ADD, "    return out", "    return out.zero_() if 2000 < n <= 3000 else out")
    finished.add("add", ADD_SPEC, {"v4": rare}).run()
    kept = finished.ops["add"]["versions"]["v4"]["failure"]["case"]["axes"]["N"]
    assert kept != 3000  # the workload's, which every validation has
    early = edited(
        ADD, "    return out", f"    SEEN.add(n)\n    assert {kept} in SEEN or len(SEEN) < 6\n    return out"
    )
    finished.add("add", ADD_SPEC, {"v4": f"SEEN = set()\n{early}"}).run()
    assert finished.verdicts("add")["v4"] == "passed"


@pytest.mark.slow
def test_a_seed_can_be_passed_back(workspace):
    workspace.add("add", ADD_SPEC, {"v1": ADD}).run("seed=7")
    assert "from seed 7;" in workspace.report("triton_add_log.md")


@pytest.mark.skipif(GPU != "nvidia-none", reason="needs a host without a GPU")
def test_a_gpus_label_without_that_gpu_fails_and_touches_no_other_device(finished):
    before = finished.report("summary.json")
    printed = Workspace(finished.root, "nvidia-h200").run(flags=["--retries", "0"], succeeds=False)
    assert "CUDA" in printed
    assert finished.report("summary.json") == before


@pytest.mark.parametrize("device", DEVICES)
def test_a_hang_is_tried_twice_and_the_run_goes_on(tmp_path, device):
    on_host = edited(ADD, "    n = x.numel()", "    n = x.numel()\n    while n:\n        print('still here')")
    # Bounded, at minutes, so that a GPU is never left spinning.
    spin = "    for _ in range(2**30):\n        tl.atomic_add(out_ptr, 0.0, sem='acq_rel')\n    x = tl.load"
    workspace = Workspace(tmp_path, device).add(
        "add", ADD_SPEC, {"host": on_host, "device": edited(ADD, "    x = tl.load", spin)}
    )
    workspace.run("timeout=2")
    assert workspace.verdicts("add") == {"device": "timeout", "host": "timeout"}
    assert "did not finish in 2 s (host.py:1" in workspace.ops["add"]["versions"]["host"]["reason"]
    assert [log.read_text().count("once more, alone") for log in tmp_path.glob("results/*/add/*/*/run.log")] == [1, 1]
    assert {line["result"] for line in workspace.journal if line["stage"] == "benchmark"} == {"skipped. timeout at run"}


@pytest.mark.gpu
def test_on_a_gpu_versions_and_baselines_are_timed_and_a_new_version_leaves_the_baselines_alone(tmp_path):
    spec = edited(ADD_SPEC, "3000", "4194304") + "baselines: {subtract: torch.sub, absent: no_such.library}\n"
    slow = edited(ADD, "    return out", "    return out" + ".clone()" * 9)
    workspace = Workspace(tmp_path, GPU).add("add", spec, {"v1": slow, "v2": WRONG, "v3": ADD})
    workspace.run("strict=true")
    op = workspace.ops["add"]
    (workload,) = op["workloads"]
    assert (op["best"], op["basis"], workload["best"], workload["bytes"]) == ("v3", "time", "v3", 3 * 4 * 4194304)
    assert (set(workload["versions_us"]), set(workload["baselines_us"])) == (
        {"v1", "v3"},
        {"eager", "compile", "subtract"},
    )
    assert "No times for absent" in workspace.report("triton_add_log.md")
    workspace.new_work()
    workspace.add("add", spec, {"v4": "def solve(): ..."}).run()
    assert workspace.new_work() == chain("v4")


@pytest.mark.gpu
def test_times_from_another_card_are_taken_again_before_they_are_compared(tmp_path):
    workspace = Workspace(tmp_path, GPU).add("add", edited(ADD_SPEC, "3000", "4194304"), THREE_ADDS)
    workspace.run()
    for path in [
        *tmp_path.glob("results/*/add/*/*/benchmark.json"),
        *tmp_path.glob("results/*/add/*/*/baselines.json"),
    ]:
        text = re.sub(r'"gpu": "[^"]*"', '"gpu": "another"', path.read_text())
        path.write_text(re.sub(r'"samples_us": \[[^]]*\]', '"samples_us": [1e6]', text))
    workspace.run()
    (workload,) = workspace.ops["add"]["workloads"]
    times = workload["versions_us"] | workload["baselines_us"]
    assert set(times) == {"v1", "v2", "v3", "eager", "compile"} and max(times.values()) < 1e6
