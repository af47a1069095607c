"""Measures the judge on the library in specs/. Run it from the checkout; it uses the GPU if there is one.

    python benchmarks/judge_rates.py mutants    how many kernels with one injected fault it rejects
    python benchmarks/judge_rates.py backward   the same, with the fault in a backward pass
    python benchmarks/judge_rates.py seeds      whether it ever rejects an unchanged kernel

Each kernel is judged by itself, without the cases that others have failed.
"""

import argparse
import contextlib
import functools
import multiprocessing
import os
import random
import sys
from collections import Counter
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from pathlib import Path

import yaml
from mutation import mutants_of
from tabulate import tabulate

from kernelmill.authoring.knowledge import BACKWARD_PASS
from kernelmill.engine.tasks.environment import probe_environment
from kernelmill.errors import KernelFault
from kernelmill.execution.host import find_gpu
from kernelmill.records.environment import EnvironmentRecord
from kernelmill.spec.kernel import Kernel
from kernelmill.verify.harness import Harness
from kernelmill.verify.retry import retrying_alone
from kernelmill.verify.validation import Validation
from kernelmill.workspace.plan import OpPlan, Plan, plan_workspace
from kernelmill.workspace.settings import Options, settle

EQUIVALENTS = Path(__file__).with_name("equivalent_mutants.yaml")


@dataclass(frozen=True)
class Task:
    op: str
    version: str
    source: bytes
    seed: int
    kind: str = ""
    change: str = ""
    is_backward: bool = False  # so its forward pass needs no judging


Result = tuple[Task, str, float]  # with what `examine` returns


@functools.cache
def library() -> Plan:
    return plan_workspace("any", "any")


def probe() -> EnvironmentRecord:
    """It tests compute-sanitizer with a kernel that crashes on purpose, whose output would only alarm."""
    with contextlib.redirect_stdout(None):
        return probe_environment(settle(Options(), find_gpu()))


def examine(environment: EnvironmentRecord, task: Task) -> tuple[str, float]:
    """The verdict with its reason, and the share of the tolerance that a passing kernel used."""
    harness = Harness(environment, library().ops[task.op].snapshot)
    kernel = Kernel(f"{task.version}.py", task.source)

    def validate() -> float:
        used = 0.0 if task.is_backward else Validation(harness, kernel, task.seed).run().tolerance_used
        if harness.spec.gradients and harness.has_backward(kernel):
            used = max(used, Validation(harness.with_backward(), kernel, task.seed).run().tolerance_used)
        return used

    try:
        with contextlib.redirect_stdout(None):
            return "passed", retrying_alone(harness, validate)
    except KernelFault as fault:
        return f"{fault.verdict}. {fault.reason}", 0.0
    finally:
        harness.exchange.release()
        harness.device.release_memory()


def mutant_tasks(ops: list[OpPlan], count: int, seed: int, *, backward: bool = False) -> list[Task]:
    """A change to a function that several versions of an op share is made once, in the last of them."""
    rng, tasks = random.Random(seed), {}
    for op in ops:
        for version in op.versions:
            source = version.source.read_text()
            forward_lines = source.partition(BACKWARD_PASS)[0].count("\n")
            for mutant in (each for each in mutants_of(source) if (each.line > forward_lines) == backward):
                is_launcher = mutant.name.startswith(("solve", "forward")) or mutant.name[0].isupper()
                place, code = version.name if is_launcher else "", mutant.source.encode()
                task = Task(op.name, version.name, code, rng.getrandbits(48), mutant.kind, mutant.name, backward)
                tasks[op.name, place, mutant.name] = task
    return rng.sample(list(tasks.values()), min(count, len(tasks)))


def seed_tasks(ops: list[OpPlan], count: int, seed: int) -> list[Task]:
    rng = random.Random(seed)
    versions = [(op.name, version) for op in ops for version in op.versions]
    return [Task(op, v.name, v.source.read_bytes(), rng.getrandbits(48)) for _ in range(count) for op, v in versions]


