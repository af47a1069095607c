"""The part of a workspace that one of the other front ends asks a run for."""

import os
from pathlib import Path
from typing import Literal, Self

from kernelmill.model import Model
from kernelmill.workspace.plan import OpPlan

FOCUS = "_KERNELMILL_FOCUS"  # a variable, since --config would split a file's name at a comma, or read it as a number


class Focus(Model):
    op: str
    version: str | None = None  # None: all of them
    until: Literal["run", "select"] = "select"
    force: bool = False  # judge the version again, whatever its records say

    @classmethod
    def of_this_run(cls) -> Self | None:
        return cls.model_validate_json(os.environ[FOCUS]) if FOCUS in os.environ else None

    def records(self, op: OpPlan) -> list[Path]:
        """The best is chosen only if that takes the judging of no other version."""
        own = [version for version in op.versions if self.version in (None, version.name)]
        if self.until == "run":
            return [op.records["spec"], *(version.records[stage] for version in own for stage in ("write", "run"))]
        others = [path for version in op.versions if version not in own for path in version.records.values()]
        left_out = set() if all(map(Path.exists, others)) else {*others, op.records["select"]}
        return [path for path in op.all_records if path not in left_out]
