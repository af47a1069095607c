"""Turns a drawing into SVG. The bytes depend neither on the date nor on the user's matplotlibrc."""

import io
import warnings
from collections.abc import Callable
from typing import Any

import matplotlib
from matplotlib.figure import Figure

from kernelmill.report.pictures.style import INK

_SETTINGS: dict[Any, Any] = {
    "svg.hashsalt": "kernelmill",
    "svg.fonttype": "none",  # text stays text, in the reader's fonts
    "text.parse_math": False,
    "font.size": 9,
    "font.sans-serif": ["DejaVu Sans", "Verdana"],  # matplotlib's own, and a common one of the same width
    "axes.titlesize": 9,
    "axes.titleweight": "bold",
    "axes.titlelocation": "left",
    "axes.titley": 1,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.axisbelow": True,
    "grid.alpha": 0.25,
    "grid.linewidth": 0.6,
    "legend.frameon": False,
    **dict.fromkeys(["text.color", "axes.edgecolor", "axes.labelcolor", "xtick.color", "ytick.color"], INK),
    "grid.color": INK,
}


def svg_of(draw: Callable[[Figure], None]) -> bytes:
    with matplotlib.rc_context(), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing from")
        matplotlib.rcdefaults()
        matplotlib.rcParams.update(_SETTINGS)
        figure, file = Figure(figsize=(1, 1)), io.BytesIO()
        draw(figure)
        metadata = dict.fromkeys(["Creator", "Date", "Format", "Type"])
        figure.savefig(file, format="svg", transparent=True, bbox_inches="tight", metadata=metadata)
    return file.getvalue()
