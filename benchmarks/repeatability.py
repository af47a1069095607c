"""Whether times repeat: between runs, and between a crowded run and one job at a time. Needs a GPU.

    python benchmarks/repeatability.py [--runs 5] [--keep DIR] [OP ...]

Run it from a workspace. The first run, with all cores and an empty cache, times some versions while others compile and
are judged. Each later run times everything again in new processes, and the last does so with one core. After each run,
another new process times the same versions with triton.testing.do_bench.
"""

import argparse
import contextlib
import functools
import importlib.util
import multiprocessing
import os
import shutil
import statistics
import sys
import tempfile
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import torch
import triton.testing
from tabulate import tabulate
from workspaces import platform_of, run, summary_of, with_ops

from kernelmill.benchmark.phrases import sizes
from kernelmill.execution.devices import open_device
from kernelmill.records.summary import WorkloadSummary
from kernelmill.records.version import BenchmarkRecord
from kernelmill.verify.oracle.reference import Reference
from kernelmill.workspace.plan import plan_workspace

Times = dict[tuple[str, int, str], float]  # by op, workload and version

OPS = ["vector_add", "softmax", "matmul"]
LONG_US = 20
CROWDING_LIMIT = 0.01


def reported(workspace: Path) -> Times:
    return {
        (name, index, version): us
        for name, op in summary_of(workspace).ops.items()
        for index, workload in enumerate(op.workloads)
        for version, us in workload.versions_us.items()
    }


def first_timed(workspace: Path) -> Times:
    """By `benchmark`. The reports show `select`'s times instead, which are taken when the crowd has thinned."""
    records = map(BenchmarkRecord.read, workspace.glob("results/*/*/*/*/benchmark.json"))
    return {(r.op, index, r.version): timing.median_us for r in records for index, timing in r.timings.items()}


@functools.cache
def solve_of(op: str, version: str) -> Any:
    found = importlib.util.spec_from_file_location("kernel", Path("specs", op, f"{version}.py").absolute())
    assert found and found.loader
    module = importlib.util.module_from_spec(found)
    found.loader.exec_module(module)
    return module.solve


def by_do_bench(workspace: Path, wanted: Times) -> Times:
    if not torch.cuda.is_available():
        return {}
    times = {}
    with contextlib.chdir(workspace), open_device("cuda").lock.exclusive():
        ops = plan_workspace("any", "any").ops
        for name, index, version in wanted:
            spec, solve = ops[name].spec, solve_of(name, version)
            inputs = Reference(ops[name].snapshot, "cuda").inputs(spec.workload_cases[index])
            named = {key: inputs.pop(key) for key, given in spec.inputs.items() if given.keyword}
            call = functools.partial(solve, *inputs.values(), **named)
            times[name, index, version] = 1000 * triton.testing.do_bench(call, return_mode="median")
    return times


def spread(values: list[float]) -> float | None:
    return max(values) / min(values) - 1 if values else None


def limit_for(workload: WorkloadSummary, us: float) -> float:
    return 0.01 if workload.bound == "memory" and us > LONG_US else 0.03


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("ops", nargs="*", default=OPS, metavar="OP")
    parser.add_argument("--runs", type=int, default=5)
    parser.add_argument("--keep", type=Path, metavar="DIR", help="copy each run's records and reports there")
    args = parser.parse_args()
    ours: list[Times] = []
    firsts, theirs = [], []
    with tempfile.TemporaryDirectory() as scratch:
        os.environ["TRITON_CACHE_DIR"] = f"{scratch}/cache"
        workspace = with_ops(Path(scratch, "workspace"), args.ops)
        for cores in ["all"] * (args.runs - 1) + ["1"]:
            seconds, _ = run(workspace, "--cores", cores, "--forcerun", "benchmark")
            print(f"run {len(ours) + 1}, --cores {cores}: {seconds:.0f} s", flush=True)
            ours.append(reported(workspace))
            if not ours[0]:
                sys.exit("nothing was timed: this needs a GPU")
            firsts.append(first_timed(workspace))
            if args.keep:
                for folder in "results", "reports":
                    shutil.copytree(workspace / folder, args.keep / str(len(ours)) / folder)
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as fresh:
                theirs.append(fresh.submit(by_do_bench, workspace, ours[0]).result())
        crowded, alone, summary = firsts[0], firsts[-1], summary_of(workspace)

    rows, apart, disturbed = [], 0, 0
    for key in sorted(crowded):
        workload = summary.ops[key[0]].workloads[key[1]]
        times, peers = [found[key] for found in ours], [found[key] for found in theirs if found]
        us, crowding = statistics.median(times), crowded[key] / alone[key] - 1
        apart += (spread(times) or 0) > limit_for(workload, us)
        disturbed += abs(crowding) > CROWDING_LIMIT
        figures = [us, spread(times), limit_for(workload, us), statistics.median(peers) if peers else None]
        rows.append([key[0], sizes(workload.axes), key[2], workload.bound, *figures, spread(peers), crowding])
    print(f"{platform_of(summary)}; timed with {summary.timer}. A spread is the highest median over the lowest.")
    headers = ["op", "workload", "version", "bound", "us", "spread", "limit", "do_bench us", "its spread", "crowded"]
    print(tabulate(rows, headers, floatfmt=[""] * 4 + [".2f", ".2%", ".0%", ".2f", ".2%", "+.2%"]))
    print(f"{len(rows) - apart} of {len(rows)} repeat within their limit over {args.runs} runs")
    print(f"{len(rows) - disturbed} of {len(rows)} in the crowded run are within {CROWDING_LIMIT:.0%} of --cores 1")
    return int(bool(apart or disturbed))


if __name__ == "__main__":
    sys.exit(main())
