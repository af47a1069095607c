"""How long an author waits for a new softmax version's verdict, time and rank, and what each of a batch costs.

    python benchmarks/turnaround.py [--batch 30] [--checks 3] [--checkout DIR ...] [--library DIR] [--also OP ...]

It uses the GPU if there is one. `--checkout` names those to measure in turns, such as a release, and `--library` the
one whose specs they all get. Each workspace has been run before, and its engine is warm. The new files are copies of
the library's versions whose kernels have new names, so each is compiled anew. A check copies v1, which leaves the
leaders' times standing, and the batch copies each version in turn. It also prints how the checkouts' times of the
kernels compare, for softmax and the ops of `--also`.
"""

import argparse
import contextlib
import itertools
import json
import os
import re
import secrets
import statistics
import subprocess
import sys
import tempfile
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from workspaces import platform_of, summary_of, with_ops

OP = Path("specs", "softmax")
MARKS = {"verdict": r": passed \d+ cases", "time": r"^  M=", "rank": r"Rank \d"}
PAUSE_S = 2  # an author takes longer to edit a file


class Desk:
    """A workspace with one checkout's kernelmill."""

    def __init__(self, checkout: Path, folder: Path, ops: list[str]) -> None:
        self.name, self.folder = checkout.name, with_ops(folder, [OP.name, *ops])
        self._program = [
            sys.executable,
            "-P",
            str(checkout.absolute() / "pipeline/kernelmill/launch.py"),
            "kernelmill.__main__",
        ]
        self._seen = 0

    def drop(self, original: str) -> Path:
        name = f"new_{secrets.token_hex(4)}"
        source = re.sub(r"\bsoftmax_(\w+)", rf"{name}_\1", (OP / f"{original}.py").read_text())
        (self.folder / OP / f"{name}.py").write_text(f"{source}\nNAME = {name!r}\n")
        return OP / f"{name}.py"

    def command(self, *words: str) -> dict[str, float]:
        """The seconds until each mark was printed, and until it ended."""
        started, reached, printed = time.monotonic(), dict[str, float](), []
        variables = {"KERNELMILL_IDLE_S": "120", **os.environ}
        with subprocess.Popen(
            [*self._program, *words],
            cwd=self.folder,
            env=variables,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        ) as process:
            for line in process.stdout or ():
                printed.append(line)
                reached = {
                    name: time.monotonic() - started for name, mark in MARKS.items() if re.search(mark, line)
                } | reached
        verdicts = {entry.verdict for entry in summary_of(self.folder).ops[OP.name].versions.values()}
        if process.returncode or verdicts != {"passed"}:
            sys.exit("".join(printed))
        return reached | {"end": time.monotonic() - started}

    def stages(self) -> str:
        """Where the time went since this was last asked, waits included."""
        (journal,) = self.folder.glob("results/*/log.jsonl")
        lines, spent = journal.read_text().splitlines(), Counter[str]()
        for line in map(json.loads, lines[self._seen :]):
            spent[line["stage"]] += line["seconds"]
        self._seen = len(lines)
        return ", ".join(f"{stage} {seconds:.1f}" for stage, seconds in spent.items())


def warm_up(desk: Desk) -> dict[tuple[str, str, int], float]:
    """The kernels' times by op, version and workload."""
    desk.command("run")
    ops = summary_of(desk.folder).ops
    desk.command("check", str(desk.drop("v1")))
    desk.stages()
    workloads = [(name, at, workload) for name, op in ops.items() for at, workload in enumerate(op.workloads)]
    return {(name, version, at): us for name, at, workload in workloads for version, us in workload.versions_us.items()}


def compare(desks: list[Desk], times: list[dict[tuple[str, str, int], float]]) -> None:
    for desk, own in zip(desks[1:], times[1:], strict=True):
        for op in sorted({key[0] for key in own}):
            ratios = sorted(times[0][key] / us for key, us in own.items() if key[0] == op and key in times[0])
            spread = f"{ratios[0]:.3f} to {ratios[-1]:.3f}, median {statistics.median(ratios):.3f}"
            print(f"{op}: {len(ratios)} times by {desks[0].name} over those by {desk.name}: {spread}", flush=True)


def measure(desks: list[Desk], checks: int, batch: int) -> None:
    summary = summary_of(desks[0].folder)
    for desk in desks * checks:
        time.sleep(PAUSE_S * summary.is_timed)
        reached = desk.command("check", str(desk.drop("v1")))
        waits = ", ".join(f"{name} {reached[name]:.1f} s" for name in (*MARKS, "end"))
        print(f"{desk.name}, a check: {waits} ({desk.stages()})", flush=True)
    versions = [path.stem for path in sorted(OP.glob("v*.py"))]
    for desk in desks if batch else ():
        for original in itertools.islice(itertools.cycle(versions), batch):
            desk.drop(original)
        each = desk.command("run")["end"] / batch
        print(f"{desk.name}, {batch} at once: {each:.1f} s each ({desk.stages()})", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--batch", type=int, default=30)
    parser.add_argument("--checks", type=int, default=3)
    parser.add_argument("--checkout", type=Path, nargs="+", default=[Path()], metavar="DIR")
    parser.add_argument("--library", type=Path, default=Path(), metavar="DIR")
    parser.add_argument("--also", nargs="+", default=[], metavar="OP")
    args = parser.parse_args()
    checkouts = [checkout.resolve() for checkout in args.checkout]
    with tempfile.TemporaryDirectory() as scratch, contextlib.chdir(args.library), ThreadPoolExecutor() as threads:
        desks = [Desk(checkout, Path(scratch, str(at)), args.also) for at, checkout in enumerate(checkouts)]
        times = list(threads.map(warm_up, desks))
        print(platform_of(summary_of(desks[0].folder)), flush=True)
        compare(desks, times)
        measure(desks, args.checks, args.batch)


if __name__ == "__main__":
    main()
