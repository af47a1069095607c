"""The judge's process: a child of the fork server that performs one job."""

import json
import os
import traceback
from multiprocessing.connection import Connection

from kernelmill.engine.baselines import time_baselines
from kernelmill.engine.benchmark import benchmark_version
from kernelmill.engine.compare import compare_with_history
from kernelmill.engine.environment import probe_environment
from kernelmill.engine.job import Job, Stage, message_of, perform
from kernelmill.engine.run import run_version
from kernelmill.engine.select import select_best
from kernelmill.engine.spec import snapshot_spec
from kernelmill.engine.targets import compile_for_targets
from kernelmill.engine.tune import tune_version
from kernelmill.engine.validate import validate_version
from kernelmill.execution.process import watchdog
from kernelmill.execution.process.imports import noting_imports

STAGES: dict[str, Stage] = {
    "environment": probe_environment,
    "spec": snapshot_spec,
    "run": run_version,
    "validate": validate_version,
    "tune": tune_version,
    "benchmark": benchmark_version,
    "targets": compile_for_targets,
    "baselines": time_baselines,
    "select": select_best,
    "compare": compare_with_history,
}


def serve(channel: Connection) -> None:
    # A judge uses one stream, and a context with one connection is made in half the time. putenv leaves os.environ,
    # and so the workers, as they are.
    os.putenv("CUDA_DEVICE_MAX_CONNECTIONS", "1")
    job = Job.model_validate_json(channel.recv_bytes())
    watchdog.enable(job.settings.reference_timeout_s)
    try:
        with noting_imports(in_image=job.settings.in_image) as loaded:
            answer = {"done": perform(job, STAGES[job.stage], loaded)}
    except Exception as error:
        traceback.print_exc()
        answer = {"failed": message_of(error)}
    channel.send_bytes(json.dumps(answer).encode())
