"""A version's time on each workload, beside the floor and the baselines."""

from collections.abc import Mapping

from kernelmill.benchmark.phrases import micros, sizes
from kernelmill.model import Model
from kernelmill.records.measurement import Timing
from kernelmill.records.op import BaselinesRecord
from kernelmill.records.version import BenchmarkRecord
from kernelmill.report import wording
from kernelmill.report.gather import OpResults
from kernelmill.spec.model import Spec


class Figures(Model):
    """Of one workload."""

    workload: str
    us: float | None = None
    caveats: str = ""
    floor_us: float | None = None
    bound: str | None = None
    speedups: dict[str, float] = {}
    traffic: float | None = None  # without a GPU: bytes moved over the least possible

    @property
    def in_words(self) -> str:
        if self.us is None:
            return f"{self.workload}: " + (f"{self.traffic:.2f}x the least traffic" if self.traffic else "not measured")
        floor = [f"{self.floor_us / self.us:.0%} of the {self.bound} floor"] if self.floor_us else []
        peers = [f"{wording.factor(ratio)} {name}" for name, ratio in self.speedups.items()]
        return f"{self.workload}: {', '.join([f'{micros(self.us)} us{self.caveats}', *floor, *peers])}"


def figures_of(results: OpResults, name: str) -> list[Figures]:
    version = results.versions[name]
    return figures_from(results.plan.spec, version.benchmark, results.baselines, version.retimed)


def figures_from(
    spec: Spec, own: BenchmarkRecord | None, peers: BaselinesRecord | None, retimed: Mapping[int, Timing] = {}
) -> list[Figures]:
    figures, timings = [], {**own.timings, **retimed} if own else {}
    for at, case in enumerate(spec.workload_cases):
        time, work, traffic = timings.get(at), peers and peers.work.get(at), own and own.traffic.get(at)
        others = {name: times[at].median_us for name, times in (peers.timings if peers else {}).items() if at in times}
        figures.append(
            Figures(
                workload=f"{sizes(case.sizes)} {case.dtype}".strip(),
                us=time and round(time.median_us, 3),
                caveats=wording.caveats(time) if time else "",
                floor_us=work and round(work.floor_us, 3),
                bound=work and work.bound,
                speedups={name: round(us / time.median_us, 3) for name, us in others.items() if time},
                traffic=traffic and round(traffic.ratio, 3),
            )
        )
    return figures
