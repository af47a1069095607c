"""Kernels that run in a process of their own under the interpreter's bridges, which prints how each one fared."""

import json
import os
import runpy
import subprocess
import sys
import tempfile
import textwrap
from pathlib import Path

HEAD = """\
import triton
import triton.language as tl

YES = tl.constexpr(True)


@triton.jit
def flag_of(pointer):
    return tl.load(pointer, volatile=True)


@triton.jit
def larger(a, i, b, j):
    first = a > b or (a == b and i < j)
    return tl.where(first, a, b), tl.where(first, i, j)


@triton.jit
def kernel(x, out, parts, flags, yes, NO: tl.constexpr):
    pid, last, lanes = tl.program_id(0), tl.num_programs(0) - 1, tl.arange(0, 8)
    own = tl.load(x + pid * 8 + lanes)
"""
FIRST_LINE = HEAD.count("\n") + 1


def outcomes(bodies, folder, programs=4):
    """Each is the first 8 values of `out`, or an error in words. A body's name may end in ", colliding"."""
    environment = {**os.environ, "TRITON_INTERPRET": "1", "TMPDIR": str(folder)}
    asked = json.dumps([bodies, programs]).encode()
    ran = subprocess.run([sys.executable, __file__], env=environment, input=asked, stdout=subprocess.PIPE, check=True)
    return json.loads(ran.stdout)


def _run(bodies, programs):
    import torch

    from kernelmill.execution.devices.interpreter import InterpreterDevice, language

    device = InterpreterDevice()
    device.host_kernels(60)
    device.watch_for_races()
    for name, body in bodies.items():
        file = Path(tempfile.mkdtemp()) / "v1.py"
        file.write_text(HEAD + textwrap.indent(textwrap.dedent(body).strip(), "    "))
        device.let_writes_collide(name.endswith(", colliding"))
        x, out, parts = torch.arange(1.0, 8 * programs + 9), torch.zeros(8 * programs + 8), torch.zeros(8 * programs)
        try:
            kernel = runpy.run_path(str(file))["kernel"]
            kernel[(programs,)](x, out, parts, torch.zeros(programs + 1, dtype=torch.int32), True, False)
            yield name, out[:8].tolist()
        except Exception as error:
            yield name, str(device.explain(language.root_of(error)) or repr(error))


if __name__ == "__main__":
    print(json.dumps(dict(_run(*json.load(sys.stdin)))))
