"""How long an author waits for a new softmax version's verdict, time and rank, and what each of a batch costs.

    python benchmarks/turnaround.py [--batch 30] [--checks 3] [--checkout DIR ...]

Run it from the checkout; it uses the GPU if there is one. `--checkout` names others to measure in the same way, such
as an earlier release. Each workspace has been run before, and its engine is warm. The new files are copies of the
library's versions whose kernels have new names, so each is compiled anew. A copy of v1 leaves the leaders' times
standing; one of the best has them all timed again, with the baselines. The batch copies each version in turn.
"""

import argparse
import itertools
import json
import os
import re
import secrets
import subprocess
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

from workspaces import platform_of, summary_of, with_ops

OP = Path("specs", "softmax")
MARKS = {"verdict": r": passed \d+ cases", "time": r"^  M=", "rank": r"Rank \d"}
PAUSE_S = 8  # an author takes longer to edit a file


class Desk:
    """A workspace with one checkout's kernelmill."""

    def __init__(self, checkout: Path, folder: Path) -> None:
        self.folder = with_ops(folder, [OP.name])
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
        variables = {"KERNELMILL_IDLE_S": "60", **os.environ}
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


def measure(desk: Desk, checks: int, batch: int) -> None:
    desk.command("run")
    summary = summary_of(desk.folder)
    op = summary.ops[OP.name]
    print(f"  {platform_of(summary)}; first run: {desk.stages()}", flush=True)
    for at, original in enumerate(["v1"] * (checks + 1) + [str(op.best)] * bool(checks)):
        time.sleep(PAUSE_S * summary.is_timed)
        reached = desk.command("check", str(desk.drop(original)))
        waits = ", ".join(f"{name} {reached[name]:.1f} s" for name in (*MARKS, "end"))
        print(f"  a copy of {original}{', to warm up' * (not at)}: {waits} ({desk.stages()})", flush=True)
    if batch:
        for original in itertools.islice(itertools.cycle(op.versions), batch):
            desk.drop(original)
        print(f"  {batch} at once: {desk.command('run')['end'] / batch:.1f} s each ({desk.stages()})", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--batch", type=int, default=30)
    parser.add_argument("--checks", type=int, default=3)
    parser.add_argument("--checkout", type=Path, nargs="+", default=[Path()], metavar="DIR")
    args = parser.parse_args()
    for checkout in args.checkout:
        print(checkout.absolute(), flush=True)
        with tempfile.TemporaryDirectory() as scratch:
            measure(Desk(checkout, Path(scratch)), args.checks, args.batch)


if __name__ == "__main__":
    main()
