"""Whether the library has become slower than in an earlier release.

    mkdir /tmp/release && git archive REV specs reports | tar x -C /tmp/release
    python benchmarks/against_release.py /tmp/release [--device nvidia-h200]

Run it from the checkout. It compares the two summaries on each of the release's workloads above 20 us: the workload's
best versions, and the op's. Two runs differ by their GPUs too, so on a GPU it times a pair that is over 3% slower
again, side by side, and that decides. Exits with 1 if a pair stays slower, or a workload has no time today.
"""

import argparse
import sys
from dataclasses import dataclass
from pathlib import Path

from judge_rates import library, probe
from tabulate import tabulate

from kernelmill.benchmark.comparison import Contender
from kernelmill.benchmark.contenders import time_together, version_contender
from kernelmill.records.summary import Summary, WorkloadSummary
from kernelmill.records.tuning import SavedTuning
from kernelmill.report import wording
from kernelmill.spec.kernel import Kernel
from kernelmill.spec.loader import SPECS
from kernelmill.verify.harness import Harness
from kernelmill.workspace.layout import Layout

LEAST_US, MOST_RATIO = 20, 1.03


@dataclass(frozen=True)
class Entry:
    """A version on one workload, in one checkout's report."""

    root: Path
    layout: Layout
    op: str
    version: str
    workload: WorkloadSummary

    @property
    def us(self) -> float:
        return self.workload.versions_us[self.version]

    def contender(self, harness: Harness, index: int) -> Contender:
        file, configs = self.root / SPECS / self.op / f"{self.version}.py", {}
        if config := self.workload.versions_configs.get(self.version):
            saved = SavedTuning.read(self.root / self.layout.saved_tuning(self.op, self.version))
            configs[index] = saved.tuning.configs.index(config)
        return version_contender(harness, Kernel(file.name, file.read_bytes()), [index], configs)


def is_same(old: WorkloadSummary, new: WorkloadSummary) -> bool:
    """A spec may have gained axes since."""
    return old.axes.items() <= new.axes.items() and (old.dtype, old.layouts) == (new.dtype, new.layouts)


def pairs(released: Path, layout: Layout) -> tuple[list[tuple[Entry, Entry, int]], list[str]]:
    """Each with the workload's place in today's spec. Then the workloads that have no time today."""
    found, untimed = [], []
    before, now = (Summary.read(root / layout.summary_json).ops for root in (released, Path()))
    for op, summary in before.items():
        for old in summary.workloads:
            if not old.best or old.versions_us[old.best] <= LEAST_US:
                continue
            matches = [(at, new) for at, new in enumerate(now[op].workloads) if is_same(old, new)] if op in now else []
            if not (matches and matches[0][1].best):
                untimed.append(f"{op} has no time today on {wording.workload(old)}")
                continue
            index, new = matches[0]
            for then, best in dict.fromkeys([(old.best, new.best), (summary.best, now[op].best)]):
                if then and best:
                    found.append((Entry(released, layout, op, then, old), Entry(Path(), layout, op, best, new), index))
    return found, untimed


def side_by_side(harness: Harness, old: Entry, new: Entry, index: int) -> float:
    field = [entry.contender(harness, index) for entry in (old, new)]
    time_together(harness, field)
    if fault := field[0].fault or field[1].fault:
        sys.exit(f"{old.op}: {fault.verdict}. {fault.reason}")
    return field[1].timings[index].median_us / field[0].timings[index].median_us


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("release", type=Path, help="a folder with its specs/ and reports/")
    parser.add_argument("--device", default="nvidia-h200")
    args = parser.parse_args()
    environment, rows, slower = probe(), [], 0
    compared, untimed = pairs(args.release, Layout(args.device))
    for old, new, index in compared:
        ratio, again = new.us / old.us, None
        if ratio > MOST_RATIO and environment.ceilings:
            again = side_by_side(Harness(environment, library().ops[old.op].snapshot), old, new, index)
        slower += (again or ratio) > MOST_RATIO
        rows.append([old.op, wording.workload(old.workload), old.version, old.us, new.version, new.us, ratio, again])
    print(tabulate(rows, ["op", "workload", "then", "us", "now", "us", "ratio", "side by side"], floatfmt=".3f"))
    print(f"{slower} of {len(rows)} are over {MOST_RATIO - 1:.0%} slower", *untimed, sep="\n")
    return int(bool(slower or untimed))


if __name__ == "__main__":
    sys.exit(main())
