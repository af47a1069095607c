from contextlib import ExitStack

import pytest

from kernelmill.execution.gpus import jobs_per_gpu, take_gpu
from kernelmill.execution.host import find_gpu, find_gpus

CARDS = {"GPU-aa": "0", "GPU-cc": "2"}


@pytest.fixture(autouse=True)
def host(tmp_path, monkeypatch):
    rows = ["0, GPU-aa, A", "1, GPU-bb, B", "2, GPU-cc, A"]
    (tmp_path / "nvidia-smi").write_text("#!/bin/sh\n" + "".join(f"echo '{row}, 580.1, 100'\n" for row in rows))
    (tmp_path / "nvidia-smi").chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setenv("KERNELMILL_LOCK_DIR", str(tmp_path))
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)


@pytest.mark.parametrize(
    ("visible", "name", "used"),
    [
        (None, "A", ["GPU-aa", "GPU-cc"]),
        ("0", "A", ["0"]),
        ("1,0", "B", ["1"]),
        ("2, 1, GPU-a", "A", ["2", "GPU-a"]),
        ("GPU-b", "B", ["GPU-b"]),
        ("0,7,2", "A", ["0"]),
        ("0,", "A", ["0"]),
        ("", None, []),
        ("-1", None, []),
    ],
)
def test_the_first_visible_card_is_used_and_the_others_of_its_model(monkeypatch, visible, name, used):
    if visible is not None:
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    assert (getattr(find_gpu(), "name", None), list(find_gpus())) == (name, used)


@pytest.mark.parametrize("memory_mib", [81559, 143771])
def test_the_other_jobs_leave_room_for_a_case_past_32_bits(memory_mib):
    """As seen of softmax on an H100, where sixteen jobs at once ran out of memory."""
    each_gib, largest_case_gib = 4.8, 17 + 9 + 4
    assert memory_mib / 2 < ((jobs_per_gpu(memory_mib) - 1) * each_gib + largest_case_gib) * 1024 < memory_mib


def test_a_small_card_still_takes_a_contest():
    assert jobs_per_gpu(8192) == 2


def test_jobs_spread_evenly_and_one_that_ends_makes_room():
    with ExitStack() as jobs:
        with take_gpu(CARDS) as first:
            assert [first, *(jobs.enter_context(take_gpu(CARDS)) for _ in range(3))] == ["0", "2", "0", "2"]
        assert jobs.enter_context(take_gpu(CARDS)) == "0"


def test_an_op_keeps_its_card_however_busy_and_moves_when_that_is_gone(tmp_path):
    home, other = tmp_path / "op" / "_card", tmp_path / "other" / "_card"
    with take_gpu(CARDS, home) as first, take_gpu(CARDS, home) as second, take_gpu(CARDS, other) as third:
        assert (first, second, third) == ("0", "0", "2")
    with take_gpu({"GPU-cc": "2", "GPU-dd": "3"}, home) as moved:
        assert moved == "2"
    with take_gpu(CARDS, home) as later:
        assert later == "2"
