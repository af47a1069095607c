"""repro.py for specs at the edges of what is allowed. test_verdicts.py tries it for each kind of fault."""

import subprocess
import sys

import pytest

from kernelmill.errors import KernelFault
from kernelmill.files import write_atomically
from kernelmill.records.op import SpecRecord
from kernelmill.records.version import SNAPSHOT
from kernelmill.spec.case import Case
from kernelmill.spec.kernel import Kernel
from kernelmill.spec.model import Spec
from kernelmill.verify import evidence, repro
from kernelmill.verify.drawn import DrawnCase
from kernelmill.verify.harness import Harness
from kernelmill.verify.hints import hints_for
from kernelmill.verify.shrink import Finding, shrink
from kernelmill.verify.validator import Validator
from library.harnesses import harness_of
from support import ADD, edited
from verify.in_torch import harness_for

REFERENCE = """\
import torch

def reference(x, y, *_):
    return x + y

def make_inputs(axes, dtype, generator, device):
    return {"x": torch.tensor([1.0, torch.nan])}
"""
GATHER = """\
import triton
import triton.language as tl

@triton.jit
def kernel(x_ptr, at_ptr, out_ptr, m, BLOCK: tl.constexpr):
    offs = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    at = tl.load(at_ptr + offs, offs < m, 0)
    tl.store(out_ptr + offs, tl.load(x_ptr + at), offs < m)

def solve(x, at):
    out = x.new_empty(len(at))
    kernel[(triton.cdiv(len(at), 1024),)](x, at, out, len(at), BLOCK=1024)
    return out
"""


def run_script(folder, harness, finding, source):
    (folder / SNAPSHOT).write_text(source)
    for name, content in repro.repro_files(harness, finding, interpret=True).items():
        write_atomically(folder / name, content)
    return subprocess.run([sys.executable, folder / "repro.py"], capture_output=True, text=True)


def fault_of(harness, source, *cases):
    with harness.kernel(Kernel("kernel.py", source.encode())) as worker, pytest.raises(KernelFault) as raised:
        for case in cases:
            Validator(harness, worker).judge(DrawnCase(harness, case))
    return raised.value


def gathering():
    inputs = {"x": {"shape": ["N"]}, "at": {"shape": ["M"], "values": {"index": "N"}}}
    return harness_for(inputs, "x[at]", {"M": 8192, "N": 8192}, ["float32"])


def test_a_right_kernel_passes_with_inf_and_nan_among_inputs_of_any_name(tmp_path):
    inputs = {"x": {"shape": [2]}, "y": {"shape": [2]}, "function": [float("-inf"), float("nan")]}
    spec = Spec.model_validate({"op": "op", "inputs": inputs, "dtypes": ["float32"], "workloads": [{}]})
    harness = Harness(harness_of("vector_add").environment, SpecRecord(spec=spec, reference_source=REFERENCE))
    finding = Finding(spec.workload_cases[0], KernelFault("wrong", ""))
    ran = run_script(tmp_path, harness, finding, edited(ADD, "solve(x, y)", "solve(x, y, _)"))
    assert ran.returncode == 0, ran.stderr


def test_a_failure_shows_the_indices_of_its_case():
    case = Case(axes={"M": 3, "N": 5}, dtype="float32", ranges={"at": "highest"})
    fault = fault_of(gathering(), edited(GATHER, "x_ptr + at", "x_ptr + at % 4"), case)
    assert "at = int64[3] (highest values) holding [4, 4, 4]: 3 of 3 values off" in fault.reason


def test_a_case_too_large_to_store_is_drawn_again_and_fails_at_the_same_place(tmp_path, monkeypatch):
    monkeypatch.setattr(repro, "_STORED_ELEMENTS", 100)
    monkeypatch.setattr(evidence, "_MOST_ELEMENTS", 100)
    harness, source = gathering(), edited(GATHER, "x_ptr + at", "x_ptr + tl.where(offs == 7000, at // 2, at)")
    fault = fault_of(harness, source, case := harness.spec.workload_cases[0])
    ran = run_script(tmp_path, harness, Finding(case, fault), source)
    assert ran.stderr.strip() == "FAILS: " + fault.failure.cause.replace("of 8192", "of 100")
    assert (tmp_path / "repro.pt").stat().st_size < 10_000


def test_a_fault_that_needs_an_earlier_call_is_shown_with_that_call(tmp_path):
    stale = "GRIDS.setdefault(len(x), triton.cdiv(len(at), 1024))"
    source = edited(GATHER, "triton.cdiv(len(at), 1024)", stale, "def solve", "GRIDS = {}\n\ndef solve")
    *earlier, last = (Case(axes={"M": m, "N": n}, dtype="float32") for m, n in [(5, 2), (5, 9), (5, 3), (2000, 9)])
    harness, kernel = gathering(), Kernel("kernel.py", source.encode())
    finding = shrink(harness, kernel, last, fault_of(harness, source, *earlier, last), earlier)
    assert finding.earlier == [earlier[1]]
    assert "fails after a call with x = float32[9], at = int64[5]" in hints_for(harness, kernel, finding)[0].text
    assert run_script(tmp_path, harness, finding, source).stderr.strip() == f"FAILS: {finding.fault.failure.cause}"
