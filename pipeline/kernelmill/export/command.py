"""One export, from the records of a workspace to a judged package in a folder."""

import contextlib
import keyword
import os
import re
import sys
from collections.abc import Collection
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from kernelmill.authoring.workbench import Workbench
from kernelmill.engine.retry import retrying
from kernelmill.errors import SpecError, UsageError
from kernelmill.execution.gpus import jobs_per_gpu
from kernelmill.export.destination import check_room, packages_in, write_package
from kernelmill.export.interface import parameters_of
from kernelmill.export.judging import judge_exported
from kernelmill.export.package import Package
from kernelmill.export.retired import earlier_ops
from kernelmill.export.selection import Selection, select_from
from kernelmill.export.surveying import with_regions
from kernelmill.records.environment import EnvironmentRecord, Platform
from kernelmill.records.op import Behaviour, SpecRecord
from kernelmill.records.version import ValidateRecord
from kernelmill.workspace.turn import only_one

# Python's imports and torch.ops already have these.
_TAKEN = ("aten", "inductor", "kernel", "kernelmill", "numpy", "prim", "prims", "profiler", "torch", "triton")


@dataclass(frozen=True)
class Exported:
    package: Package
    platform: Platform | None
    why_not: dict[str, str]  # by op, why the package has no kernel for it
    rejected: list[str]  # those of them whose exported code did not pass


def export(
    bench: Workbench, folder: Path, name: str | None = None, *, unfinished: bool = False, for_kernels: bool = False
) -> Exported:
    """Raises UsageError, and writes nothing there, if the package would have no function."""
    name = _checked(name or re.sub(r"[-. ]", "_", folder.resolve().name))
    check_room(folder, {})
    for other in packages_in(folder) - {name}:
        raise UsageError(f"{folder} holds the package {other}: give --name {other}, or export to another folder")
    plan, earlier = bench.plan(), earlier_ops(folder, name)
    known = sorted([*plan.ops, *plan.broken])
    for op in set(bench.options.ops or ()) - set(known):
        raise UsageError(f'--config ops names "{op}", which is not in specs/')

    def study(snapshot: SpecRecord) -> Behaviour:
        return bench.engine.study_reference(bench.op_for(snapshot)).value

    ops: dict[str, Selection] = {}
    why_not = dict.fromkeys(earlier.keys() - set(known), "it is not in specs/")
    for op in (op for op in known if op in (bench.options.ops or known) or op in earlier):
        try:
            results = bench.results(op)
            parameters_of(results.plan.spec)
            ops[op] = select_from(results, study, unfinished=unfinished)
        except (SpecError, UsageError) as why:
            why_not[op] = str(why)
    _demand_some([*ops, *earlier], why_not, bench)
    platform = EnvironmentRecord.read(plan.environment).platform if ops else None
    package = Package(name, ops, platform, earlier)
    files_of = Package.files_for_kernels if for_kernels else Package.files
    check_room(folder, files_of(package))
    found = _try_all(package, bench) if ops else {}
    failed = {op: record for op, record in found.items() if isinstance(record, ValidateRecord)}
    why_not |= {op: f"its exported code is {record.outcome}: {record.reason}" for op, record in failed.items()}
    package = Package(name, {op: own for op, own in found.items() if isinstance(own, Selection)}, platform, earlier)
    _demand_some(package.functions, why_not, bench)
    write_package(folder, files_of(package))
    return Exported(package, platform, why_not, list(failed))


def _try_all(package: Package, bench: Workbench) -> dict[str, Selection | ValidateRecord]:
    """By op, where its kernels win; or the record of its failure.

    An op is surveyed while it is judged, since each of the two leaves the GPU idle for much of its time.
    """
    jobs = jobs_per_gpu(bench.gpu.memory_mib) if bench.gpu else len(package.ops)
    with only_one("export"), contextlib.ExitStack() as stack:
        threads = ThreadPoolExecutor(min(len(os.sched_getaffinity(0)), jobs))
        stack.callback(threads.shutdown, cancel_futures=True)  # after Ctrl-C or an error, no more jobs begin
        judged = {op: threads.submit(retrying, partial(judge_exported, package, op, bench)) for op in package.ops}
        surveyed = {op: threads.submit(retrying, partial(with_regions, package, op, bench)) for op in package.ops}
        return {op: surveyed[op].result() if (record := judged[op].result()).passed else record for op in package.ops}


def _checked(name: str) -> str:
    if not re.fullmatch(r"[A-Za-z]([A-Za-z0-9_]*[A-Za-z0-9])?", name) or keyword.iskeyword(name):
        raise UsageError(f'"{name}" cannot name a package: give --name, with letters, digits and underscores')
    if name in (*_TAKEN, *sys.stdlib_module_names):
        raise UsageError(f'"{name}" is the name of another module: give --name')
    return name


def _demand_some(ops: Collection[str], why_not: dict[str, str], bench: Workbench) -> None:
    if not ops:
        reasons = [f"\n  {op}: {why}" for op, why in why_not.items()]
        raise UsageError(
            f"nothing to export on {bench.settings.device}; it takes the records of a run with the same settings"
            + "".join(reasons)
        )
