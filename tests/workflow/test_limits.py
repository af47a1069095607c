"""One bad kernel cannot take the host."""

import psutil
import pytest

from support import ADD, ADD_SPEC, INTERPRETER, Workspace

SETUP = "import subprocess, sys\n"
HOARD = """\
import time
held = []
for _ in range(40):
    held.append(b"!" * 50_000_000)
    time.sleep(0.05)
time.sleep(60)
"""
KERNELS = {
    "hoard": HOARD,
    "hoard_in_child": f"{SETUP}subprocess.run([sys.executable, '-c', {HOARD!r}], start_new_session=True)\n",
    "huge_file": "with open('dump', 'wb') as file:\n    file.seek(2**31)\n    file.write(b'!')\n",
    "flood": "for _ in range(100):\n    print('!' * 2**20)\nraise ValueError('after the flood')\n",
    "daemon": SETUP + "subprocess.run('setsid sleep 600 & echo $! >> {pids}', shell=True)\nraise ValueError\n",
}


@pytest.fixture(scope="module")
def judged(tmp_path_factory):
    root = tmp_path_factory.mktemp("limits")
    versions = {name: source.replace("{pids}", str(root / "pids")) + ADD for name, source in KERNELS.items()}
    workspace = Workspace(root, INTERPRETER).add("add", ADD_SPEC, versions)
    workspace.judge("memory=1")
    return workspace


@pytest.mark.parametrize(
    ("version", "reason"),
    [
        ("hoard", "took more than 1 GB of the host's memory"),
        ("hoard_in_child", "took more than 1 GB of the host's memory"),
        ("huge_file", "File too large"),
        ("flood", "after the flood"),
    ],
)
def test_it_is_stopped_and_told_why(judged, version, reason):
    entry = judged.ops["add"]["versions"][version]
    assert entry["verdict"] == "crashed" and reason in entry["reason"]


def test_only_the_end_of_its_output_is_kept(judged):
    assert 0 < next(judged.root.glob("results/*/add/flood/*/run.log")).stat().st_size < 2**16


def test_a_process_that_it_has_set_free_ends_with_it(judged):
    pids = [int(word) for word in (judged.root / "pids").read_text().split()]
    assert pids and not any(map(psutil.pid_exists, pids))
