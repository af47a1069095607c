"""Has the workflow validate each op of a package, called as its users will call it, in a workspace of its own."""

import contextlib
import fcntl
import shutil

from kernelmill.authoring.workbench import Progress, Workbench
from kernelmill.export.package import Package
from kernelmill.files import write_atomically
from kernelmill.records.version import VersionRecord
from kernelmill.spec.loader import SPEC_FILE
from kernelmill.spec.model import REFERENCE_FILE
from kernelmill.spec.writer import as_yaml
from kernelmill.workspace.layout import SPECS

_VERSION = "exported"


def judge_package(package: Package, bench: Workbench, progress: Progress) -> dict[str, VersionRecord]:
    """By op, the record of the stage that decided."""
    root = bench.layout.export_trials.absolute()
    root.mkdir(parents=True, exist_ok=True)
    with (root / "lock").open("a") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        for folder in SPECS, "package":
            shutil.rmtree(root / folder, ignore_errors=True)
        for name, content in package.files().items():
            write_atomically(root / "package" / name, content)
        for op, selection in package.ops.items():
            snapshot, folder = selection.results.plan.snapshot, root / SPECS / op
            spec = snapshot.spec.model_dump(mode="json", by_alias=True, exclude_defaults=True)
            write_atomically(folder / SPEC_FILE, as_yaml(spec))
            write_atomically(folder / f"{_VERSION}.py", package.as_version(op, root / "package"))
            if snapshot.reference_source:
                write_atomically(folder / REFERENCE_FILE, snapshot.reference_source)
        apart = bench.elsewhere(root, ops=list(package.ops))
        apart.run(None, progress, flags=["--until", "validate"])
        with contextlib.chdir(root):
            records = {op: list(apart.results(op).versions[_VERSION].records.values()) for op in package.ops}
    return {op: next((record for record in found if not record.passed), found[-1]) for op, found in records.items()}
