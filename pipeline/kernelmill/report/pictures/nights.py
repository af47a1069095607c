"""The history: a panel for each op, with its winner's time on each night."""

from __future__ import annotations

import math
import statistics
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Self

from kernelmill.records.night import Figure as Measured
from kernelmill.records.night import OpNight
from kernelmill.report.pictures.style import GAIN, INK, LINE, LOSS, WIDTH, heading, label, panel

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

MOST_NIGHTS = 60
_HEIGHT, _GAP = 1.0, 0.65  # inches
_LEAST_SPAN = 1.1  # above and below, so that noise does not look like a change


@dataclass(frozen=True)
class Point:
    night: str
    us: float | None
    eager_us: float | None
    regressed: bool


@dataclass(frozen=True)
class Nights:
    ops: dict[str, list[Point]]  # the oldest first

    @classmethod
    def of(cls, history: Mapping[str, Sequence[OpNight]]) -> Self | None:
        """`history` is by op, the latest night first."""
        ops = {op: points for op, nights in history.items() if (points := _points(nights))}
        return cls(ops) if ops else None

    def draw(self, figure: Figure) -> None:
        nights = sorted({point.night for points in self.ops.values() for point in points})
        columns = min(len(self.ops), 2 if len(self.ops) <= 4 else 3)
        width = WIDTH / columns
        for at, (op, points) in enumerate(self.ops.items()):
            top = 1.6 * LINE + at // columns * (_HEIGHT + _GAP)
            axes = panel(figure, at % columns * width + 0.45, top, width - 0.7, _HEIGHT)
            axes.set(title=label(op, 26), xlim=(-0.5, len(nights) - 0.5))
            ends = sorted({0, len(nights) - 1})
            axes.set_xticks(ends, [nights[end].partition("T")[0] for end in ends], size=8)
            if len(ends) > 1:
                for text, side in zip(axes.get_xticklabels(), ("left", "right"), strict=True):
                    text.set(ha=side)
            _draw_points(axes, [nights.index(point.night) for point in points], points)
        remark = "Blue: the winner, as a geometric mean over the workloads; lower is faster. Grey: eager torch.\n"
        remark += "Orange: a night on which one of the op's versions became slower or wrong."
        heading(figure, "Time on each night (us)", remark)


def _points(nights: Sequence[OpNight]) -> list[Point]:
    """A night leaves a gap unless it has the latest workloads, by the latest timer."""
    figures = [_winners_figures(night) for night in nights]
    latest = next(filter(None, figures), {})
    points = []
    for night, found in zip(nights, figures, strict=True):
        same = [found[name] for name in latest if name in found and found[name].timer == latest[name].timer]
        same = same if len(same) == len(latest) else []
        regressed = any(change.is_regression for change in night.changes)
        points.append(Point(night.night, _mean(f.value for f in same), _mean(f.eager for f in same), regressed))
    return points[::-1] if latest else []


def _winners_figures(night: OpNight) -> dict[str, Measured]:
    """An op with too few versions has no winner: its fastest stands in."""
    timed = {name: version.figures for name, version in night.versions.items() if version.figures}
    if night.basis != "time" or not timed:
        return {}
    fastest = min(timed.values(), key=lambda figures: _mean(figure.value for figure in figures.values()) or 0)
    return timed.get(night.winner or "", fastest)


def _mean(times: Iterable[float | None]) -> float | None:
    given = list(times)
    return float(f"{statistics.geometric_mean(filter(None, given)):.6g}") if given and all(given) else None


def _draw_points(axes: Axes, places: list[int], points: list[Point]) -> None:
    times = [us for point in points for us in (point.us, point.eager_us) if us]
    axes.set_ylim(min(times) / _LEAST_SPAN, max(times) * _LEAST_SPAN)
    axes.locator_params(axis="y", nbins=3)
    axes.grid(axis="y")
    axes.plot(places, [point.eager_us or math.nan for point in points], ".-", color=INK, linewidth=0.8, markersize=2.5)
    axes.plot(places, [point.us or math.nan for point in points], ".-", color=GAIN, linewidth=1.4, markersize=4.5)
    for place, point in zip(places, points, strict=True):
        if point.regressed:
            axes.axvline(place, color=LOSS, linewidth=2, zorder=1)
