"""One stage for one op or version: the records that it builds on, and the one that it makes."""

from pathlib import Path
from urllib.parse import unquote

from kernelmill.engine.settings import Settings
from kernelmill.engine.values import Op
from kernelmill.errors import KernelmillError
from kernelmill.model import Model
from kernelmill.records.environment import EnvironmentRecord
from kernelmill.records.op import SpecRecord
from kernelmill.records.version import RECORD_OF
from kernelmill.workspace.layout import Layout
from kernelmill.workspace.plan import OpPlan, plan_op


class Job(Model):
    stage: str
    settings: Settings
    output: Path
    op: str | None = None
    spec: Path | None = None  # the op's snapshot
    after: list[Path] = []  # the records that it builds on

    @property
    def layout(self) -> Layout:
        return Layout(self.settings.device)

    @property
    def version(self) -> str | None:
        return unquote(self.output.parents[1].name) if self.stage in (*RECORD_OF, "targets") else None

    @property
    def kept_cases(self) -> Path:
        return self.layout.kept_cases(str(self.op))

    def read_op(self) -> Op:
        assert self.spec
        return Op(SpecRecord.read(self.spec), EnvironmentRecord.read(self.layout.environment(self.settings.key)))

    def plan(self) -> OpPlan:
        """What the op's folder holds at this moment."""
        return plan_op(self.layout, self.settings.key, str(self.op))

    def changed(self) -> KernelmillError:
        return KernelmillError(f"specs/{self.op} changed during the run: run again to judge what it holds now")
