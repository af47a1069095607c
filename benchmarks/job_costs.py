"""What the workflow itself costs for each version, apart from judging and timing it.

    python benchmarks/job_costs.py [FLAGS FOR kernelmill run]

The versions define no `solve`, so each gets its verdict at once and its other three rules record a skip. For a run
with nothing to do they are copies of a right kernel instead, each with a copy of that kernel's records.
"""

import contextlib
import sys
import tempfile
from pathlib import Path

from workspaces import run

from kernelmill.bundle import EXAMPLE_OP
from kernelmill.records.version import RECORD_OF, SNAPSHOT
from kernelmill.workspace.layout import RESULTS, Layout
from kernelmill.workspace.plan import plan_workspace

FLAGS = sys.argv[1:]
PER_OP = 100


def make_workspace(folder: Path, versions: int, source: str = "") -> Path:
    spec = (EXAMPLE_OP / "spec.yaml").read_text().partition("versions:")[0]
    for number in range(versions):
        op = folder / "specs" / f"op{number // PER_OP}"
        op.mkdir(parents=True, exist_ok=True)
        (op / "spec.yaml").write_text(spec.replace(EXAMPLE_OP.name, op.name))
        (op / f"v{number}.py").write_text(f"{source}NUMBER = {number}\n")
    return folder


def make_finished(folder: Path, versions: int) -> Path:
    source = (EXAMPLE_OP / "v1.py").read_text()
    run(make_workspace(folder, 1, source), *FLAGS)
    with contextlib.chdir(make_workspace(folder, versions, source)):
        (device,) = (path.name for path in RESULTS.iterdir())
        ops = plan_workspace(device, Layout(device).last_environment.read_text()).ops
        judged = {stage: RECORD_OF[stage].read(path) for stage, path in ops["op0"].versions[0].records.items()}
        for op in ops.values():
            op.snapshot.write(op.records["spec"])
            for version in op.versions:
                for stage, record in judged.items():
                    record.model_copy(update={"op": op.name, "version": version.name}).write(version.records[stage])
                version.records["write"].with_name(SNAPSHOT).write_bytes(version.source.read_bytes())
    run(folder, *FLAGS)
    return folder


def main() -> None:
    with tempfile.TemporaryDirectory(dir=".") as scratch:  # a cluster's nodes have to see it
        one, many = (make_workspace(Path(scratch, str(count)).absolute(), count) for count in (1, PER_OP))
        least, most = run(one, *FLAGS)[0], run(many, *FLAGS)[0]
        files = sum(path.is_file() for part in ("results", ".snakemake") for path in (many / part).rglob("*"))
        print(f"a run of one version: {least:.1f} s")
        print(f"each further version: {(most - least) / (PER_OP - 1):.2f} s, {files / PER_OP:.0f} files")
        for count in 1000, 10000:
            seconds, megabytes = run(make_workspace(Path(scratch, str(count)).absolute(), count), "--dry-run", *FLAGS)
            print(f"planning {count} versions: {seconds:.0f} s, {megabytes:.0f} MB")
        for count in 100, 1000:
            seconds, megabytes = run(make_finished(Path(scratch, f"finished{count}").absolute(), count), *FLAGS)
            print(f"nothing to do for {count} versions: {seconds:.1f} s, {megabytes:.0f} MB")


if __name__ == "__main__":
    main()
