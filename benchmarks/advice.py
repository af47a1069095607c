"""Whether following a finding pays: kernels with one flaw each, and their fixed twins. Needs a GPU.

    python benchmarks/advice.py [--side 8192] [FINDING ...]

Each pair is an op of a scratch workspace, and goes through the whole workflow. It exits with 1 unless, in every pair,
the flawed kernel's first finding is its flaw, and the twin is free of that and faster.
"""

import argparse
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path

from tabulate import tabulate
from workspaces import platform_of, run, summary_of

from kernelmill.records.summary import OpSummary
from kernelmill.report import wording
from kernelmill.spec.loader import SPECS

SPEC = """
op: {op}
inputs:
  x: {{shape: [M, N]}}
dtypes: [float16]
workloads:
  - {{M: {side}, N: {side}, dtype: float16}}
"""
IMPORTS = "import torch\nimport triton\nimport triton.language as tl\n"

NEGATE = """
@triton.jit
def negate(x_ptr, out_ptr, M, N, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr):
    across = tl.cdiv(N, BLOCK_N)
    offs_m = (tl.program_id(0) // across).to(tl.int64) * BLOCK_M + tl.arange(0, BLOCK_M)[:, None]
    offs_n = tl.program_id(0) % across * BLOCK_N + tl.arange(0, BLOCK_N)[None, :]
    offs, inside = offs_m * N + offs_n, (offs_m < M) & (offs_n < N)
    tl.store(out_ptr + offs, -tl.load(x_ptr + offs, inside), inside)

def negated(x, block_m, block_n):
    (M, N), out = x.shape, x.new_empty(x.shape)
    negate[(triton.cdiv(M, block_m) * triton.cdiv(N, block_n),)](x.contiguous(), out, M, N, block_m, block_n)
    return out

def solve(x):
    return {}
"""
WALK = """
@triton.jit
def negate(x_ptr, out_ptr, n, BLOCK: tl.constexpr):
    for block in range(tl.program_id(0), tl.cdiv(n, BLOCK), tl.num_programs(0)):
        offs = tl.cast(block, tl.int64) * BLOCK + tl.arange(0, BLOCK)
        tl.store(out_ptr + offs, -tl.load(x_ptr + offs, offs < n), offs < n)

def solve(x):
    n, out = x.numel(), x.new_empty(x.shape)
    negate[(min(triton.cdiv(n, 2048), {}),)](x.contiguous(), out, n, 2048)
    return out
"""
IN_PARTS = """
@triton.jit
def negate(x_ptr, out_ptr, n, BLOCK: tl.constexpr):
    offs = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    tl.store(out_ptr + offs, -tl.load(x_ptr + offs, offs < n), offs < n)

def solve(x):
    out = x.new_empty(x.shape)
    for part, result in zip(x.contiguous().view(-1).split({0}), out.view(-1).split({0})):
        negate[(triton.cdiv(len(part), 1024),)](part, result, len(part), 1024)
    return out
"""
SCALE = """
@triton.jit
def scale(x_ptr, out_ptr, N, BLOCK: tl.constexpr):
    offs = tl.program_id(0).to(tl.int64) * N + tl.arange(0, BLOCK)
    x = tl.load(x_ptr + offs, tl.arange(0, BLOCK) < N, other=0.0).to(tl.float32)
    tl.store(out_ptr + offs, x / (1 + tl.max(tl.abs(x))), tl.arange(0, BLOCK) < N)

def solve(x):
    (M, N), out = x.shape, x.new_empty(x.shape)
    scale[(M,)](x.contiguous(), out, N, triton.next_power_of_2(N), {})
    return out
"""


@dataclass(frozen=True)
class Pair:
    """A kernel, and what fills its gap in the flawed version and in the fixed one."""

    kernel: str
    flawed: str
    mended: str
    formula: str = "-x"


PAIRS = {
    "narrow-access": Pair(NEGATE, "negated(x, 1, 128)", "negated(x, 1, 1024)"),
    "uncoalesced": Pair(NEGATE, "negated(x, 1024, 1)", "negated(x, 1, 1024)"),
    "extra-passes": Pair(NEGATE, "negated(negated(negated(x, 1, 1024), 1, 1024), 1, 1024)", "negated(x, 1, 1024)"),
    "too-few-programs": Pair(WALK, "16", "2**20"),
    "launch-overhead": Pair(IN_PARTS, "2**18", "2**31"),
    "spills": Pair(SCALE, "num_warps=4, maxnreg=24", "num_warps=8", "x / (1 + x.abs().amax(1, keepdim=True))"),
}


def add_op(folder: Path, pair: Pair, side: int) -> None:
    folder.mkdir(parents=True)
    (folder / "spec.yaml").write_text(SPEC.format(op=folder.name, side=side))
    (folder / "reference.py").write_text(f"def reference(x):\n    return {pair.formula}\n")
    for version, gap in ("flawed", pair.flawed), ("mended", pair.mended):
        (folder / f"{version}.py").write_text(IMPORTS + pair.kernel.format(gap))


def outcome(kind: str, op: OpSummary) -> tuple[list[object], bool]:
    """Its row of the table, and whether the advice was right."""
    flawed, mended, times = op.versions["flawed"], op.versions["mended"], op.workloads[0].versions_us
    if len(times) < 2:
        sys.exit(f"{kind}: {flawed.reason or mended.reason or 'nothing can be timed: this needs a GPU'}")
    is_named = [finding.kind for finding in flawed.findings[:1]] == [kind]
    is_gone = kind not in [finding.kind for finding in mended.findings]
    before, after = (wording.kinds(version.findings) or "-" for version in (flawed, mended))
    row = [kind, before, times["flawed"], times["mended"], times["flawed"] / times["mended"], after]
    return row, is_named and is_gone and op.workloads[0].versions_times["mended"].high_us < times["flawed"]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("findings", nargs="*", metavar="FINDING", help=f"of {', '.join(PAIRS)}; all by default")
    parser.add_argument("--side", type=int, default=8192, help="of the square input")
    args = parser.parse_args()
    if unknown := set(args.findings) - PAIRS.keys():
        parser.error(f"there is no pair for {', '.join(sorted(unknown))}")
    ops = {kind: kind.replace("-", "_") for kind in args.findings or PAIRS}
    with tempfile.TemporaryDirectory() as folder:
        for kind, op in ops.items():
            add_op(Path(folder, SPECS, op), PAIRS[kind], args.side)
        run(Path(folder))
        summary = summary_of(Path(folder))
    rows, right = zip(*(outcome(kind, summary.ops[op]) for kind, op in ops.items()), strict=True)
    print(platform_of(summary))
    titles = ["flaw", "findings", "flawed (us)", "mended (us)", "speed-up", "the twin's findings"]
    print(tabulate(rows, titles, floatfmt=".2f"))
    for kind, op in ops.items():
        for finding in summary.ops[op].versions["flawed"].findings[:1]:
            print(f"{kind}: {finding.evidence}")
    return int(not all(right))


if __name__ == "__main__":
    sys.exit(main())
