"""How near each workload's best version comes to what the GPU can deliver.

Operations are counted for matmuls alone, unless a spec states them. Work with none has no place on the usual
roofline, so it gets a second one: bandwidth over size, under the roof of one launch and of a copy's rate.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Self

from kernelmill.records.environment import Ceilings
from kernelmill.records.summary import Summary
from kernelmill.report.pictures.style import INK, LINE, PALETTE, WIDTH, heading, label, log_ticks, panel

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

_HEIGHT = 2.9  # inches
_MARKERS = "os^DvPX"  # one more than there are colours, so that pairs take long to recur
_STEPS = 40  # of a curve
_SAME_ROOF = 1.15  # of rates within this ratio only the highest is drawn

Points = dict[str, list[tuple[float, float]]]  # by op


@dataclass(frozen=True)
class Roofline:
    arithmetic: Points  # operations per byte, TFLOP/s
    traffic: Points  # MB, GB/s
    gb_per_s: float
    launch_us: float
    tflops: dict[str, float]  # by dtype
    is_noisy: bool

    @classmethod
    def of(cls, summary: Summary) -> Self | None:
        arithmetic: Points = {}
        traffic: Points = {}
        dtypes = set()
        for name, op in summary.ops.items():
            for entry in op.workloads:
                if not (entry.bytes and (us := entry.versions_us.get(entry.best or ""))):
                    continue
                if entry.flops:
                    arithmetic.setdefault(name, []).append((entry.flops / entry.bytes, entry.flops / us / 1e6))
                    dtypes.add(entry.dtype)
                else:
                    traffic.setdefault(name, []).append((entry.bytes / 1e6, entry.bytes / us / 1e3))
        if not (summary.ceilings and (arithmetic or traffic)):
            return None
        ceilings, is_noisy = summary.ceilings, any(summary.ops[op].best_has_doubts for op in arithmetic | traffic)
        tflops = _roofs(ceilings, dtypes, arithmetic)
        return cls(arithmetic, traffic, ceilings.bytes_per_s / 1e9, ceilings.launch_us, tflops, is_noisy)

    def draw(self, figure: Figure) -> None:
        halves = [(self.arithmetic, self._frame_arithmetic), (self.traffic, self._frame_traffic)]
        halves = [(points, frame) for points, frame in halves if points]
        width = WIDTH / len(halves)
        for column, (points, frame) in enumerate(halves):
            axes = panel(figure, column * width + 0.65, 1.6 * LINE, width - 0.85, _HEIGHT)
            axes.grid()
            frame(axes)
            marks = [
                axes.scatter([x for x, _ in places], [y for _, y in places], **_look(at))
                for at, places in enumerate(points.values())
            ]
            names = [label(name, 24) for name in points]
            corner, columns = (-0.5 / (width - 0.85), -0.5 / _HEIGHT), 4 // len(halves)
            axes.legend(
                marks,
                names,
                loc="upper left",
                bbox_to_anchor=corner,
                ncols=columns,
                handletextpad=0.1,
                columnspacing=0.6,
            )
        remark = "A mark for each workload's best version, by the least bytes it must move. Roofs are measured."
        remark += "\nSome of these times are noisy: see the tables." if self.is_noisy else ""
        heading(figure, "Roofline", remark)

    def _frame_arithmetic(self, axes: Axes) -> None:
        slope = self.gb_per_s / 1e3
        left, right, rates = _frame(axes, self.arithmetic, [(rate / slope, rate) for rate in self.tflops.values()])
        low, high = min(rates) / 1.5, max(rates) * 1.3 * (max(rates) / min(rates)) ** 0.1
        axes.set(title="ops with counted operations", xlabel="operations per byte", ylabel="TFLOP/s")
        axes.set(yscale="log", ylim=(low, high))
        log_ticks(axes.yaxis, low, high)
        for name, rate in self.tflops.items():
            axes.plot([rate / slope, right], [rate, rate], color=INK, linewidth=1)
            _name_roof(axes, f"{label(name)} {rate:,.0f}", rate / slope, rate)
        ridge = max(self.tflops.values(), default=right * slope) / slope
        axes.plot([left, ridge], [left * slope, ridge * slope], color=INK, linewidth=1)

    def _frame_traffic(self, axes: Axes) -> None:
        """Linear upward, since most of these lie just under the roof."""
        ridge = self.gb_per_s * self.launch_us / 1e3
        left, right, rates = _frame(axes, self.traffic, [(ridge, self.gb_per_s)] if ridge else [])
        axes.set(title="ops with none counted", xlabel="MB moved", ylabel="GB/s")
        axes.set_ylim(-0.03 * self.gb_per_s, 1.12 * max(self.gb_per_s, *rates))
        sizes = (
            [*(left * (ridge / left) ** (step / _STEPS) for step in range(_STEPS + 1)), right]
            if ridge
            else [left, right]
        )
        axes.plot(sizes, [self.gb_per_s * size / max(size, ridge) for size in sizes], color=INK, linewidth=1)
        _name_roof(axes, f"a copy {self.gb_per_s:,.0f}", ridge or left, self.gb_per_s)


def _roofs(ceilings: Ceilings, dtypes: set[str], points: Points) -> dict[str, float]:
    """Those of the workloads' dtypes. A spec may compute in a faster type: then the next roof over its marks too."""
    rates = {name: rate / 1e12 for name, rate in sorted(ceilings.flops_per_s.items(), key=lambda item: item[1])}
    highest = max((rate for places in points.values() for _, rate in places), default=0)
    if not any(rates.get(name, 0) * _SAME_ROOF >= highest for name in dtypes):
        dtypes = dtypes | set([name for name, rate in rates.items() if rate >= highest][:1])
    roofs: dict[str, float] = {}
    for name, rate in reversed(rates.items()):
        if name in dtypes and all(rate * _SAME_ROOF < other for other in roofs.values()):
            roofs[name] = rate
    return roofs


def _look(at: int) -> dict[str, Any]:
    colour, marker = PALETTE[at % len(PALETTE)], _MARKERS[at % len(_MARKERS)]
    return {"color": colour, "marker": marker, "s": 26, "alpha": 0.85, "linewidths": 0, "zorder": 3}


def _frame(axes: Axes, points: Points, corners: list[tuple[float, float]]) -> tuple[float, float, list[float]]:
    """Makes room across for the marks and the roofs' corners. Returns the two ends, and the heights of them all."""
    across, up = zip(*corners, *(place for places in points.values() for place in places), strict=True)
    left, right = min(across) / 2, max(across) * 2
    axes.set(xscale="log", xlim=(left, right))
    log_ticks(axes.xaxis, left, right, most=6)
    return left, right, list(up)


def _name_roof(axes: Axes, words: str, corner: float, height: float) -> None:
    axes.annotate(words, (corner, height), (0, 5), textcoords="offset points", ha="center", annotation_clip=False)
