"""One op of a package, written among the workspace's results so that the engine can call it as a kernel file."""

import shutil
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from kernelmill.authoring.workbench import Workbench
from kernelmill.engine.values import Answer, Value
from kernelmill.execution.dependencies import Surroundings
from kernelmill.export.package import Package
from kernelmill.files import digest, write_atomically
from kernelmill.records.version import SNAPSHOT
from kernelmill.spec.kernel import Kernel
from kernelmill.workspace.store import store


class Staged:
    """`record` is where that stage's result for this very code lies, if there is one."""

    def __init__(self, package: Package, name: str, bench: Workbench, stage: str) -> None:
        self._package, self._name = package.only(name), name
        self._files = self._package.code()
        plan, self._home = package.ops[name].results.plan, bench.layout.exported(name, stage)
        key = digest(str(plan.records["spec"]), *self._files, *self._files.values())
        self.record = self._home / Surroundings().current_key(self._home, key, [stage]) / f"{stage}.json"
        self.engine = bench.engine.using(keeps_spares=False, log=self.record.with_suffix(".log"))
        self.op = bench.op_for(plan.snapshot)

    def write(self, contenders: Sequence[Mapping[str, Any]] = ()) -> Kernel:
        shutil.rmtree(self._home, ignore_errors=True)
        source = self._package.as_version(self._name, Path.cwd() / self.record.parent, contenders)
        for file, content in (self._files | {SNAPSHOT: source}).items():
            write_atomically(self.record.parent / file, content)
        return Kernel("exported.py", source)

    def keep(self, answer: Answer[Value]) -> Value:
        store(answer, self.record)
        return answer.value
