"""The workspace that is the working directory, as a run with some settings would see it."""

import contextlib
import os
import re
import select
import subprocess
from collections.abc import Callable, Iterator, Sequence
from datetime import UTC, datetime
from pathlib import Path

import yaml

from kernelmill.errors import KernelmillError, SpecError, UsageError
from kernelmill.execution.dependencies import python_path
from kernelmill.execution.host import find_gpu
from kernelmill.execution.process.tree import die_with_parent
from kernelmill.records.summary import OpSummary, Summary
from kernelmill.report.gather import OpResults, gather
from kernelmill.report.summarise import summarise, summarise_refusal
from kernelmill.workflow.command import default_config, snakemake_command
from kernelmill.workflow.focus import FOCUS, Focus
from kernelmill.workspace.container.image import choose_image
from kernelmill.workspace.layout import Layout
from kernelmill.workspace.plan import Plan, plan_op, plan_workspace
from kernelmill.workspace.settings import read_options, settle, unusual
from kernelmill.workspace.shown import Variant, choose_shown, shown_plan

Progress = Callable[[str | None], None]  # gets each job's line, and None about once a second in between

_WARM_S = "300"
_JOB_LINE = re.compile(r"(?:.* )?\w+ \([\d.]+ s\): |kernelmill: ")
_KEPT_LINES = 15


class Workbench:
    def __init__(self, config: Sequence[str] = (), root: Path = Path()) -> None:
        """`config` holds NAME=VALUE words. Another `root` than the working directory is for running alone."""
        self.config, self._root = list(config) or default_config(), root
        options = self.options = read_options(dict(map(_setting, self.config)))
        if options.nightly or options.strict:
            raise UsageError("nightly and strict are settings of `kernelmill run` alone")
        self._image = choose_image(options, demanded=False)
        self.settings = settle(options, find_gpu(), self._image.identity if self._image else None)
        self.layout = Layout(self.settings.device)

    def elsewhere(self, root: Path, ops: Sequence[str] = ()) -> "Workbench":
        """For running another workspace in the same way; with `ops`, on those."""
        config = [word for word in self.config if not (ops and word.startswith("ops="))]
        config += [f"ops={','.join(ops)}"] if ops else []
        if not (self._image and self._image.path.exists()):
            return Workbench(config, root)
        others = [word for word in config if not word.startswith(("image=", "base="))]
        return Workbench([*others, f"image={self._image.path.absolute()}"], root)

    def plan(self) -> Plan:
        return plan_workspace(self.settings.device, self.settings.key)

    def shown_plan(self) -> Plan:
        """What the reports should show. It takes the workspace's turn to ask."""
        choose_shown(self.plan(), Variant(words=unusual(self.options), machine=self.settings.machine))
        return shown_plan(self.settings.device, self.settings.key)

    def results(self, op: str) -> OpResults:
        """Raises SpecError if its spec is refused."""
        return gather(plan_op(self.layout, self.settings.key, op))

    def summary(self, op: str) -> OpSummary:
        try:
            return summarise(self.results(op))
        except SpecError as error:
            return summarise_refusal(str(error))

    def run(self, focus: Focus | None, progress: Progress = lambda _: None, flags: Sequence[str] = ()) -> None:
        """Has Snakemake make the records. Raises KernelmillError, with the cause, if it fails."""
        variables = {"KERNELMILL_IDLE_S": _WARM_S, **os.environ, **({FOCUS: focus.model_dump_json()} if focus else {})}
        variables |= {"PYTHONPATH": os.pathsep.join(python_path())} if python_path() and self._root != Path() else {}
        command = snakemake_command([*flags, *(["--config", *self.config] if self.config else [])], self._root)
        printed, began = [], datetime.now(UTC)
        with subprocess.Popen(
            command,
            cwd=self._root,
            env=variables,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            preexec_fn=die_with_parent,
        ) as snakemake:
            try:
                for line in _lines(snakemake):
                    printed += [line] if line else []
                    progress(line if line and _JOB_LINE.match(line) else None)
            except BaseException:
                snakemake.terminate()
                raise
        if snakemake.returncode:
            raise KernelmillError(self._cause(focus, began) or "\n".join(printed[-_KEPT_LINES:]))

    def _cause(self, focus: Focus | None, began: datetime) -> str | None:
        """From the reports, which a run renders after a failure too, unless it failed before its first job."""
        with contextlib.suppress(KernelmillError, OSError):
            summary = Summary.read(self._root / self.layout.summary_json)
            if summary.created >= began:
                with contextlib.chdir(self._root):
                    return summary.error or (self.summary(focus.op).error if focus else None)
        return None


def _setting(word: str) -> tuple[str, object]:
    name, equals, value = word.partition("=")
    if not equals:
        raise UsageError(f"--config {word}: write NAME=VALUE")
    try:
        if name == "ops":  # perhaps a list, of names that may look like numbers
            return name, yaml.load(value, yaml.BaseLoader) or value
        return name, value if name in ("device", "image", "base") else yaml.safe_load(value)
    except yaml.YAMLError:
        return name, value


def _lines(process: subprocess.Popen[bytes]) -> Iterator[str | None]:
    assert process.stdout
    rest = b""
    while True:
        if not select.select([process.stdout], [], [], 1)[0]:
            yield None
        elif chunk := os.read(process.stdout.fileno(), 2**16):
            *whole, rest = (rest + chunk).split(b"\n")
            yield from (line.decode(errors="replace") for line in whole)
        else:
            return
