"""The command behind every rule."""

import argparse
import contextlib
import gc
import os
import sys
import traceback
from multiprocessing.connection import wait
from pathlib import Path

from kernelmill.engine import Engine
from kernelmill.engine.settings import Settings
from kernelmill.errors import KernelmillError, ReferenceTimeout, UsageError
from kernelmill.execution.process.address import SUPERVISOR
from kernelmill.execution.process.supervisor import call_supervisor
from kernelmill.records.summary import Summary
from kernelmill.workflow.job import Job
from kernelmill.workflow.perform import perform
from kernelmill.workspace.layout import Layout
from kernelmill.workspace.shown import shown_plan
from kernelmill.workspace.turn import failure_in_this_run, join_run, note_failure


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--settings", required=True, type=lambda text: Settings.model_validate(_pairs(text)))
    parser.add_argument("--gpus", type=lambda text: text.split(","), default=[], help="if several: UUID,UUID,...")
    parser.add_argument("stage")
    parser.add_argument("--op", action="append", default=[])
    parser.add_argument("--spec")
    parser.add_argument("--after", nargs="*", default=[])
    parser.add_argument("--output")
    parser.add_argument("--log", required=True, type=Path)
    args = parser.parse_args()
    try:
        with join_run():
            args.log.touch()
            if args.stage == "report":
                from kernelmill.report.render import render_reports  # no other job pays for its imports

                render_reports(shown_plan(args.settings.device, args.settings.key))
            elif args.stage == "demand":
                _demand_end(args.settings, args.op)
            else:
                fields = {name: getattr(args, name) for name in ("stage", "settings", "spec", "after", "output")}
                sys.stderr.write(f"{_perform(Job(**fields, op=next(iter(args.op), None)), args.gpus)}\n")
    except KeyboardInterrupt:
        return 130
    except (KernelmillError, OSError) as error:
        sys.stderr.write(f"{error}\n")
        with contextlib.suppress(OSError), args.log.open("a") as log:
            traceback.print_exc(file=log)
        return 1
    return 0


def _pairs(text: str) -> dict[str, str]:
    return dict(pair.split("=") for pair in text.split(","))


def _perform(job: Job, gpus: list[str]) -> str:
    if cause := failure_in_this_run(job.output):
        raise KernelmillError(cause)
    lifelines = [call_supervisor(os.environ[SUPERVISOR])] if SUPERVISOR in os.environ else []

    def tick() -> None:
        if wait(lifelines, 0):
            sys.exit("the run that this job belongs to has ended")  # which is no fault to record

    try:
        return perform(job, Engine(job.settings, tick=tick), gpus)
    except (ReferenceTimeout, UsageError) as error:  # Snakemake's retries would only repeat the wait
        note_failure(job.output, str(error))
        raise


def _demand_end(settings: Settings, ops: list[str]) -> None:
    summary = Summary.read(Layout(settings.device).summary_json)
    short = {name: op for name, op in summary.ops.items() if name in ops and op.state != "end"}
    if short:
        raise KernelmillError("\n".join(op.error or f"strict: {name} {op.missing}" for name, op in short.items()))


if __name__ == "__main__":
    gc.freeze()  # collecting what has been imported would be a tenth of a short job
    sys.exit(main())
