"""What the pictures share. They have no background, so each colour is a mid-tone that shows on white and on black."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.axis import Axis
    from matplotlib.figure import Figure

INK = "#737b85"
GAIN = "#2f7ed8"
LOSS = "#d9590b"
PALETTE = (GAIN, "#1a9a6c", "#a15fd0", "#b8860b", "#d6538f", "#1499ad")
WIDTH = 8.0  # inches
LINE = 0.2  # the height of a line of text


def label(text: str, longest: int = 32) -> str:
    """A user's name, as one short line that XML can hold."""
    line = "".join(letter if letter.isprintable() else " " for letter in text)
    return line if len(line) <= longest else f"{line[: longest - 1]}…"


def colour_of(speedup: float) -> str:
    """A loss is what the tables call one."""
    return LOSS if round(speedup, 2) < 1 else GAIN


def panel(figure: Figure, left: float, top: float, width: float, height: float) -> Axes:
    """In inches, from the picture's top left. The figure is one inch square, and is cropped to what is drawn."""
    return figure.add_axes((left, -top - height, width, height))


def heading(figure: Figure, title: str, remark: str) -> None:
    """Above the picture's top. The remark may have several lines."""
    figure.text(0, LINE * (remark.count("\n") + 1.4), title, size=12, weight="bold", va="bottom")
    figure.text(0, LINE * 0.2, remark, va="bottom", linespacing=1.4)


def log_ticks(axis: Axis, low: float, high: float, most: int = 7) -> None:
    """Round numbers written out, for a logarithmic axis: the finest series that does not crowd it."""
    powers = range(math.floor(math.log10(low)), math.ceil(math.log10(high)) + 1)
    for steps in (1, 1.2, 1.5, 2, 2.5, 3, 4, 5, 6, 8), (1, 1.5, 2, 3, 5, 7), (1, 2, 5), (1, 3), (1,):
        ticks = [tick for power in powers for step in steps if low <= (tick := step * 10.0**power) <= high]
        if len(ticks) <= most:
            break
    ticks = ticks[:: math.ceil(len(ticks) / most) or 1]
    axis.set_ticks([], minor=True)
    axis.set_ticks(ticks, [f"{tick:,.10g}" for tick in ticks])
