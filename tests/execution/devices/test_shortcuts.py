"""What the interpreter remembers about types changes no result, and hides no error."""

import json
import os
import subprocess
import sys

PROGRAM = """\
import itertools, json

import torch
import triton
import triton.language as tl
from triton.runtime import interpreter


@triton.jit
def mix(x_ptr, y_ptr, out_ptr, R: tl.constexpr, C: tl.constexpr, HOW: tl.constexpr):
    rows, columns = tl.arange(0, R), tl.arange(0, C)
    x, y = tl.load(x_ptr + rows), tl.load(y_ptr + columns)
    if HOW == "outer":
        tile = x[:, None] * y[None, :] + x[:, None] / y - (rows[:, None] < columns)
    elif HOW == "scalar":
        tile = tl.load(x_ptr) * y[None, :] + tl.load(y_ptr)[None] + 3 * tl.expand_dims(x, -1)
    elif HOW == "remainder":
        tile = (x[:, None] + y) + x[:, None] % y
    elif HOW == "same shape":
        tile = (x + y)[:, None] + y
    else:
        tile = tl.load((x_ptr + rows)[:, None] + y * 0)
    tl.store(out_ptr + rows[:, None] * C + columns, tile)


def outcomes():
    dtypes = torch.float16, torch.float32, torch.int32, torch.uint8
    ways = "outer", "scalar", "remainder", "same shape", "pointer"
    for how, left, right, (rows, columns) in itertools.product(ways, dtypes, dtypes, [(4, 4), (2, 8), (1, 4)]):
        x, y = (torch.arange(rows) * 37.3 + 101).to(left), (torch.arange(columns) * 1.7 + 3).to(right)
        out = torch.zeros(rows, columns, dtype=torch.float64)
        try:
            mix[(1,)](x, y, out, rows, columns, how)
            yield out.tolist()
        except interpreter.InterpreterError as error:
            yield str(error)


runs = [list(outcomes())]
from kernelmill.execution.devices.interpreter import shortcuts

shortcuts.install()
print(json.dumps([*runs, list(outcomes()), list(outcomes())]))
"""


def test_results_and_errors_are_those_of_the_plain_interpreter(tmp_path):
    (program := tmp_path / "mix.py").write_text(PROGRAM)
    environment = {**os.environ, "TRITON_INTERPRET": "1"}
    ran = subprocess.run([sys.executable, program], env=environment, stdout=subprocess.PIPE, check=True)
    plain, learning, remembering = json.loads(ran.stdout)
    errors = [outcome for outcome in plain if isinstance(outcome, str)]
    assert len(errors) < len(plain) / 2
    assert any("incompatible dimensions" in error for error in errors)
    assert any("different signedness" in error for error in errors)
    assert plain == learning == remembering
