import os
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

from kernelmill.execution.process.client import Child
from support import CHECKOUT


@pytest.fixture(autouse=True)
def importable_targets(monkeypatch):
    monkeypatch.setenv("PYTHONPATH", f"{Path(__file__).parent}:{CHECKOUT / 'pipeline'}", prepend=":")
    monkeypatch.setenv("KERNELMILL_IDLE_S", "2")


def introduction():
    with Child("targets:introduce", sys.__stderr__.fileno()) as child:
        words = child.channel.recv_bytes().decode().split()
        assert child.wait(30) == 0
    return words


def assert_they_end(pids):
    _, alive = psutil.wait_procs([psutil.Process(pid) for pid in pids if psutil.pid_exists(pid)], timeout=30)
    assert all(process.status() == psutil.STATUS_ZOMBIE for process in alive)


def test_one_warm_server_serves_all_exits_when_idle_and_is_started_again():
    first = introduction()
    assert first[1:] == ["True", "[]"]  # torch is imported, and the child's folder is its own
    assert introduction() == first
    assert_they_end([int(first[0])])
    assert introduction()[0] != first[0]


def test_the_work_dies_with_its_client():
    script = (
        "from kernelmill.execution.process.client import Child; child = Child('targets:linger', 2); "
        "print(child.channel.recv_bytes().decode(), flush=True); input()"
    )
    with subprocess.Popen([sys.executable, "-c", script], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as client:
        pids = [int(word) for word in client.stdout.readline().split()]
        assert len(pids) == 2 and all(map(psutil.pid_exists, pids))
        os.kill(client.pid, 9)
    assert_they_end(pids)
