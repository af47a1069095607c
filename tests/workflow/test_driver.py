"""The driver's hold on Snakemake's scheduler, in Snakefiles that hold nothing else."""

import subprocess
import sys

from support import ADD_SPEC, INTERPRETER

JOBS = 60
SNAKEFILE = f"""\
from kernelmill.workflow.driver import Driver

mill = Driver(workflow, config)

rule all:
    input: expand("{{at}}.threads", at=range({JOBS}))

rule count:
    output: "{{at}}.threads"
    shell: "ls /proc/$PPID/task | wc -l > {{output}}"
"""
TERMINATED = """
onstart:
    import signal
    mill.begin()
    with workflow.scheduler._lock:
        signal.raise_signal(signal.SIGTERM)
"""


def snakemake(workspace, snakefile):
    """Returns how it ended, and how many threads Snakemake had during each job."""
    workspace.add("add", ADD_SPEC)
    (workspace.root / "Snakefile").write_text(snakefile)
    flags = ["--cores", "1", "--scheduler", "greedy", "--config", f"device={INTERPRETER}", "container=off"]
    command = [sys.executable, "-m", "snakemake", *flags]
    done = subprocess.run(command, cwd=workspace.root, capture_output=True, text=True, timeout=120)
    return done, [int(file.read_text()) for file in workspace.root.glob("*.threads")]


def test_jobs_that_have_ended_leave_no_alarm_running(workspace):
    _, threads = snakemake(workspace, SNAKEFILE)
    assert len(threads) == JOBS and min(threads) > 1 and max(threads) < JOBS / 3


def test_sigterm_ends_a_run_whose_scheduler_is_busy(workspace):
    done, threads = snakemake(workspace, SNAKEFILE + TERMINATED)
    assert done.returncode == 1 and "Will exit after" in done.stderr and len(threads) < JOBS
