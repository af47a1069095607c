"""The workspace that is the working directory, with an engine for some settings."""

import contextlib
import os
from collections.abc import Callable, Iterator, Sequence
from functools import cached_property
from pathlib import Path

import yaml

from kernelmill.engine import Engine
from kernelmill.engine.source import inspect_kernel
from kernelmill.engine.values import Op
from kernelmill.errors import KernelmillError, SpecError, UsageError
from kernelmill.execution.host import find_gpus
from kernelmill.execution.process.address import SUPERVISOR
from kernelmill.execution.process.supervisor import Supervisor
from kernelmill.files import write_atomically
from kernelmill.records.environment import EnvironmentRecord
from kernelmill.records.op import SpecRecord
from kernelmill.records.summary import OpSummary
from kernelmill.records.version import SNAPSHOT, VersionRecord
from kernelmill.report.gather import OpResults, gather
from kernelmill.report.render import render_reports
from kernelmill.report.summarise import summarise, summarise_refusal
from kernelmill.spec.kernel import Kernel
from kernelmill.workflow.command import default_config
from kernelmill.workflow.direct import DirectRun
from kernelmill.workspace.container.binds import IMAGE_PYTHON, Container, without_the_hosts
from kernelmill.workspace.container.image import build, choose_image
from kernelmill.workspace.kept_cases import keep_cases, kept_cases
from kernelmill.workspace.layout import Layout
from kernelmill.workspace.plan import OpPlan, Plan, plan_op, plan_workspace
from kernelmill.workspace.repair import repair
from kernelmill.workspace.retry import judge_again
from kernelmill.workspace.settings import Options, read_options, settle, unusual
from kernelmill.workspace.shown import Variant, choose_shown, shown_plan
from kernelmill.workspace.tidy import tidy
from kernelmill.workspace.turn import only_one, take_turn

Progress = Callable[[str | None], None]  # gets each job's line, and None often in between

_WARM_S = "300"
_supervisors: dict[tuple[str, ...], Supervisor] = {}  # by container, so that a server's calls share warm processes


class Workbench:
    def __init__(self, config: Sequence[str] = (), progress: Progress = lambda _: None) -> None:
        """`config` holds NAME=VALUE words."""
        options = self.options = options_from(config)
        if options.nightly or options.strict:
            raise UsageError("nightly and strict are settings of `kernelmill run` alone")
        self._gpus, self.progress = find_gpus(), progress
        self.gpu = next(iter(self._gpus.values()), None)
        self._image, _ = choose_image(options, self.gpu)
        self.settings = settle(options, self.gpu, self._image.identity if self._image else None)
        self.layout = Layout(self.settings.device)

    @cached_property
    def engine(self) -> Engine:
        """On the host its processes stay warm for the next command. In a container they end with this process."""
        variables = {"KERNELMILL_IDLE_S": os.environ.get("KERNELMILL_IDLE_S", _WARM_S)}
        if self._image:
            build(self._image)
            container = Container.of(self._image.path)
            command = container.command(with_gpu=self.settings.kind == "cuda")
            key = (self.settings.key, *command, *without_the_hosts())
            _supervisors[key] = _supervisors.get(key) or Supervisor(IMAGE_PYTHON, [*command, *without_the_hosts()])
            variables |= container.variables | {SUPERVISOR: _supervisors[key].address}
        return Engine(self.settings, variables, tick=lambda: self.progress(None), keeps_spares=True)

    def plan(self) -> Plan:
        return plan_workspace(self.settings.device, self.settings.key)

    def plan_of(self, op: str) -> OpPlan:
        """Raises SpecError if its spec is refused."""
        return plan_op(self.layout, self.settings.key, op)

    def results(self, op: str) -> OpResults:
        return gather(self.plan_of(op))

    def summary(self, op: str) -> OpSummary:
        try:
            return summarise(self.results(op))
        except SpecError as error:
            return summarise_refusal(str(error))

    def op_for(self, snapshot: SpecRecord) -> Op:
        """For asking the engine about a spec that need not be the workspace's."""
        self._run().prepare(None)
        return Op(snapshot, EnvironmentRecord.read(self.layout.environment(self.settings.key)))

    def judge(self, name: str, version: str | None = None, *, until: str = "select") -> None:
        """Makes the records that are due for one version, or for all. Raises KernelmillError if a job fails."""
        for _ in self.judging(name, version, until=until):
            pass

    def judging(self, name: str, version: str | None, *, until: str = "select", force: bool = False) -> Iterator[str]:
        """The same, pausing after `validate` and after `benchmark`."""
        with take_turn(name), self._reporting(name, version):
            op, run = self.plan_of(name), self._run()
            own = [each for each in op.versions if version in (None, each.name)]
            for path in repair(Plan(self.layout, self.layout.environment(self.settings.key), {name: op}, {})):
                self.progress(f"kernelmill: {path} was damaged, and is made again")
            for line in tidy(self.layout, op, own, self.options):
                self.progress(f"kernelmill: {line}")
            for each in own if force else ():
                judge_again(op, each)
            run.prepare(op)
            for stage in ["run"] if until == "run" else ["validate", "benchmark"]:
                for each in own:
                    run.advance(op, each, stage)
                yield stage
            for each in own if self.options.targets else ():
                run.compile_for_targets(op, each)
            if until == "select":
                run.finish(op)

    def try_quickly(self, name: str, version: str) -> tuple[VersionRecord, Path]:
        """On small cases alone. It stores no record, but a case that fails is kept. Also gives the version's file."""
        op = self.plan_of(name)
        own = next(each for each in op.versions if each.name == version)
        kernel, cases = Kernel(f"{version}.py", own.read()), self.layout.kept_cases(name)
        if not (written := inspect_kernel(name, kernel)).passed:
            return written, own.source
        answer = self.engine.validate(self.op_for(op.snapshot), kernel, kept_cases(cases, version), quick=True)
        keep_cases(cases, version, answer.failed_cases)
        folder = self.layout.quick(name)
        for file, content in (answer.files and answer.files | {SNAPSHOT: kernel.source}).items():
            write_atomically(folder / file, content)
        return answer.value.beside(folder / SNAPSHOT), own.source

    def render(self, whole: Sequence[str] = (), version: str | None = None) -> None:
        """Brings the reports up to date, but for their pictures. The arguments say what has just been judged."""
        with only_one("reports"):
            choose_shown(
                self.plan(), Variant(words=unusual(self.options), machine=self.settings.machine), whole, version
            )
            render_reports(shown_plan(self.settings.device, self.settings.key), draw=False)

    @contextlib.contextmanager
    def _reporting(self, op: str, version: str | None) -> Iterator[None]:
        judged = ([], f"{op}/{version}") if version else ([op], None)
        try:
            yield
        except KernelmillError:
            with contextlib.suppress(KernelmillError, OSError):  # the first error is the one to show
                self.render(*judged)
            raise
        self.render(*judged)

    def _run(self) -> DirectRun:
        several = self.settings.kind == "cuda" and len(self._gpus) > 1
        return DirectRun(self.engine, list(self._gpus) if several else [], self.progress)


def options_from(config: Sequence[str]) -> Options:
    """With no words, the workspace's own."""
    return read_options(dict(map(_setting, list(config) or default_config())))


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
