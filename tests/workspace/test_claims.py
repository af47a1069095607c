"""Each process here takes itself for another host, on which flock fails or does not reach the others."""

import subprocess
import sys

import pytest

WRITES = """
import errno, fcntl, os, platform, sys, time
from pathlib import Path
from kernelmill.workspace import claims, turn
host, locks, rounds = sys.argv[1:]
platform.node, flock = lambda: host, fcntl.flock
claims._BEAT_S, claims._DEAD_S, claims._POLL_S = 0.05, 1.5, 0.02

def in_workspace(file, mode):
    if ".snakemake" not in os.readlink(f"/proc/self/fd/{file if isinstance(file, int) else file.fileno()}"):
        flock(file, mode)
    elif locks == "fail":
        raise OSError(errno.ENOLCK, "No locks available")

fcntl.flock = in_workspace
for at in range(int(rounds)):
    with turn.take_turn("add") if at % 2 else turn.take_turn():
        Path("writing").touch(exist_ok=False)
        time.sleep(2 if host == "slow" else 0.01)
        Path("writing").unlink()
        if host == "killed":
            os._exit(0)
"""


def together(folder, *processes):
    started = [subprocess.Popen([sys.executable, "-c", WRITES, *map(str, each)], cwd=folder) for each in processes]
    return [process.wait(120) for process in started]


@pytest.mark.parametrize(("locks", "hosts"), [("are local", "abc"), ("fail", "aab")])
def test_two_runs_never_write_at_once(tmp_path, locks, hosts):
    assert together(tmp_path, ("slow", locks, 1), *((host, locks, 20) for host in hosts)) == [0] * 4


def test_the_claim_of_a_killed_run_on_another_host_lapses(tmp_path):
    assert together(tmp_path, ("killed", "fail", 1)) == [0] and list(tmp_path.glob(".snakemake/*/hosts/killed*"))
    assert together(tmp_path, ("a", "fail", 1)) == [0] and not list(tmp_path.glob(".snakemake/*/hosts/*"))
