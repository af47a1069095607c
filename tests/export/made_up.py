"""Records that say that all versions passed, so that a test can export without a run."""

import functools
import itertools
import os
import subprocess
import sys
import textwrap
from dataclasses import replace

from kernelmill.execution.devices.interpreter import InterpreterDevice
from kernelmill.export.runtime.regions import Leaf, Regions
from kernelmill.export.selection import select_from
from kernelmill.records.environment import EnvironmentRecord, Platform
from kernelmill.records.measurement import Timing
from kernelmill.records.op import BaselinesRecord, Returns, SelectRecord
from kernelmill.records.tuning import Tuning
from kernelmill.records.version import BenchmarkRecord, Coverage, RunRecord, TuneRecord, ValidateRecord, WriteRecord
from kernelmill.report.gather import gather
from kernelmill.verify.behaviour import behaviour_of
from kernelmill.verify.harness import Harness

PLATFORM = Platform(kind="cuda", name="NVIDIA H100", capability="sm_90", python="3.12", torch="2.11", triton="3.6")
ENVIRONMENT = EnvironmentRecord(timeout_s=60, platform=InterpreterDevice().platform())
COVERAGE = Coverage(
    cases=1, dtypes=[], sizes={}, ranges=[], layouts=[], most_elements=1, workloads=[], not_covered=[], tolerance_used=0
)


def make_up(plan, name, times=(), configs=(), returns=1, throttled=None, scratch=(), missing=None):
    """`times` are by contender, a list over the workloads. Left out, later versions are faster, and eager is slow."""
    op, times, configs = plan.ops[name], dict(times), dict(configs)
    count = len(op.spec.workloads)

    def timings(contender, usual):
        found = times.get(contender, [usual] * count)
        doubts = ["throttled"] if contender == throttled else []
        return {at: Timing(gpu="0", samples_us=[us], host_us=0, doubts=doubts) for at, us in enumerate(found)}

    ENVIRONMENT.write(plan.environment)
    form = Returns(tensors=returns, is_sequence=returns > 1)
    op.snapshot.model_copy(update={"returns": form}).write(op.records["spec"])
    peers = BaselinesRecord(op=name, timings={"eager": timings("eager", 1000)})
    peers.model_copy(update={"backward": peers if op.spec.gradients else None}).write(op.records["baselines"])
    both = [version.name for version in op.versions if op.spec.gradients and b"def backward" in version.read()]
    for at, version in enumerate(op.versions):
        passed = {"op": name, "version": version.name, "outcome": "passed"}
        chosen = configs.get(version.name, {})
        timed = BenchmarkRecord(**passed, timings=timings(version.name, 100 - 10 * at), configs=chosen)
        has_both = version.name in both
        coverage = COVERAGE.model_copy(update={"backward": COVERAGE if has_both else None})
        for record in (
            WriteRecord(**passed, sha256=""),
            RunRecord(**passed),
            ValidateRecord(**passed, coverage=coverage, scratch=list(scratch)),
            TuneRecord(**passed, tuning=Tuning(configs=[{}] * 8, backward=Tuning(configs=[{}] * 8))),
            timed.model_copy(update={"backward": timed if has_both else None}),
        ):
            if record.stage in version.records:
                record.write(version.records[record.stage])
        version.records["write"].with_name("kernel.py").write_bytes(version.source.read_bytes())
    ranking = [version.name for version in op.versions]
    choice = functools.partial(SelectRecord, op=name, state="end", basis="time")
    backward = choice(best=both[0], ranking=both) if both else None
    end = {"state": "write", "missing": missing} if missing else {"best": ranking[0]}
    choice(**end, ranking=ranking, backward=backward).write(op.records["select"])


def selected(plan):
    """What an export would hold of each op, if its first route had won everywhere."""
    regions = dict.fromkeys(itertools.product([False, True], repeat=2), Regions(Leaf(0)))
    return {
        name: replace(select_from(gather(op), lambda tried: behaviour_of(Harness(ENVIRONMENT, tried))), regions=regions)
        for name, op in plan.ops.items()
    }


def run_without_kernelmill(folder, script, *arguments, **variables):
    """`folder` holds a package. Returns what the script printed."""
    start = f"import sys\nsys.modules['kernelmill'] = None\nsys.path.insert(0, {str(folder)!r})\n"
    done = subprocess.run(
        [sys.executable, "-I", "-c", start + textwrap.dedent(script), *arguments],
        capture_output=True,
        text=True,
        env=os.environ | variables,
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout
