"""An op's times: a panel for each workload, with a bar for each version and baseline."""

from __future__ import annotations

import textwrap
from dataclasses import dataclass
from typing import TYPE_CHECKING, Self

from kernelmill.records.summary import OpSummary, WorkloadSummary
from kernelmill.report import wording
from kernelmill.report.pictures.style import GAIN, INK, LINE, WIDTH, colour_of, heading, label, panel

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

_MOST_VERSIONS = 8
_COLUMNS = 2
_LETTER = 0.078  # inches
_LONGEST_TITLE = 42


@dataclass(frozen=True)
class Bar:
    name: str
    us: float
    words: str
    colour: str
    is_best: bool


@dataclass(frozen=True)
class Panel:
    title: list[str]
    floor_us: float | None
    bars: list[Bar]


@dataclass(frozen=True)
class Workloads:
    op: str
    panels: list[Panel]
    is_cut: bool

    @classmethod
    def with_backward(cls, name: str, op: OpSummary) -> Self | None:
        return cls.of(f"{name} with backward", op.with_backward) if op.with_backward else None

    @classmethod
    def of(cls, name: str, op: OpSummary) -> Self | None:
        timed = [entry for entry in op.workloads if entry.versions_us]
        is_cut = any(len(entry.versions_us) > _MOST_VERSIONS for entry in timed)
        return cls(name, [_panel(op, entry) for entry in timed], is_cut) if timed else None

    def draw(self, figure: Figure) -> None:
        names = _LETTER * max(len(bar.name) for found in self.panels for bar in found.bars) + 0.1
        figures = _LETTER * max(len(bar.words) for found in self.panels for bar in found.bars) + 0.3
        length = max(WIDTH / _COLUMNS - names - figures, 1.5)
        title = LINE * max(len(found.title) for found in self.panels)
        height = title + LINE * (max(len(found.bars) for found in self.panels) + 1)
        total = height * -(-len(self.panels) // _COLUMNS) - LINE / 2
        sheet = panel(figure, 0, 0, WIDTH, total)  # one for all, in inches: axes are what takes time to draw
        sheet.set(xlim=(0, WIDTH), ylim=(total, 0))
        sheet.set_axis_off()
        for at, found in enumerate(self.panels):
            left, top = at % _COLUMNS * max(names + length + figures, WIDTH / _COLUMNS), at // _COLUMNS * height + 0.1
            sheet.text(left, top, "\n".join(found.title), weight="bold", va="top")
            _draw_bars(sheet, found, left + names, top + title, length)
        remark = "Shorter is faster; each workload has its own scale. Grey: baselines. Dashes: the floor.\n"
        remark += "Solid: the workload's best version, in orange if a baseline beats it."
        remark += f" Only the {_MOST_VERSIONS} fastest are shown." if self.is_cut else ""
        heading(figure, f"{label(self.op)}: time on each workload (us)", remark)


def _panel(op: OpSummary, entry: WorkloadSummary) -> Panel:
    fastest = sorted(entry.versions_us, key=lambda name: (name != entry.best, entry.versions_us[name]))

    def version(name: str) -> Bar:
        is_best = name == entry.best
        colour = colour_of(min(entry.speedups.values(), default=1)) if is_best else GAIN
        return Bar(
            label(name, 20), entry.versions_us[name], wording.median(entry.versions_times.get(name)), colour, is_best
        )

    bars = [version(name) for name in op.versions if name in fastest[:_MOST_VERSIONS]]
    for name, us in entry.baselines_us.items():
        bars.append(Bar(label(name, 20), us, wording.median(entry.baselines_times.get(name)), INK, is_best=False))
    return Panel(textwrap.wrap(label(wording.workload(entry), 120), _LONGEST_TITLE), entry.floor_us, bars)


def _draw_bars(sheet: Axes, found: Panel, left: float, top: float, length: float) -> None:
    scale = length / max(found.floor_us or 0, *(bar.us for bar in found.bars))
    for row, bar in enumerate(found.bars):
        middle, weight = top + LINE * (row + 0.5), "bold" if bar.is_best else "normal"
        alpha = 1 if bar.is_best else 0.5
        sheet.barh(middle, bar.us * scale, LINE * 0.75, left, color=bar.colour, alpha=alpha, clip_on=False)
        colour, end = bar.colour if bar.is_best else INK, max(bar.us, found.floor_us or 0) * scale
        sheet.text(left - 0.07, middle, bar.name, color=colour, weight=weight, ha="right", va="center")
        sheet.text(left + end + 0.07, middle, bar.words, color=colour, weight=weight, va="center")
    if found.floor_us:
        ends = [top, top + LINE * len(found.bars)]
        sheet.plot([left + found.floor_us * scale] * 2, ends, "--", color=INK, linewidth=1, clip_on=False)
