"""Performs a job, for a rule or for a check: takes a GPU, runs the stage, and stores what comes of it."""

import contextlib
import json
import math
import time
from collections.abc import Callable, Sequence
from datetime import UTC, datetime

from kernelmill.engine import Engine
from kernelmill.engine.values import Answer
from kernelmill.errors import KernelmillError, SpecError
from kernelmill.execution.gpus import take_gpu, take_seats
from kernelmill.execution.host import find_gpus
from kernelmill.files import append_line, write_atomically
from kernelmill.records.op import State
from kernelmill.records.version import RECORD_OF, VersionRecord
from kernelmill.workflow.job import Job
from kernelmill.workflow.stages import STAGES, Done
from kernelmill.workspace.kept_cases import keep_cases
from kernelmill.workspace.layout import fault_of, log_of
from kernelmill.workspace.store import store

_TIMED = ("tune", "benchmark", "baselines", "select", "compare")
_COMPARISONS = ("tune", "baselines", "select")  # each has a process for each contender
_WITHOUT_GPU = ("write", "targets")


def perform(
    job: Job, engine: Engine, gpus: Sequence[str] = (), begun: tuple[float, Callable[[], Done]] | None = None
) -> str:
    """Returns a line for the terminal. `gpus` has their UUIDs, where there are several.

    `begun` is for work that is under way: when it started, and a function that waits for it.
    """
    started, finish = begun or (time.monotonic(), lambda: work_on(job, engine, gpus))
    before = _state(job)
    try:
        answer, result = _skip(job) or finish()
        keep_cases(job.kept_cases, job.version or "", answer.failed_cases)
        store(answer, job.output)
    except (KernelmillError, OSError) as error:
        with contextlib.suppress(OSError):  # a full disk may be the fault
            write_atomically(fault_of(job.output), str(error))
            _journal(job, before, f"failed: {error}", time.monotonic() - started)
        raise
    fault_of(job.output).unlink(missing_ok=True)
    seconds = time.monotonic() - started
    _journal(job, before, result, seconds)
    if isinstance(answer.value, VersionRecord) and answer.value.help:
        result += f"\n  Read: kernelmill explain {answer.value.help}"
    return f"{' '.join(filter(None, (job.op, job.version, job.stage)))} ({seconds:.1f} s): {result}"


def work_on(job: Job, engine: Engine, gpus: Sequence[str]) -> Done:
    """Stores nothing. Any GPU can judge, but an op's times all come from one."""
    home = job.layout.home_gpu(str(job.op)) if job.stage in _TIMED else None
    job.output.parent.mkdir(parents=True, exist_ok=True)
    with take_gpu(gpus, home) if gpus else contextlib.nullcontext() as gpu, _room_for(job, gpu, engine.tick):
        variables = {**engine.variables, **({"CUDA_VISIBLE_DEVICES": gpu} if gpu else {})}
        return STAGES[job.stage](job, engine.using(variables=variables, log=log_of(job.output)))


def _room_for(job: Job, name: str | None, tick: Callable[[], None]) -> contextlib.AbstractContextManager[None]:
    """A job that has failed may have lacked memory, so it is tried again with the GPU to itself."""
    gpus = find_gpus() if job.settings.kind == "cuda" and job.stage not in _WITHOUT_GPU else {}
    if not (gpu := gpus.get(name or next(iter(gpus), ""))):
        return contextlib.nullcontext()
    return take_seats(gpu, math.inf if fault_of(job.output).exists() else 1 + (job.stage in _COMPARISONS), tick)


def _skip(job: Job) -> Done | None:
    """A version's stages after one that it has not passed."""
    previous = RECORD_OF[job.after[-1].stem].read(job.after[-1]) if job.stage in RECORD_OF and job.after else None
    if not previous or previous.passed:
        return None
    reason = previous.reason if previous.outcome == "skipped" else f"{previous.outcome} at {previous.stage}"
    record = RECORD_OF[job.stage](op=previous.op, version=previous.version, outcome="skipped", reason=reason)
    return Answer(record), record.in_words


def _state(job: Job) -> State | None:
    try:
        return job.plan().state if job.op else None
    except SpecError:
        return "start"


def _journal(job: Job, before: State | None, result: str, seconds: float) -> None:
    line = {
        "time": datetime.now(UTC).isoformat(timespec="milliseconds"),
        "stage": job.stage,
        "op": job.op,
        "version": job.version,
        "state_before": before,
        "state_after": _state(job),
        "arguments": job.model_dump(mode="json", exclude={"stage"}, exclude_defaults=True),
        "result": result,
        "seconds": round(seconds, 2),
    }
    append_line(job.layout.journal, json.dumps(line))
