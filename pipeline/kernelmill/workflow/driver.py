"""What the rules ask of kernelmill, in any Snakemake process. The one module that touches Snakemake's internals."""

import atexit
import contextlib
import logging
import os
import shlex
import signal
import sys
import threading
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from kernelmill.bundle import module_command
from kernelmill.errors import KernelmillError, UsageError
from kernelmill.execution.gpus import jobs_per_gpu
from kernelmill.execution.host import find_gpus
from kernelmill.execution.process.address import SUPERVISOR
from kernelmill.execution.process.supervisor import Supervisor
from kernelmill.workflow.manifest import MANIFEST, Manifest
from kernelmill.workflow.run import Run
from kernelmill.workspace.container.binds import IMAGE_PYTHON, Container, without_the_hosts
from kernelmill.workspace.layout import Layout, log_of
from kernelmill.workspace.plan import OP_NAME
from kernelmill.workspace.settings import Options
from kernelmill.workspace.turn import join_run

_SLURMS_ADDRESS = ("SLURM_CLUSTERS", "SLURM_CONF", "SLURM_CONF_SERVER", "SLURM_JWT")
_CHATTER = ("Select jobs to execute", "Execute ", "Finished jobid", "Activating singularity image", "--keep-incomplete")


class Driver:
    op_pattern = OP_NAME

    def __init__(self, workflow: Any, config: Mapping[str, Any]) -> None:
        self._workflow, deployment = workflow, workflow.deployment_settings
        self._run: Run | None = None
        self._interrupted = False
        _keep_one_alarm()
        _keep_slurms_address()
        with _plainly():
            self._gpus = find_gpus()
            self._gpu = next(iter(self._gpus.values()), None)
            if workflow.is_main_process:
                self._run = Run(
                    config,
                    self._gpu,
                    dry=workflow.output_settings.dryrun,
                    wants_container=any(method.name == "APPTAINER" for method in deployment.deployment_method),
                    container_flags=deployment.apptainer_args,
                )
                self._manifest = self._run.manifest
                atexit.register(self._say_goodbye)
            else:
                self._share = join_run(is_another_host=True)
                atexit.register(self._share.close)
                self._manifest = Manifest.read(MANIFEST)
            container, settings = self._manifest.container, self._manifest.settings
            python = IMAGE_PYTHON if container else sys.executable
            self._supervisor = Supervisor(python, self._enter(container) if container else [])
            os.environ[SUPERVISOR] = self._supervisor.address
        self.layout = Layout(settings.device)
        self.environment = str(self.layout.environment(settings.key))
        self.stamp = str(self._run.stamp if self._run else self.layout.stamp)
        self.image = container.image if container else Options().image
        self.command = self._command(python)
        if not self._run:
            self._share_the_gpu()

    def version_file(self, stage: str) -> str:
        return str(self.layout.version_record("{op}", "{version}", "{key}", stage))

    def op_file(self, stage: str) -> str:
        return str(self.layout.op_record("{op}", "{key}", stage))

    def log(self, record: str | Path) -> str:
        return str(log_of(Path(record)))

    def spec_record(self, wildcards: Any) -> str:
        return self._manifest.ops[wildcards.op].spec

    def baselines_record(self, wildcards: Any) -> str:
        return self._manifest.ops[wildcards.op].baselines

    def select_record(self, wildcards: Any) -> str:
        return self._manifest.ops[wildcards.op].select

    def tune_record(self, wildcards: Any) -> list[str]:
        """None for a version without CONFIGS."""
        path = str(self.layout.version_record(wildcards.op, wildcards.version, wildcards.key, "tune"))
        return [path] if path in self._manifest.ops[wildcards.op].tunings else []

    def benchmark_records(self, wildcards: Any) -> list[str]:
        return self._manifest.ops[wildcards.op].benchmarks

    @property
    def records(self) -> list[str]:
        return self._run.records if self._run else []

    @property
    def op_logs(self) -> list[str]:
        return [str(self.layout.op_log(name)) for name in self._manifest.ops]

    @property
    def demands(self) -> list[str]:
        """Arguments for the job that sets the exit status; none if nothing could fail it."""
        return [f"--op={name}" for name in self._run.demands] if self._run else []

    def keep_rules_together(self) -> None:
        """In a Slurm job, runs its rules side by side from this process, once they are all defined.

        Slurm's plugin would run one at a time, each under a new Snakemake and so with a new fork server.
        """
        if not self._run and (cores := os.environ.get("SLURM_CPUS_ON_NODE")):
            self._workflow.localrules(*(rule.name for rule in self._workflow.rules))
            self._workflow.register_resource("_nodes", int(cores))

    def begin(self) -> None:
        assert self._run
        on_cluster = self._workflow.non_local_exec
        with _plainly():
            self._run.begin(on_cluster=on_cluster)
        if not on_cluster:
            self._share_the_gpu()
        self._hush_scheduler()
        signal.signal(signal.SIGPIPE, signal.SIG_DFL)  # with its output closed, Snakemake would hang in its logger
        for number in signal.SIGINT, signal.SIGTERM:
            self._end_jobs_on(number)

    def finish(self, *, succeeded: bool) -> None:
        assert self._run
        with _plainly():
            status = self._run.finish(succeeded=succeeded, interrupted=self._interrupted)
        if status:
            raise SystemExit(status)

    def _hush_scheduler(self) -> None:
        """Leaves on the terminal each job's own line and the count of steps. Snakemake's log file keeps everything."""
        for handler in logging.getLogger("snakemake.logging").handlers:
            if handler.name == "DefaultStreamHandler":
                handler.addFilter(lambda record: not str(record.msg).startswith(_CHATTER))

    def _enter(self, container: Container) -> list[str]:
        """Has Snakemake run the jobs in the container. Returns the command that runs something else there."""
        from snakemake.settings.types import DeploymentMethod

        # The submitting host only renders reports if it has no GPU, and --nv would complain there.
        with_gpu = self._manifest.settings.kind == "cuda" and bool(self._gpu or not self._run)
        os.environ.update(container.variables)
        self._workflow.deployment_settings.imply_deployment_method(DeploymentMethod.APPTAINER)
        self._workflow.deployment_settings.apptainer_args = shlex.join(container.arguments(with_gpu=with_gpu))
        return [*container.command(with_gpu=with_gpu), *without_the_hosts()]

    def _share_the_gpu(self) -> None:
        if not (self._gpu and self._gpu.memory_mib):
            return
        jobs = jobs_per_gpu(self._gpu.memory_mib) * len(self._gpus)
        self._workflow.register_resource("gpu_jobs", jobs)
        if scheduler := self._workflow.scheduler:
            # Without this, a scheduler that exists already counts what jobs give back, but not what they take.
            scheduler.global_resources["gpu_jobs"] = jobs

    def _end_jobs_on(self, number: signal.Signals) -> None:
        """Snakemake itself would wait for its jobs, unless the signal reached them too."""
        previous = signal.getsignal(number)

        def handle(*arguments: Any) -> None:
            assert callable(previous)
            self._interrupted = True
            self._supervisor.dismiss()
            if number == signal.SIGINT:
                previous(*arguments)
            else:  # Snakemake's handler waits for a lock, which the interrupted thread may hold
                threading.Thread(target=previous, args=arguments, daemon=True).start()

        if callable(previous):
            signal.signal(number, handle)

    def _command(self, python: str) -> str:
        settings = ",".join(f"{name}={value}" for name, value in self._manifest.settings if value is not None)
        command = [*module_command(python, "kernelmill.workflow.rule"), "--settings", settings]
        if self._manifest.settings.kind == "cuda" and len(self._gpus) > 1:
            command += ["--gpus", ",".join(self._gpus)]
        return shlex.join([*(without_the_hosts() if self._manifest.container else []), *command])

    def _say_goodbye(self) -> None:
        """Snakemake calls no handler when there is nothing to do, and prints more after those that it calls."""
        executed = getattr(self._workflow, "scheduler", None) is not None and not self._workflow.dryrun
        if self._run and executed and (words := self._run.closing_words()):
            print(f"\n{words}")


