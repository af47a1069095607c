"""The run under compute-sanitizer, on a stand-in GPU and with a tool that only starts the process."""

import os
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from kernelmill.records.environment import EnvironmentRecord
from kernelmill.records.op import SpecRecord
from kernelmill.spec.kernel import Kernel
from kernelmill.spec.model import Spec
from kernelmill.verify import validation
from kernelmill.verify.harness import Harness
from stand_in import stand_in_gpu
from support import ADD, StandIns, edited, gated, until

TOOL = """#!/bin/sh
while [ "${1#--}" != "$1" ]; do shift; done
SANITIZED=1 exec "$@"
"""
SPEC = {
    "op": "add",
    "reference": "torch.add",
    "inputs": {name: {"shape": ["N"], "layout": "contiguous"} for name in "xy"},
    "dtypes": ["float32"],
    "workloads": [{"N": 8}],
}


@pytest.fixture
def gpu(tmp_path, monkeypatch):
    stand_in_gpu.install(monkeypatch.setattr)
    (tmp_path / "compute-sanitizer").write_text(TOOL)
    (tmp_path / "compute-sanitizer").chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path), prepend=os.pathsep)
    monkeypatch.setattr(stand_in_gpu.StandInGpu, "compiles", True)
    monkeypatch.setattr(validation, "spare_cores", lambda: 1)
    found = StandIns(tmp_path, monkeypatch)
    found.set(elements=2000)
    return found


def sanitized_imports(source, log, timeout_s):
    """Judges a right kernel, and counts the processes that import it under the tool."""
    source = f"import os\nif 'SANITIZED' in os.environ:\n    print(file=open({str(log)!r}, 'a'), flush=True)\n{source}"
    environment = EnvironmentRecord(timeout_s=timeout_s, platform=stand_in_gpu.StandInGpu().platform())
    harness = Harness(environment, SpecRecord(spec=Spec.model_validate(SPEC)))
    coverage = validation.Validation(harness, Kernel("v1.py", source.encode()), 0).run()
    assert any("under compute-sanitizer" in check for check in coverage.checks)
    return len(log.read_text())


def test_a_kernel_that_sleeps_as_it_is_imported_keeps_no_timer_waiting(gpu, tmp_path):
    gate, log = tmp_path / "gate", tmp_path / "log"

    def time_something_else():
        until(lambda: gate.with_suffix(".reached").exists() and len(gpu.events("hosted")) == 2)
        time.sleep(1)  # for the second of those processes to import the kernel, if it is going to
        with stand_in_gpu.StandInGpu().lock.exclusive():
            was_imported = log.exists()
            gate.touch()
        return was_imported

    with ThreadPoolExecutor(1) as thread:
        timer = thread.submit(time_something_else)
        assert sanitized_imports(gated(gate), log, timeout_s=60) == 1
    assert not timer.result()


@pytest.mark.slow
def test_a_call_past_the_plain_time_limit_ends_the_early_run_and_is_allowed_in_the_later_one(gpu, tmp_path):
    wait = "    time.sleep(7 * ('SANITIZED' in os.environ and next(CALLS) == 0))\n    n = x"
    source = "import itertools, time\nCALLS = itertools.count()\n" + edited(ADD, "    n = x", wait)
    assert sanitized_imports(source, tmp_path / "log", timeout_s=5) == 2