def without_unsupported(results: list[Result], judge: Callable[[Task], tuple[str, float]]) -> list[Result]:
    """Less those of a kernel that needs other hardware, even unchanged."""
    for op, name in sorted(
        {(task.op, task.version) for task, verdict, _ in results if verdict.startswith("unsupported")}
    ):
        (version,) = (version for version in library().ops[op].versions if version.name == name)
        if judge(Task(op, name, version.source.read_bytes(), 0))[0].startswith("unsupported"):
            kept = [result for result in results if (result[0].op, result[0].version) != (op, name)]
            print(f"{op} {name} is unsupported here, so its {len(results) - len(kept)} verdicts are left out")
            results = kept
    return results


def report_mutants(results: list[Result]) -> bool:
    entries = yaml.safe_load(EQUIVALENTS.read_text())
    proofs = {change for entry in entries for change in entry.get("changes", ())}
    unreached = () if find_gpu() else tuple(start for entry in entries for start in entry.get("only_on_a_gpu", ()))
    tally: Counter[tuple[str, str]] = Counter()
    for task, verdict, _ in results:
        name = f"{task.op} {task.version} {task.change}"
        caught = verdict != "passed" and not verdict.startswith("unsupported")
        outcome = "rejected" if caught else "equivalent" if name in proofs else "survived"
        outcome = "needs a GPU" if outcome == "survived" and name.startswith(unreached) else outcome
        tally.update([(task.kind, outcome), ("all", outcome)])
        if not caught:
            print(f"{outcome}: {name}")
        elif name in proofs:
            print(f"rejected, though listed as equivalent: {name}: {verdict}")
    outcomes = ["rejected", "survived", "equivalent", "needs a GPU"]
    kinds = [*sorted({task.kind for task, _, _ in results}), "all"]
    print(tabulate([[kind, *(tally[kind, outcome] for outcome in outcomes)] for kind in kinds], ["fault", *outcomes]))
    rate = tally["all", "rejected"] / (tally["all", "rejected"] + tally["all", "survived"])
    print(f"{rate:.1%} of the mutants that are not set apart were rejected")
    return rate >= 0.99


def report_seeds(results: list[Result]) -> bool:
    rejected = [(task, verdict) for task, verdict, _ in results if verdict != "passed"]
    for task, verdict in rejected:
        print(f"{task.op} {task.version}, seed {task.seed}: {verdict}")
    worst = max(used for _, _, used in results)
    print(
        f"{len(rejected)} of {len(results)} validations rejected; the worst element used {worst:.0%} of its tolerance"
    )
    return not rejected


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("what", choices=["mutants", "backward", "seeds"])
    parser.add_argument("--ops", nargs="+", choices=library().ops, default=list(library().ops), metavar="OP")
    parser.add_argument("--count", type=int, help="mutants to draw (all), or seeds for each kernel (20)")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--jobs", type=int, default=os.cpu_count())
    parser.add_argument("--log", type=Path, default=Path(os.devnull), help="write every verdict there")
    parser.add_argument("--survivors-of", type=Path, metavar="LOG", help="only the mutants that passed in that log")
    args = parser.parse_args()
    is_mutants = args.what != "seeds"
    ops = [library().ops[name] for name in args.ops]
    if is_mutants:
        tasks = mutant_tasks(ops, args.count or sys.maxsize, args.seed, backward=args.what == "backward")
    else:
        tasks = seed_tasks(ops, args.count or 20, args.seed)
    if args.survivors_of:
        rows = [line.split("\t") for line in args.survivors_of.read_text().splitlines()]
        passed = {tuple(row[:3]) for row in rows if row[4] == "passed"}
        tasks = [task for task in tasks if (task.op, task.version, task.change) in passed]

    os.environ.update(OMP_NUM_THREADS="1", OPENBLAS_NUM_THREADS="1", KINETO_LOG_LEVEL="6")
    results = []
    with ProcessPoolExecutor(args.jobs, multiprocessing.get_context("spawn")) as pool, args.log.open("w", 1) as log:
        environment = pool.submit(probe).result()
        print(f"{environment.platform.name}, torch {environment.platform.torch}, Triton {environment.platform.triton}")
        for task, (verdict, used) in zip(tasks, pool.map(functools.partial(examine, environment), tasks), strict=True):
            print(task.op, task.version, task.change, task.seed, verdict, used, sep="\t", file=log)
            results.append((task, verdict, used))
        results = without_unsupported(results, lambda task: pool.submit(examine, environment, task).result())
    return int(not (report_mutants if is_mutants else report_seeds)(results))


if __name__ == "__main__":
    sys.exit(main())
