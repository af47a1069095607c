"""Whether the container changes any time. Needs a GPU and Apptainer.

    python benchmarks/in_container.py [--image PATH] [--apptainer-args=FLAGS] [OP ...]

Run it from a workspace. The ops are judged and timed twice from nothing: on the host, then under `apptainer --nv`.
"""

import argparse
import sys
import tempfile
from pathlib import Path

from tabulate import tabulate
from workspaces import platform_of, run, summary_of, with_ops

from kernelmill.benchmark.phrases import sizes
from kernelmill.records.summary import Summary

LIMIT = 0.02


def from_nothing(ops: list[str], *flags: str) -> Summary:
    with tempfile.TemporaryDirectory() as scratch:
        seconds, _ = run(with_ops(Path(scratch), ops), *flags)
        summary = summary_of(Path(scratch))
    assert summary.platform
    print(f"{platform_of(summary)}; {summary.platform.container or 'no container'}; {summary.timer}; {seconds:.0f} s")
    return summary


def times(summary: Summary) -> dict[tuple[str, str, str], float]:
    """By op, workload, and version or baseline."""
    return {
        (name, f"{sizes(workload.axes)} {workload.dtype}", who): us
        for name, op in summary.ops.items()
        for workload in op.workloads
        for who, us in (workload.versions_us | workload.baselines_us).items()
    }


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("ops", nargs="*", default=["softmax"], metavar="OP")
    parser.add_argument("--image", type=Path, help="default: the one that a run builds")
    parser.add_argument("--apptainer-args", default="")
    args = parser.parse_args()
    host = times(from_nothing(args.ops, "--config", "container=off"))
    if not host:
        sys.exit("nothing was timed: this needs a GPU")
    config = ["container=required", *([f"image={args.image.absolute()}"] if args.image else [])]
    inside = times(from_nothing(args.ops, f"--apptainer-args={args.apptainer_args}", "--config", *config))

    changes = {key: inside[key] / us - 1 for key, us in host.items() if key in inside}
    rows = [[*key, us, inside.get(key), changes.get(key)] for key, us in host.items()]
    headers = ["op", "workload", "timed", "host us", "container us", "change"]
    print(tabulate(rows, headers, floatfmt=[""] * 3 + [".2f", ".2f", "+.2%"], missingval="not timed"))
    alike = sum(abs(change) <= LIMIT for change in changes.values())
    print(f"{alike} of {len(host)} are within {LIMIT:.0%} of the host's")
    return int(alike < len(host))


if __name__ == "__main__":
    sys.exit(main())
