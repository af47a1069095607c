"""Compiles the library for NVIDIA's GPUs from Ampere to Blackwell. It needs no GPU, and runs nothing.

    python benchmarks/portability.py [--ops OP ...] [--targets sm_80 ...] [--versions v3 ...]

It fails if a version does not compile or fit on a GPU that its REQUIRES allows, or if an op has fewer than three
versions there. An op in float8 needs none before sm_89. Run it from the checkout.
"""

import argparse
import functools
import itertools
import multiprocessing
import os
import sys
from concurrent.futures import ProcessPoolExecutor

from tabulate import tabulate

from kernelmill.engine.source import inspect_kernel
from kernelmill.engine.tasks.targets import build_for
from kernelmill.execution.devices.chips import CHIPS
from kernelmill.execution.devices.interpreter import InterpreterDevice
from kernelmill.records.environment import EnvironmentRecord
from kernelmill.records.targets import Build
from kernelmill.spec.kernel import Kernel
from kernelmill.verify.harness import Harness
from kernelmill.workspace.plan import Plan, plan_workspace

TARGETS = [target for target in CHIPS if target.startswith("sm_")]
WITHOUT_FLOAT8 = ("sm_80", "sm_86")
NEEDED = 3


@functools.cache
def library() -> Plan:
    return plan_workspace("any", "any")


def build(task: tuple[str, str, str]) -> Build:
    op, name, target = task
    plan = library().ops[op]
    kernel = Kernel(f"{name}.py", next(version for version in plan.versions if version.name == name).read())
    harness = Harness(EnvironmentRecord(timeout_s=300, platform=InterpreterDevice().platform()), plan.snapshot)
    return build_for(harness, kernel, inspect_kernel(op, kernel), CHIPS[target])


def main() -> int:
    os.environ["PYTHONWARNINGS"] = "ignore"
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--ops", nargs="+", default=list(library().ops), choices=library().ops, metavar="OP")
    parser.add_argument("--targets", nargs="+", default=TARGETS, choices=TARGETS)
    parser.add_argument("--versions", nargs="+", help="only these, all of which then have to fit")
    args = parser.parse_args()
    tasks = [
        (op, version.name, target)
        for op in args.ops
        for version, target in itertools.product(library().ops[op].versions, args.targets)
        if version.name in (args.versions or [version.name])
    ]
    fitting: dict[tuple[str, str], list[str]] = {pair: [] for pair in itertools.product(args.ops, args.targets)}
    faults = 0
    with ProcessPoolExecutor(len(os.sched_getaffinity(0)), multiprocessing.get_context("spawn")) as pool:
        for (op, version, target), found in zip(tasks, pool.map(build, tasks), strict=True):
            fitting[op, target] += [version] * (found.outcome == "builds")
            if found.outcome in ("fails", "does not fit"):
                faults += 1
                print(f"{op} {version} on {target} {found.outcome}: {found.reason}", flush=True)
    print(tabulate([[op, *(" ".join(fitting[op, each]) for each in args.targets)] for op in args.ops], args.targets))
    for (op, target), versions in fitting.items():
        snapshot = library().ops[op].snapshot
        lacks_dtype = target in WITHOUT_FLOAT8 and "float8" in f"{snapshot.spec.dtypes} {snapshot.reference_source}"
        if len(versions) < len(args.versions or range(NEEDED)) and not lacks_dtype:
            print(f"{op} has too few versions for {target}")
            faults += 1
    return int(bool(faults))


if __name__ == "__main__":
    sys.exit(main())
