"""Each op's best version against the baselines, on a scale where half as fast is as long a bar as twice as fast."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Self

from kernelmill.records.summary import OpSummary, Summary
from kernelmill.report import wording
from kernelmill.report.pictures.style import INK, LINE, LOSS, WIDTH, colour_of, heading, label, panel
from kernelmill.spec.model import BUILT_IN_BASELINES

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

_TITLES = {"eager": "over eager torch", "compile": "over torch.compile"}
_OTHER = "over the fastest other baseline"
_ROW, _FIGURES = 0.27, 0.6  # inches: a row's height; the width of the figures beside a panel


@dataclass(frozen=True)
class Bar:
    baseline: str
    mean: float
    workloads: list[float]


@dataclass(frozen=True)
class Speedups:
    gpu: str
    ops: list[str]
    columns: dict[str, list[Bar | None]]  # by title
    left_out: int
    passes: str = ""

    @classmethod
    def with_backward(cls, summary: Summary) -> Self | None:
        ops = {name: both for name, op in summary.ops.items() if (both := op.with_backward)}
        picture = cls.of(summary.model_copy(update={"ops": ops}))
        return picture and replace(picture, passes=", forward and backward")

    @classmethod
    def of(cls, summary: Summary) -> Self | None:
        ops = sorted(
            ((name, op) for name, op in summary.ops.items() if op.speedups),
            key=lambda item: -item[1].speedups.get("eager", 0),
        )
        columns = {title: [_bar(op, baseline) for _, op in ops] for baseline, title in _TITLES.items()}
        columns[_OTHER] = [_bar(op, _fastest_other(op)) for _, op in ops]
        if not ops:
            return None
        return cls(
            gpu=summary.platform.name if summary.platform else summary.device,
            ops=[label(name) + wording.noise_note(op) for name, op in ops],
            columns={title: bars for title, bars in columns.items() if any(bars)},
            left_out=len(summary.ops) - len(ops),
        )

    def draw(self, figure: Figure) -> None:
        ratios = [ratio for bars in self.columns.values() for bar in bars if bar for ratio in bar.workloads]
        low, high = math.log2(min(0.5, *ratios)) - 0.2, math.log2(max(2, *ratios)) + 0.2
        width = (WIDTH - 1) / len(self.columns)
        for column, (title, bars) in enumerate(self.columns.items()):
            axes = panel(figure, column * width, 1.6 * LINE, width - _FIGURES - 0.15, _ROW * len(self.ops))
            axes.set(title=title, xlim=(low, high), ylim=(len(self.ops) - 0.5, -0.5), yticks=[])
            step = math.ceil((high - low) / 4.5)
            powers = [power for power in range(math.ceil(low), math.floor(high) + 1) if power % step == 0]
            axes.set_xticks(powers, [f"{2**power}x" if power >= 0 else f"1/{2**-power}x" for power in powers])
            axes.grid(axis="x")
            axes.spines["left"].set_visible(False)
            axes.axvline(0, color=INK, linewidth=1)
            _draw_bars(axes, bars, named=title == _OTHER)
        for row, name in enumerate(self.ops):
            figure.text(-0.1, -1.6 * LINE - _ROW * (row + 0.5), name, ha="right", va="center")
        remark = "Bars: the weighted geometric mean. Dots: single workloads. Left of 1x, in orange, is a loss."
        if self.left_out:
            remark += f"\nNot shown, for want of a best version or a baseline's time: {self.left_out} of the ops."
        heading(figure, f"Speed-up of each op's best kernel on {label(self.gpu)}{self.passes}", remark)


def _fastest_other(op: OpSummary) -> str | None:
    return min(
        (name for name in op.speedups if name not in BUILT_IN_BASELINES), key=op.speedups.__getitem__, default=None
    )


def _bar(op: OpSummary, baseline: str | None) -> Bar | None:
    if baseline is None or op.best is None or not op.speedups.get(baseline):
        return None
    met = [entry for entry in op.workloads if baseline in entry.baselines_us and op.best in entry.versions_us]
    ratios = [entry.baselines_us[baseline] / entry.versions_us[op.best] for entry in met]
    return Bar(baseline, op.speedups[baseline], ratios)


def _draw_bars(axes: Axes, bars: list[Bar | None], *, named: bool) -> None:
    shown = {row: bar for row, bar in enumerate(bars) if bar}
    colours = [colour_of(bar.mean) for bar in shown.values()]
    axes.barh(list(shown), [math.log2(bar.mean) for bar in shown.values()], 0.66, color=colours, alpha=0.55)
    rows, ratios = zip(*((row, ratio) for row, bar in shown.items() for ratio in bar.workloads), strict=True)
    axes.scatter(list(map(math.log2, ratios)), rows, 11, list(map(colour_of, ratios)), linewidths=0, zorder=3)
    for (row, bar), colour in zip(shown.items(), colours, strict=True):
        words = wording.factor(bar.mean) + (f"  {label(bar.baseline, 16)}" if named else "")
        weight = "bold" if colour == LOSS else "normal"
        axes.text(1.03, row, words, color=colour, weight=weight, va="center", transform=axes.get_yaxis_transform())
