"""How long an author waits: for one new softmax file, dropped or checked, and for each of a batch.

    python benchmarks/turnaround.py [--batch 30]

Run it from the checkout; it uses the GPU if there is one. The workspace has been run before. The new files are copies
of the library's versions whose kernels have new names, so each is compiled anew. A copy of v1 leaves the leaders'
times standing; one of the best has them all timed again, with the baselines. The batch copies each in turn.
"""

import argparse
import itertools
import json
import os
import re
import secrets
import sys
import tempfile
from collections import Counter
from collections.abc import Iterable
from pathlib import Path

from workspaces import kernelmill, platform_of, run, summary_of, with_ops

OP = Path("specs", "softmax")
LIMITS_S = {"run": 20, "check": 15}
EACH_LIMIT_S = 4


def drop(workspace: Path, originals: Iterable[str], command: str, label: str) -> float:
    """Prints where the time goes, and returns the seconds until all are in the summary."""
    files = []
    for original in originals:
        name = f"new_{secrets.token_hex(4)}"
        source = re.sub(r"\bsoftmax_(\w+)", rf"{name}_\1", (OP / f"{original}.py").read_text())
        files.append(workspace / OP / f"{name}.py")
        files[-1].write_text(f"{source}\nNAME = {name!r}\n")
    (journal,) = workspace.glob("results/*/log.jsonl")
    known = len(journal.read_text().splitlines())
    seconds, _ = kernelmill(workspace, command, *(map(str, files) if command == "check" else ()))

    versions = summary_of(workspace).ops[OP.name].versions
    if failed := [f"{file}: {versions[file.stem].reason}" for file in files if versions[file.stem].verdict != "passed"]:
        sys.exit("\n".join(failed))
    stages: Counter[str] = Counter()
    for line in map(json.loads, journal.read_text().splitlines()[known:]):
        stages[line["stage"]] += line["seconds"]
    jobs = ", ".join(f"{stage} {spent:.1f}" for stage, spent in stages.items())
    each = f", {seconds / len(files):.1f} s each" if files[1:] else ""
    print(f"{command}, {label}: {seconds:.1f} s{each}. Seconds in jobs, waits included: {jobs}")
    return seconds


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--batch", type=int, default=30)
    args = parser.parse_args()
    missed = False
    with tempfile.TemporaryDirectory() as scratch:
        workspace = with_ops(Path(scratch), [OP.name])
        run(workspace)
        summary = summary_of(workspace)
        print(f"{platform_of(summary)}; KERNELMILL_IDLE_S={os.environ.get('KERNELMILL_IDLE_S', '')}")
        op = summary.ops[OP.name]
        assert op.best
        for original, command in itertools.product(["v1", op.best], LIMITS_S):
            missed |= drop(workspace, [original], command, f"a copy of {original}") > LIMITS_S[command]
        batch = itertools.islice(itertools.cycle(op.versions), args.batch)
        missed |= drop(workspace, batch, "run", f"{args.batch} copies") > EACH_LIMIT_S * args.batch
    return int(summary.is_timed and missed)


if __name__ == "__main__":
    sys.exit(main())
