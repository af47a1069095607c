import gzip
import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from kernelmill.engine.tasks.run import _trace
from kernelmill.execution.devices import open_device
from kernelmill.spec.kernel import Kernel
from kernelmill.verify.cases.schedule import small_case
from library.harnesses import harness_of
from support import IMPORTS, line_of

SOURCE = f"""{IMPORTS}

@triton.jit
def copy_first(x_ptr, out_ptr, n, BLOCK: tl.constexpr):
    offs = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(out_ptr + offs, tl.load(x_ptr + offs, offs < n), offs < n)


@triton.autotune([triton.Config({{"BLOCK": 128}}), triton.Config({{"BLOCK": 256}})], key=["n"])
@triton.jit
def add_tuned(x_ptr, y_ptr, out_ptr, n, BLOCK: tl.constexpr):
    offs = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(out_ptr + offs, tl.load(x_ptr + offs, offs < n) + tl.load(y_ptr + offs, offs < n), offs < n)


@triton.jit
def never_launched(x_ptr):
    tl.store(x_ptr, 0)


def solve(x, y):
    n, copy, out = len(x), torch.empty_like(x), torch.empty_like(x)
    copy_first[(triton.cdiv(n, 128),)](x, copy, n, 128)
    add_tuned[lambda meta: (triton.cdiv(n, meta["BLOCK"]),)](copy, y, out, n)
    return out
"""


@pytest.mark.parametrize("kind", ["interpreter", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_tritonparse_lists_the_kernels_of_a_trace(kind, tmp_path):
    harness, path = harness_of("vector_add", open_device(kind)), tmp_path / "trace.ndjson.gz"
    case = small_case(harness.spec, harness.device.budget)
    assert _trace(harness, Kernel("v1.py", SOURCE.encode()), case) == {"trace": path.name}
    path.write_bytes(harness.files[path.name])
    folders = os.pathsep.join([str(Path(sys.executable).parent), *os.get_exec_path()])  # pip --target puts it apart
    command = [shutil.which("tritonparseoss", path=folders), "info", path]
    printed = subprocess.check_output(command, cwd=tmp_path, text=True, stderr=subprocess.STDOUT)
    launches = {name: int(count) for name, count in re.findall(r"(\w+) +(\d+) launches", printed)}
    assert launches == {"copy_first": 1, "add_tuned": 3}  # each config is tried, and then the winner runs
    events = map(json.loads, gzip.decompress(path.read_bytes()).splitlines())
    compiled = [event["payload"] for event in events if event["event_type"] == "compilation"]
    assert sorted(kernel["metadata"]["name"] for kernel in compiled) == ["add_tuned", "add_tuned", "copy_first"]
    for kernel in compiled:
        mapped = {place["line"] for place in kernel["source_mappings"]["ptx"].values()}
        assert line_of(SOURCE, f"def {kernel['metadata']['name']}") + 2 in mapped  # its store
