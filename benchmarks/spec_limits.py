"""How quickly input past each limit of docs/specs.md is refused, and what a spec ten times the usual size costs.

    python benchmarks/spec_limits.py

Each input is read by a new process that may have 1 GB of memory, and its times include that process's start.
Exits with 1 if a refusal is missing or takes over 2 s, or if the larger spec costs over ten times as much.
"""

import os
import resource
import subprocess
import sys
import tempfile
import time
import timeit
from pathlib import Path

from tabulate import tabulate

from kernelmill.engine.source import inspect_source
from kernelmill.errors import KernelFault
from kernelmill.spec import limits
from kernelmill.spec.loader import load_spec
from kernelmill.workspace.plan import plan_workspace, read_source

MEMORY_BYTES, SECONDS, HUGE_FILE_BYTES = 10**9, 2, 4 * 2**30

Files = dict[str, str | int]  # a number: a sparse file of that size


def spec(value: str = "1", workload: str = "N: 4096", rest: str = "") -> Files:
    head = "op: op\nreference: torch.add\ndtypes: [float32]\n"
    return {"spec.yaml": f"{head}inputs:\n  x: {{shape: [N]}}\n  y: {value}\nworkloads:\n  - {{{workload}}}\n{rest}"}


def past_limits() -> dict[str, Files]:
    doubling = "".join(f"&a{at + 1} [*a{at}, *a{at}], " for at in range(28))
    merging = "".join(f"&a{at + 1} {{<<: [*a{at}, *a{at}]}}, " for at in range(14))
    sizes = list(range(1, 1001))
    return {
        "a spec of 4 GiB": {"spec.yaml": HUGE_FILE_BYTES},
        "a kernel of 4 GiB": spec() | {"v1.py": HUGE_FILE_BYTES},
        "a reference.py of 4 GiB": spec() | {"reference.py": HUGE_FILE_BYTES},
        "lists 100,000 deep": spec("[" * 100_000 + "]" * 100_000),
        "a kernel 50,000 deep": spec() | {"v1.py": f"solve = {'1+' * 50_000}1"},
        "100,000 values": spec(f"[{'1,' * 100_000}]"),
        "aliases for 2^29 values": spec(f"[&a0 [1, 1], {doubling}]"),
        "merges of merges": spec(f"[&a0 {{a: 1}}, {merging}]"),
        "a sweep of 10^9 workloads": spec("{shape: [M, K]}", f"N: {sizes}, M: {sizes}, K: {sizes}"),
        "1,001 workloads": spec(rest="  - {N: 1}\n" * 1000),
        "1,000 workloads with 5,000 relations": spec(workload=f"N: {sizes}", rest=f"where: {['N > 0'] * 5000}"),
        "4 TiB in the last of 1,000 workloads": spec(workload=f"N: {[*sizes[1:], 2**40]}"),
        "10,000 dimensions": spec(f"{{shape: {[2**60] * 10_000}}}"),
        "an expression of 200,000 characters": spec(f"{{shape: [{'N+' * 100_000}1]}}"),
        "9**9**9": spec("{shape: [9**9**9]}"),
        "a number of 200,000 digits": spec("9" * 200_000),
    }


def at_limits() -> dict[str, Files]:
    line = "a = f(b, 'c', d=1)\n"
    return {
        "a usual spec": {"spec.yaml": usual(1, 1)},
        "49,000 values": spec(f"[{'1,' * 49_000}]"),
        "1,000 workloads with 39 relations": spec(workload=f"N: {[*range(1, 1001)]}", rest=f"where: {['N > 0'] * 39}"),
        "a kernel of 256 KiB": spec() | {"v1.py": "solve = 1\n" + line * (limits.SOURCE_BYTES // len(line) - 1)},
    }


def usual(inputs: int, workloads: int) -> str:
    """Like the library's layer_norm, with multiples of its inputs, and of its workloads and versions."""
    lines = ["op: op", "reference: torch.add", "dtypes: [float32, float16, bfloat16]", "inputs:"]
    for at in range(inputs):
        lines += [f"  x{at}: {{shape: [M, N]}}", f"  weight{at}: {{shape: [N]}}", f"  bias{at}: {{shape: [N]}}"]
        lines += [f"  eps{at}: {{choice: [1.0e-5, 1.0e-2]}}"]
    lines += ["axes:", "  M: {min: 0, max: 262144}", "  N: {max: 262144}", "batch_axes: [M]", "workloads:"]
    lines += [f"  - {{M: {16384 + at}, N: 4096, dtype: bfloat16}}" for at in range(4 * workloads)]
    lines += [
        "versions:",
        *(f"  - {{file: v{at}.py, note: three sweeps over each row}}" for at in range(4 * workloads)),
    ]
    return "\n".join(lines)


def read_workspace() -> None:
    """As a run does before it imports torch."""
    plan = plan_workspace("device", "key")
    try:
        for version in (version for op in plan.ops.values() for version in op.versions):
            inspect_source(read_source(version.source), version.source.name)
        print(plan.broken.get("op", "accepted"))
    except KernelFault as fault:
        print(f"{fault.verdict}: {fault.reason}")


def read_apart(files: Files) -> tuple[float, float, float, str]:
    """Seconds on the clock and of CPU time, megabytes, and what it said."""
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch, "specs", "op")
        folder.mkdir(parents=True)
        for name, content in files.items():
            (folder / name).write_text(content if isinstance(content, str) else "")
            if isinstance(content, int):
                os.truncate(folder / name, content)
        started = time.monotonic()
        with subprocess.Popen([sys.executable, __file__, scratch], stdout=subprocess.PIPE, text=True) as child:
            assert child.stdout
            said = child.stdout.read()
            _, status, usage = os.wait4(child.pid, 0)
    seconds = time.monotonic() - started
    return seconds, usage.ru_utime + usage.ru_stime, usage.ru_maxrss / 1024, "crashed" if status else said.strip()


def cost_ms(text: str) -> float:
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch, "op")
        folder.mkdir()
        (folder / "spec.yaml").write_text(text)
        return 1000 * min(timeit.repeat(lambda: load_spec(folder), timer=time.process_time, number=1, repeat=100))


def main() -> int:
    refused = {name: read_apart(files) for name, files in past_limits().items()}
    accepted = {name: read_apart(files) for name, files in at_limits().items()}
    rows = [[name, *times, round(mb), said[:110]] for name, (*times, mb, said) in (refused | accepted).items()]
    print(tabulate(rows, ["input", "s", "CPU s", "MB", "answer"], floatfmt=".2f"), end="\n\n")

    grown = {"usual": usual(1, 1), "10x inputs": usual(10, 1), "10x workloads": usual(1, 10), "10x both": usual(10, 10)}
    costs = {name: cost_ms(text) for name, text in grown.items()}
    rows = [[name, len(grown[name]), ms, ms / costs["usual"]] for name, ms in costs.items()]
    print(tabulate(rows, ["spec", "bytes", "ms to read", "times the usual"], floatfmt=".1f"))

    is_refused = all(
        seconds <= SECONDS and said not in ("accepted", "crashed") for seconds, *_, said in refused.values()
    )
    is_accepted = all(said == "accepted" for *_, said in accepted.values())
    return 0 if is_refused and is_accepted and max(costs.values()) <= 10 * costs["usual"] else 1


if __name__ == "__main__":
    if sys.argv[1:]:
        resource.setrlimit(resource.RLIMIT_AS, (MEMORY_BYTES, MEMORY_BYTES))
        os.chdir(sys.argv[1])
        read_workspace()
    else:
        sys.exit(main())