def _keep_one_alarm() -> None:
    """Each time the scheduler wakes it sets an alarm for a second later, and a job that ends wakes it too.

    So after 300 jobs it would wake 300 times a second, which takes a core. Here a new alarm replaces the last one.
    """
    from snakemake.scheduling.job_scheduler import JobScheduler

    alarm: threading.Timer | None = None

    def wake_after(scheduler: Any, seconds: float) -> None:
        nonlocal alarm
        if alarm:
            alarm.cancel()
        alarm = threading.Timer(seconds, scheduler._open_jobs.release)
        alarm.daemon = True  # or it would hold up the exit
        alarm.start()

    JobScheduler._schedule_reevalutation = wake_after


def _keep_slurms_address() -> None:
    """Started in a job, Slurm's plugin drops every SLURM_ variable, also those that say where the cluster is."""
    if not (plugin := sys.modules.get("snakemake_executor_plugin_slurm")):
        return
    drop = plugin.delete_slurm_environment

    def drop_the_jobs() -> None:
        kept = {name: os.environ[name] for name in _SLURMS_ADDRESS if name in os.environ}
        drop()
        os.environ.update(kept)

    setattr(plugin, "delete_slurm_environment", drop_the_jobs)  # noqa: B010


@contextlib.contextmanager
def _plainly() -> Iterator[None]:
    """Snakemake would wrap the message in a traceback of the Snakefile."""
    try:
        yield
    except (KernelmillError, OSError) as error:
        print(f"kernelmill: {error}", file=sys.stderr)
        raise SystemExit(2 if isinstance(error, UsageError) else 1) from None
