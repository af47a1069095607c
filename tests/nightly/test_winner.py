"""Which version a night calls the winner of an op with `gradients`."""

from kernelmill.engine.settings import Settings
from kernelmill.engine.tasks.compare import compare_with_history
from kernelmill.engine.values import Version
from kernelmill.records.measurement import Timing
from kernelmill.records.op import BaselinesRecord, SelectRecord
from kernelmill.records.version import BenchmarkRecord, ValidateRecord, WriteRecord
from kernelmill.spec.kernel import Kernel
from library.harnesses import harness_of


def version(name, forward_us, both_us=None):
    known = {"op": "softmax", "version": name, "outcome": "passed"}

    def timed(us, **more):
        return BenchmarkRecord(**known, timings={0: Timing(gpu="a", samples_us=[us], host_us=1)}, **more)

    records = {
        "write": WriteRecord(**known, sha256=name),
        "validate": ValidateRecord(**known),
        "benchmark": timed(forward_us, backward=timed(both_us) if both_us else None),
    }
    return Version(Kernel(f"{name}.py", b""), records, name)


def night_after(last, *best_first):
    names = [each.kernel.version for each in best_first]
    chosen = {"op": "softmax", "state": "end", "basis": "time", "best": names[0], "ranking": names}
    settings = Settings(device="cpu-interpreter", kind="interpreter", timeout_s=1, key="k", night="tonight")
    baselines = BaselinesRecord(op="softmax", backward=BaselinesRecord(op="softmax"))
    selection = SelectRecord(**chosen, backward=SelectRecord(**chosen))
    return compare_with_history(harness_of("softmax"), settings, best_first, baselines, selection, last)


def test_a_faster_version_wins_though_it_has_no_backward_pass():
    holder = version("v1", 100, 300)
    assert night_after(night_after(None, holder), version("v2", 50), holder).winner == "v2"


def test_a_backward_pass_does_not_make_a_near_tie_a_win():
    holder = version("v1", 100)
    assert night_after(night_after(None, holder), version("v2", 99, 300), holder).winner == "v1"
