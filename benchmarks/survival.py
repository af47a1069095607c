"""Kills runs at random moments and overlaps others, and checks that all end as an undisturbed run does.

    python benchmarks/survival.py

Each run has a new workspace with the example op, a wrong kernel and a crashing one. A kill is SIGKILL, in turn to
Snakemake alone, to its process group, to one of the run's processes and to all of them. Then the same command is given
again. It uses the GPU if there is one.
"""

import argparse
import contextlib
import json
import os
import random
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil
from workspaces import COMMAND, summary_of

from kernelmill.authoring.scaffold import init
from kernelmill.bundle import EXAMPLE_OP

ON_THE_HOST = [*COMMAND, "--config", "container=off"]
VICTIMS = ("Snakemake", "its group", "any one process", "every process")
GRACE_S = 20
MARK = "SURVIVAL_WORKSPACE"


def make_workspace(folder: Path) -> Path:
    init(folder)
    op = folder / "specs" / EXAMPLE_OP.name
    (op / "wrong.py").write_text(f"{(op / 'v1.py').read_text()}\n\nright, solve = solve, lambda x, y: right(x, x)\n")
    (op / "crash.py").write_text("import ctypes\n\n\ndef solve(x, y):\n    ctypes.string_at(0)\n")
    return folder


def start(workspace: Path) -> subprocess.Popen[bytes]:
    with (workspace / "output.txt").open("a") as output:
        marked = os.environ | {MARK: str(workspace)}
        return subprocess.Popen(
            ON_THE_HOST, cwd=workspace, env=marked, stdout=output, stderr=output, start_new_session=True
        )


def processes_of(workspace: Path) -> list[psutil.Process]:
    found = []
    for process in psutil.process_iter():
        with contextlib.suppress(psutil.Error):
            if process.environ().get(MARK) == str(workspace):
                found.append(process)
    return found


def outcome(workspace: Path) -> dict[str, object]:
    (op,) = summary_of(workspace).ops.values()
    return {"state": op.state, **{name: version.verdict for name, version in op.versions.items()}}


def stages_done(workspace: Path) -> list[tuple[str, str]]:
    lines = [json.loads(line) for log in workspace.glob("results/*/log.jsonl") for line in log.read_text().splitlines()]
    return [(line["stage"], line["version"]) for line in lines if not line["result"].startswith("failed")]


def kill(run: subprocess.Popen[bytes], workspace: Path, victim: str, rng: random.Random) -> None:
    everyone = processes_of(workspace)
    pids = {
        "Snakemake": [run.pid],
        "its group": [-run.pid],
        "any one process": [rng.choice(everyone).pid] if everyone else [],
        "every process": [process.pid for process in everyone],
    }
    for pid in pids[victim]:
        with contextlib.suppress(ProcessLookupError):
            os.kill(pid, signal.SIGKILL)


def seconds_to_vanish(workspace: Path) -> float:
    started = time.monotonic()
    while processes_of(workspace) and time.monotonic() - started < GRACE_S:
        time.sleep(0.1)
    return time.monotonic() - started


def check(name: str, workspace: Path, statuses: list[int], expected: dict[str, object], lingered: float = 0) -> bool:
    done, left = stages_done(workspace), processes_of(workspace)
    good = not any(statuses) and outcome(workspace) == expected and not left and lingered < GRACE_S
    print(
        f"{'ok' if good else 'FAILED'}: {name}; processes gone after {lingered:.1f} s, {len(left)} left at the end; "
        f"{len(done) - len(set(done))} stages done twice",
        flush=True,
    )
    if not good:
        print((workspace / "output.txt").read_text())
    return good


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--kills", type=int, default=20)
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    rng = random.Random(args.seed)
    results: list[bool] = []
    os.environ.pop("KERNELMILL_IDLE_S", None)
    with tempfile.TemporaryDirectory() as scratch:
        for name in "warming", "undisturbed":  # the first fills Triton's cache, which shortens all later runs
            calm, started = make_workspace(Path(scratch, name)), time.monotonic()
            if start(calm).wait():
                sys.exit((calm / "output.txt").read_text())
        duration, expected = time.monotonic() - started, outcome(calm)
        print(f"undisturbed, {duration:.0f} s: {expected}")

        while len(results) < args.kills:
            workspace, victim = (
                make_workspace(Path(tempfile.mkdtemp(dir=scratch))),
                VICTIMS[len(results) % len(VICTIMS)],
            )
            run, moment = start(workspace), rng.uniform(0, duration)
            time.sleep(moment)
            if run.poll() == 0:  # too late, so it does not count
                continue
            name = f"killed {victim} at {moment:.1f} s"
            kill(run, workspace, victim, rng)
            run.wait()
            lingered = seconds_to_vanish(workspace)
            results.append(check(name, workspace, [start(workspace).wait()], expected, lingered))

        workspace, runs = make_workspace(Path(scratch, "overlap")), []
        for _ in range(3):
            runs.append(start(workspace))
            time.sleep(rng.uniform(0, duration / 4))
        results.append(check("three overlapping runs", workspace, [run.wait() for run in runs], expected))
    print(f"{sum(results)} of {len(results)} ended as the undisturbed run did")
    return int(not all(results))


if __name__ == "__main__":
    sys.exit(main())
