"""The command behind every rule. A stage that needs torch is handed to the fork server, so this starts quickly."""

import argparse
import contextlib
import json
import os
import sys
import traceback
from multiprocessing.connection import wait
from pathlib import Path
from typing import Any

from kernelmill.errors import KernelmillError, MachineFault
from kernelmill.execution.process import watchdog
from kernelmill.execution.process.address import SUPERVISOR
from kernelmill.execution.process.client import Child
from kernelmill.execution.process.supervisor import call_supervisor
from kernelmill.workspace.turn import failure_in_this_run, join_run


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--settings", required=True, type=_pairs)
    parser.add_argument("--gpus", type=_pairs, help="where there are several: UUID=NAME IN CUDA_VISIBLE_DEVICES,...")
    parser.add_argument("stage")
    parser.add_argument("--op", action="append", default=[])
    parser.add_argument("--spec")
    parser.add_argument("--after", nargs="*", default=[])
    parser.add_argument("--output")
    parser.add_argument("--log", required=True, type=Path)
    args = parser.parse_args()
    job = {name: getattr(args, name) for name in ("stage", "settings", "spec", "after", "output")}
    job["op"] = next(iter(args.op), None)
    try:
        with join_run():
            args.log.touch()
            if args.output and (cause := failure_in_this_run(Path(args.output))):
                raise KernelmillError(cause)
            if args.stage == "report":
                _report(args.settings)
            elif args.stage == "demand":
                _demand_end(args.settings, args.op)
            else:
                line = _write(job) if args.stage == "write" else _delegate(job, args.log, args.gpus)
                sys.stderr.write(f"{line}\n")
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


def _delegate(job: dict[str, Any], log: Path, gpus: dict[str, str] | None) -> str:
    with contextlib.ExitStack() as stack:
        variables = {"CUDA_VISIBLE_DEVICES": stack.enter_context(_gpu_for(job, gpus))} if gpus else {}
        lifelines = [stack.enter_context(call_supervisor(os.environ[SUPERVISOR]))] if SUPERVISOR in os.environ else []
        output = stack.enter_context(log.open("a"))
        judge = Child("kernelmill.engine.dispatch:serve", output.fileno(), cwd=Path.cwd(), variables=variables)
        stack.enter_context(judge)
        try:
            judge.channel.send_bytes(json.dumps(job).encode())
            if judge.channel not in wait([judge.channel, *lifelines]):
                raise MachineFault("the run that this job belongs to has ended")
            answer: dict[str, str] = json.loads(judge.channel.recv_bytes())
        except (EOFError, ConnectionError):
            if (status := judge.wait(10)) == -watchdog.SIGNAL:
                _give_up_on_reference(job, log)
            raise MachineFault(f"the judge's process ended with status {status}; see {log}") from None
    if "failed" in answer:
        raise KernelmillError(answer["failed"])
    return answer["done"]


# The functions below import what they need themselves, which spares every other job the time.


def _gpu_for(job: dict[str, Any], gpus: dict[str, str]) -> contextlib.AbstractContextManager[str]:
    """Any GPU can judge, but an op's times all come from one."""
    from kernelmill.execution.gpus import take_gpu
    from kernelmill.workspace.layout import Layout

    is_timed = job["stage"] in ("tune", "benchmark", "baselines", "select", "compare")
    return take_gpu(gpus, Layout(job["settings"]["device"]).home_gpu(job["op"]) if is_timed else None)


def _give_up_on_reference(job: dict[str, Any], log: Path) -> None:
    from kernelmill.engine.job import Job, fail_for_good, reference_timeout

    fail_for_good(stuck := Job.model_validate(job), reference_timeout(stuck, log.read_text(errors="replace")))


def _write(job: dict[str, Any]) -> str:
    from kernelmill.engine.job import Job, perform
    from kernelmill.engine.write import write_version

    return perform(Job.model_validate(job), write_version)


def _report(settings: dict[str, str]) -> None:
    from kernelmill.report.render import render_reports
    from kernelmill.workflow.focus import Focus
    from kernelmill.workspace.shown import shown_plan

    render_reports(shown_plan(settings["device"], settings["key"]), draw=not Focus.of_this_run())


def _demand_end(settings: dict[str, str], ops: list[str]) -> None:
    from kernelmill.records.summary import Summary
    from kernelmill.workspace.layout import Layout

    summary = Summary.read(Layout(settings["device"]).summary_json)
    short = {name: op for name, op in summary.ops.items() if name in ops and op.state != "end"}
    if short:
        raise KernelmillError("\n".join(op.error or f"strict: {name} {op.missing}" for name, op in short.items()))


if __name__ == "__main__":
    sys.exit(main())
