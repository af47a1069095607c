"""Validates each op of a package, called as its users will call it."""

import contextlib
import os
import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from kernelmill.authoring.workbench import Workbench
from kernelmill.errors import DamagedRecord
from kernelmill.execution.dependencies import Surroundings
from kernelmill.execution.gpus import jobs_per_gpu
from kernelmill.export.package import Package
from kernelmill.files import digest, write_atomically
from kernelmill.records.version import SNAPSHOT, ValidateRecord
from kernelmill.spec.kernel import Kernel
from kernelmill.workspace.kept_cases import kept_cases
from kernelmill.workspace.store import store
from kernelmill.workspace.turn import only_one


def judge_package(package: Package, bench: Workbench) -> dict[str, ValidateRecord]:
    at_once = min(len(os.sched_getaffinity(0)), jobs_per_gpu(bench.gpu.memory_mib) if bench.gpu else len(package.ops))
    with only_one("export"), ThreadPoolExecutor(at_once) as threads:
        return dict(
            zip(package.ops, threads.map(lambda op: _judge(package.only(op), op, bench), package.ops), strict=True)
        )


def _judge(package: Package, name: str, bench: Workbench) -> ValidateRecord:
    """Not again, if it has passed and nothing behind that has changed."""
    files, plan, own = package.code(), package.ops[name].results.plan, bench.layout.exported(name)
    key = Surroundings().current_key(own, digest(str(plan.records["spec"]), *files, *files.values()), ["validate"])
    path = own / key / "validate.json"
    with contextlib.suppress(DamagedRecord):
        if (record := ValidateRecord.read_if_present(path)) and record.passed:
            return record
    shutil.rmtree(own, ignore_errors=True)
    source = package.as_version(name, Path.cwd() / own / key)
    for file, content in (files | {SNAPSHOT: source}).items():
        write_atomically(own / key / file, content)
    kept = kept_cases(bench.layout.kept_cases(name), "")
    store(
        answer := bench.engine.using(keeps_spares=False).validate(
            bench.op_for(plan.snapshot), Kernel("exported.py", source), kept
        ),
        path,
    )
    bench.progress(f"{name}, as exported: {answer.value.outcome}")
    return answer.value
