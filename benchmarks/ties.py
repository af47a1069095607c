"""How often a kernel ties with its own copy, and how often one with 3% more work loses. Needs a GPU.

    python benchmarks/ties.py [--tries 20] [OP/VERSION ...]

Run it from the checkout. Each try is a comparison as `select` holds it, in new processes, on the op's first workload.
The kernel is a vector addition; the versions that are named are timed against their copies too.
"""

import argparse
import sys
from collections import Counter
from pathlib import Path

from judge_rates import library, probe
from padded_add import padded_add
from tabulate import tabulate

from kernelmill.benchmark.contenders import time_together, version_contender
from kernelmill.benchmark.ranking import cost_of
from kernelmill.spec.kernel import Kernel
from kernelmill.verify.harness import Harness

LEAST_SHARE = 19 / 20


def outcome(harness: Harness, first: str, second: str) -> tuple[str, float]:
    """Of the second kernel, and its time over the first's."""
    field = [version_contender(harness, Kernel("kernel.py", source.encode()), [0]) for source in (first, second)]
    time_together(harness, field)
    if fault := field[0].fault or field[1].fault:
        sys.exit(f"{harness.spec.op}: {fault.verdict}. {fault.reason}")
    one, other = (cost_of(contender.timings[0]) for contender in field)
    return "loses" if one.beats(other) else "wins" if other.beats(one) else "ties", other.value / one.value


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("versions", nargs="*", metavar="OP/VERSION")
    parser.add_argument("--tries", type=int, default=20)
    args = parser.parse_args()
    plain = padded_add(1)
    pairs = [("vector_add", "a copy", plain, plain, "ties")]
    pairs.append(("vector_add", "3% more work", plain, padded_add(1.03), "loses"))
    for version in map(Path, args.versions):
        source = Path("specs", f"{version}.py").read_text()
        pairs.append((version.parent.name, f"a copy of {version.name}", source, source, "ties"))

    environment, rows, missed = probe(), [], False
    if not environment.ceilings:
        sys.exit("nothing can be timed: this needs a GPU")
    for op, name, first, second, expected in pairs:
        harness = Harness(environment, library().ops[op].snapshot)
        outcomes, ratios = zip(*(outcome(harness, first, second) for _ in range(args.tries)), strict=True)
        count = Counter(outcomes)
        rows.append([op, name, count["wins"], count["ties"], count["loses"], min(ratios), max(ratios)])
        missed |= count[expected] < LEAST_SHARE * args.tries
    platform = environment.platform
    print(f"{platform.name}, torch {platform.torch}, Triton {platform.triton}; timed with {environment.timer}")
    print(tabulate(rows, ["op", "rival", "wins", "ties", "loses", "lowest ratio", "highest"], floatfmt=".4f"))
    return int(missed)


if __name__ == "__main__":
    sys.exit(main())
