"""An op's versions in their order, each with its mean time, between the baselines and the floor."""

from __future__ import annotations

import itertools
import math
from dataclasses import dataclass
from typing import TYPE_CHECKING, Self

from kernelmill.benchmark.phrases import micros
from kernelmill.benchmark.ranking import weighted_mean
from kernelmill.records.summary import OpSummary
from kernelmill.report.pictures.style import INK, LINE, WIDTH, colour_of, heading, label, log_ticks, panel

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

_HEIGHT = 2.4  # inches
_MOST_LABELS = 12
_LEAST_MARGIN = 1.25  # so that a small difference looks small


@dataclass(frozen=True)
class Step:
    name: str
    us: float | None
    verdict: str


@dataclass(frozen=True)
class Progress:
    op: str
    steps: list[Step]
    baselines_us: dict[str, float]
    floor_us: float | None
    is_noisy: bool

    @classmethod
    def of(cls, name: str, op: OpSummary) -> Self | None:
        """Over the workloads on which every timed version has a time."""
        timed = {version for entry in op.workloads for version in entry.versions_us}
        common = [entry for entry in op.workloads if timed <= entry.versions_us.keys()]
        if not (timed and common) or len(op.versions) < 2:
            return None

        def mean(times: list[float | None]) -> float | None:
            known = {at: us for at, us in enumerate(times) if us}
            weights = [entry.weight for entry in common]
            return float(f"{weighted_mean(known, weights):.6g}") if len(known) == len(common) else None

        steps = [
            Step(version, mean([entry.versions_us.get(version) for entry in common]), found.verdict or "pending")
            for version, found in op.versions.items()
        ]
        peers = {peer: mean([entry.baselines_us.get(peer) for entry in common]) for peer in common[0].baselines_us}
        floor_us = mean([entry.floor_us for entry in common])
        return cls(name, steps, {peer: us for peer, us in peers.items() if us}, floor_us, op.has_doubts)

    def draw(self, figure: Figure) -> None:
        times = {at: step.us for at, step in enumerate(self.steps) if step.us}
        levels = [(us, label(name, 20), "-") for name, us in self.baselines_us.items()]
        levels += [(self.floor_us, "the floor", "--")] if self.floor_us else []
        figures = [*times.values(), *(us for us, _, _ in levels)]
        margin = max((max(figures) / min(figures)) ** 0.15, _LEAST_MARGIN)
        low, high = min(figures) / margin, max(figures) * margin

        axes = panel(figure, 0.5, LINE / 2, WIDTH - 2, _HEIGHT)
        axes.set(yscale="log", ylim=(low, high), xlim=(-0.5, len(self.steps) - 0.5))
        log_ticks(axes.yaxis, low, high)
        _draw_levels(axes, levels, (high / low) ** (0.8 * LINE / _HEIGHT))
        so_far = list(itertools.accumulate(times.values(), min))
        axes.step(list(times), so_far, where="post", color=INK, alpha=0.4, linewidth=3)
        rival = min(self.baselines_us.values(), default=math.inf)
        colours = {at: colour_of(rival / us) for at, us in times.items()}
        axes.scatter(list(times), list(times.values()), 45, list(colours.values()), zorder=3)
        if untimed := [at for at in range(len(self.steps)) if at not in times]:
            axes.plot(untimed, [high] * len(untimed), "x", color=INK, clip_on=False)

        named = range(0, len(self.steps), math.ceil(len(self.steps) / _MOST_LABELS))
        names = [
            label(self.steps[at].name, 20) + ("" if at in times else f"\n{self.steps[at].verdict}") for at in named
        ]
        is_crowded = len(names) * max(len(line) for name in names for line in name.split("\n")) > 70
        axes.set_xticks(named, names, rotation=40 if is_crowded else 0, ha="right" if is_crowded else "center")
        for at in sorted({*named, min(times, key=times.__getitem__)} & times.keys()):
            words, place = micros(times[at]), (at, times[at])
            axes.annotate(words, place, (5, 5), textcoords="offset points", color=colours[at], weight="bold")
        remark = "Weighted geometric means; lower is faster. Orange: a baseline is faster. Thick line: the best so far."
        remark += "\nA cross: a version without a time." if untimed else ""
        remark += "\nSome of these times are noisy: see the tables." if self.is_noisy else ""
        heading(figure, f"{label(self.op)}: time of each version (us)", remark)


def _draw_levels(axes: Axes, levels: list[tuple[float, str, str]], least_gap: float) -> None:
    """Names that would overlap are moved up."""
    height = 0.0
    for us, name, dashes in sorted(levels):
        height = max(us, height * least_gap)
        axes.axhline(us, color=INK, linewidth=0.8, linestyle=dashes)
        axes.text(1.015, height, f"{name} {micros(us)}", va="center", transform=axes.get_yaxis_transform())
