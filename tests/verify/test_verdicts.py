"""All the kernels of kernels.py are judged in one workspace."""

import multiprocessing
import re

import pytest

from support import ADD, DEVICES, GPU, Workspace, line_of
from verify.kernels import KERNELS, NORM, ON_GPU, OPS

FIXED = {"add": ADD, "norm": NORM}


def is_tried(name, device):
    return name in ON_GPU if device == GPU else not KERNELS[name].needs_gpu


@pytest.fixture(scope="module", params=DEVICES)
def judged(request, tmp_path_factory):
    workspace = Workspace(tmp_path_factory.mktemp("verdicts"), request.param)
    for op, (spec, reference) in OPS.items():
        if here := {name: k.source for name, k in KERNELS.items() if k.op == op and is_tried(name, request.param)}:
            workspace.add(op, spec, here, reference)
    # A verdict holds for any seed, but a reason tells of the call that showed the fault first.
    (workspace.run if request.param == GPU else workspace.judge)("seed=1")  # a GPU takes many jobs at once
    return workspace


def entry(judged, name):
    if not is_tried(name, judged.device):
        pytest.skip("tried on the other device")
    return judged.ops[KERNELS[name].op]["versions"][name]


@pytest.mark.parametrize("name", KERNELS)
def test_verdict_and_reason(judged, name):
    found = entry(judged, name)
    assert found["verdict"] == KERNELS[name].verdict, found
    assert re.search(KERNELS[name].reason, found["reason"] or ""), found


@pytest.mark.parametrize(
    ("name", "faulty_line", "lesson"),
    [
        ("unmasked_store", "tl.store", "of out_ptr"),
        ("padded_variance", "variance = ", "passes when N is a power of two"),
        ("ignored_stride", "tl.load", "passes when x is contiguous"),
    ],
)
def test_the_message_leads_to_the_faulty_line(judged, name, faulty_line, lesson):
    found = entry(judged, name)
    (sentence,) = [text for text in (found["reason"], *found["hints"]) if lesson in text]
    lines = re.search(rf"\({name}\.py:([\d, ]+)\)", sentence)[1].split(", ")
    assert str(line_of(KERNELS[name].source, faulty_line)) in lines


def test_what_the_compiler_refuses_has_not_run(judged):
    assert entry(judged, "compiler_refuses")["stage"] == "run"


ALONE = """
import os, runpy, sys
os.dup2(os.open(errors, os.O_WRONLY | os.O_CREAT), 2)
sys.modules["kernelmill"], sys.argv = None, arguments
sys.path.insert(0, os.path.dirname(arguments[0]))
runpy.run_path(arguments[0], run_name="__main__")
"""


def repro(judged, name, errors, *arguments):
    """Runs it where importing kernelmill is an error. Returns its status and its complaints."""
    forks = multiprocessing.get_context("forkserver")
    forks.set_forkserver_preload(["torch", "ml_dtypes"])  # not Triton, which the script has to set up
    arguments = [str(word) for word in (judged.root / entry(judged, name)["repro"], *arguments)]
    process = forks.Process(target=exec, args=[ALONE, {"errors": errors, "arguments": arguments}])
    process.start()
    process.join()
    return process.exitcode, errors.read_text()


@pytest.mark.parametrize(
    ("name", "complaint"),
    [
        ("unmasked_store", "writes memory that is not its own"),
        ("padded_variance", "FAILS: .* values off"),
        ("ignored_stride", "FAILS: .* values off"),
        ("one_percent_high", "FAILS: .*(allowed bias|mean error)"),
        ("reuses_its_result", "FAILS: returns an input, or an earlier result"),
        ("gives_up_later", "FAILS: .* values off"),
        ("one_config_is_wrong", "FAILS: .* values off"),
        ("launched_early_without_a_wait", "TooEarly.*reads x_ptr"),
    ],
)
def test_the_repro_fails_as_described_until_the_kernel_is_mended(judged, tmp_path, name, complaint):
    (tmp_path / "mended.py").write_text(FIXED[KERNELS[name].op])
    status, said = repro(judged, name, tmp_path / "faulty.log")
    assert status == 1 and re.search(complaint, said), said
    status, said = repro(judged, name, tmp_path / "mended.log", tmp_path / "mended.py")
    assert status == 0, said


def test_the_log_says_what_was_not_covered(judged):
    log = judged.report("triton_total_log.md")
    assert "Covered: bfloat16, float32" in log
    assert ("M from 1 to 70000" if judged.device == GPU else "[70000, 1], for want of room or time") in log
    assert judged.device == GPU or "only a GPU shows them" in log
