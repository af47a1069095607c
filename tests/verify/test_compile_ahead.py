import threading

import pytest

from kernelmill.execution.devices.cuda import CudaDevice
from kernelmill.spec.kernel import Kernel
from kernelmill.verify.cases.schedule import schedule, small_case
from kernelmill.verify.compile_ahead import compiling_ahead
from library.harnesses import harness_of
from support import ADD, gated, until


@pytest.fixture
def binaries(tmp_path, monkeypatch):
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path / "cache"))
    return lambda: set(tmp_path.glob("cache/*/kernel.cubin"))


def test_helpers_compile_each_case_and_one_that_hangs_ends_with_the_block(binaries, tmp_path):
    harness = harness_of("vector_add")
    cases = [
        small_case(harness.spec, harness.device.budget).model_copy(update={"dtype": dtype})
        for dtype in harness.spec.dtypes
    ]
    with compiling_ahead(harness, Kernel("v1.py", ADD.encode()), cases, 2):
        until(lambda: len(binaries()) == 3)
    with compiling_ahead(harness, Kernel("v1.py", gated(tmp_path / "gate").encode()), cases, 1):
        until((tmp_path / "gate.reached").exists)
    assert len(binaries()) == 3


def test_a_helper_that_fails_does_not_wait_for_a_judge_that_has_the_device_to_itself(tmp_path):
    harness, gate = harness_of("vector_add"), tmp_path / "gate"
    kernel = Kernel("v1.py", f"def solve(x, y):\n    exec({gated(gate)!r})\n".encode())

    def second_try():
        cases = [small_case(harness.spec, harness.device.budget)]
        with harness.device.lock.exclusive(), compiling_ahead(harness, kernel, cases, 1):
            until(gate.with_suffix(".reached").exists)

    (judge := threading.Thread(target=second_try, daemon=True)).start()
    until(lambda: not judge.is_alive())
    assert gate.with_suffix(".reached").exists()


def test_a_second_try_lets_go_of_the_device_while_it_compiles(tmp_path):
    harness, gate = harness_of("vector_add"), tmp_path / "gate"
    (ninja := tmp_path / "ninja").write_text(
        f"#!/bin/sh\ntouch {gate}.reached\nuntil [ -e {gate} ]; do sleep 0.1; done\n"
    )
    ninja.chmod(0o755)
    kernel = Kernel("v1.py", f"import subprocess\nsubprocess.run([{str(ninja)!r}])\n{ADD}".encode())

    def time_something_else():
        until(gate.with_suffix(".reached").exists)
        with harness.device.lock.exclusive():
            gate.touch()

    threading.Thread(target=time_something_else, daemon=True).start()
    with harness.device.lock.exclusive(), harness.kernel(kernel, "compile"):
        assert gate.exists()


@pytest.mark.gpu
def test_a_launch_on_the_gpu_finds_what_was_compiled_without_it(binaries):
    harness, kernel = harness_of("vector_add", CudaDevice()), Kernel("v1.py", ADD.encode())
    cases = schedule(harness.spec, harness.device.budget, seed=1).generated[::8]
    with harness.kernel(kernel, "compile") as helper:
        for case in cases:
            harness.compile(helper, case)
    compiled = binaries()
    with harness.kernel(kernel) as worker:
        for case in cases:
            harness.launch(worker, case)
    assert compiled and binaries() == compiled
