"""A version's time on each workload, beside the floor and the baselines."""

from collections.abc import Mapping

from kernelmill.benchmark.phrases import micros, workload_in_words
from kernelmill.model import Model
from kernelmill.records.measurement import Timing
from kernelmill.records.op import BaselinesRecord
from kernelmill.records.version import BenchmarkRecord
from kernelmill.report import wording
from kernelmill.report.gather import OpResults
from kernelmill.spec.model import BackwardSpec, Spec


class Figures(Model):
    """Of one workload. Those with the backward pass follow all the forward ones."""

    workload: str
    us: float | None = None
    caveats: str = ""
    floor_us: float | None = None
    bound: str | None = None
    speedups: dict[str, float] = {}
    peak_bytes: int | None = None  # with the backward pass
    traffic: float | None = None  # without a GPU: bytes moved over the least possible

    @property
    def in_words(self) -> str:
        if self.us is None:
            return f"{self.workload}: " + (
                f"{self.traffic:.2f}x the minimum traffic" if self.traffic else "not measured"
            )
        floor = [f"{self.floor_us / self.us:.0%} of the {self.bound} floor"] if self.floor_us else []
        peers = [f"{wording.factor(ratio)} {name}" for name, ratio in self.speedups.items()]
        peak = [f"{wording.memory(self.peak_bytes)} at the peak"] if self.peak_bytes else []
        return f"{self.workload}: {', '.join([f'{micros(self.us)} us{self.caveats}', *floor, *peers, *peak])}"


def figures_of(results: OpResults, name: str) -> list[Figures]:
    version = results.versions[name]
    figures = _figures(results.plan.spec, version.benchmark, results.baselines, version.retimed)
    if both := results.with_backward.versions.get(name):
        figures += _figures(
            BackwardSpec.of(results.plan.spec), both.benchmark, results.with_backward.baselines, both.retimed
        )
    return figures


def figures_from(spec: Spec, own: BenchmarkRecord, peers: BaselinesRecord | None) -> list[Figures]:
    both = _figures(BackwardSpec.of(spec), own.backward, peers and peers.backward) if own.backward else []
    return _figures(spec, own, peers) + both


def _figures(
    spec: Spec, own: BenchmarkRecord | None, peers: BaselinesRecord | None, retimed: Mapping[int, Timing] = {}
) -> list[Figures]:
    figures, timings = [], {**own.timings, **retimed} if own else {}
    for at, case in enumerate(spec.workload_cases):
        time, work, traffic = timings.get(at), peers and peers.work.get(at), own and own.traffic.get(at)
        others = {name: times[at].median_us for name, times in (peers.timings if peers else {}).items() if at in times}
        figures.append(
            Figures(
                workload=workload_in_words(case),
                us=time and round(time.median_us, 3),
                caveats=wording.caveats(time) if time else "",
                floor_us=work and round(work.floor_us, 3),
                bound=work and work.bound,
                speedups={name: round(us / time.median_us, 3) for name, us in others.items() if time},
                peak_bytes=work.result_bytes + (time.extra_bytes or 0) if case.backward and time and work else None,
                traffic=traffic and round(traffic.ratio, 3),
            )
        )
    return figures
