"""Tries the hooks into a Triton that is newer than those tested, by judging kernels whose verdicts are known."""

import contextlib

import triton

from kernelmill.errors import KernelFault, MachineFault
from kernelmill.execution.host import NEWEST_TRITON
from kernelmill.records.environment import EnvironmentRecord
from kernelmill.records.op import SpecRecord
from kernelmill.spec.kernel import Kernel
from kernelmill.spec.model import Spec
from kernelmill.verify.harness import Harness
from kernelmill.verify.validation import Validation

_SPEC = {
    "op": "hooks",
    "reference": "torch.matmul",
    "inputs": {"a": {"shape": ["M", 16], "layout": "contiguous"}, "b": {"shape": [16, 16], "layout": "contiguous"}},
    "dtypes": ["bfloat16"],
    "workloads": [{"M": 40}],
}
_RIGHT = """
import triton
import triton.language as tl

@triton.autotune([triton.Config({"ROWS": 16}), triton.Config({"ROWS": 32})], key=["M"])
@triton.jit
def matmul(a_ptr, b_ptr, c_ptr, M, ROWS: tl.constexpr):
    rows, lanes = tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None], tl.arange(0, 16)
    a = tl.load(a_ptr + rows * 16 + lanes, rows < M, other=0.0)
    b = tl.load(b_ptr + lanes[:, None] * 16 + lanes)
    tl.store(c_ptr + rows * 16 + lanes, tl.dot(a, b), rows < M)

def solve(a, b):
    c = a.new_empty(a.shape)
    matmul[lambda meta: (triton.cdiv(len(a), meta["ROWS"]),)](a, b, c, len(a))
    return c
"""
_WRONG = _RIGHT.replace("tl.dot(a, b), rows < M", "tl.dot(a, b), rows <= M")


def check_hooks(environment: EnvironmentRecord) -> None:
    """Raises MachineFault."""
    for source, wanted in (_RIGHT, "passed"), (_WRONG, "wrong"):
        with contextlib.closing(Harness(environment, SpecRecord(spec=Spec.model_validate(_SPEC)))) as harness:
            try:
                Validation(harness, Kernel("hooks.py", source.encode()), seed=0).run()
                verdict, reason = "passed", ""
            except KernelFault as fault:
                verdict, reason = fault.verdict, f" ({fault.reason})"
        if verdict != wanted:
            raise MachineFault(
                f"kernelmill's hooks do not work with Triton {triton.__version__}: a kernel that has to be {wanted} "
                f"was {verdict}{reason}. Upgrade kernelmill, or install Triton {'.'.join(map(str, NEWEST_TRITON))}"
            )
