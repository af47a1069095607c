"""Keeps pictures/ true to the reports: a picture there is current, or it is gone.

Each file ends with a checksum of its data, of the code that drew it and of its own content. So it is known
without matplotlib whether it has to be drawn again, in a fresh clone too.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING, Protocol
from urllib.parse import quote

from kernelmill.files import digest, digest_files, write_atomically
from kernelmill.records.night import OpNight
from kernelmill.records.summary import Summary
from kernelmill.report.pictures.nights import Nights
from kernelmill.report.pictures.progress import Progress
from kernelmill.report.pictures.roofline import Roofline
from kernelmill.report.pictures.speedups import Speedups
from kernelmill.report.pictures.workloads import Workloads
from kernelmill.workspace.layout import Layout

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_OF_ALL = {"speedups": Speedups.of, "backward": Speedups.with_backward, "roofline": Roofline.of}
_OF_AN_OP = {"workloads": Workloads.of, "backward": Workloads.with_backward, "progress": Progress.of}
_CHECKSUM = b"<!-- kernelmill "
_PUT_OFF = "the next `kernelmill run` draws it"
_NO_LIBRARY = "matplotlib is not installed where the reports are rendered"


class Picture(Protocol):
    """Its repr holds all that it shows."""

    def draw(self, figure: Figure) -> None: ...


@dataclass(frozen=True)
class Gallery:
    layout: Layout
    shown: set[Path]
    left_out: dict[Path, str]  # with the reason

    def markdown(self, kind: str, title: str, op: str | None = None) -> str:
        """A paragraph, after an empty line; or nothing, where there is nothing to draw."""
        path = self.layout.picture(kind, op)
        if path in self.shown:
            return f"\n![{title}]({quote(path.relative_to(self.layout.reports).as_posix())})\n"
        return f"\nA picture is left out ({title}): {self.left_out[path]}.\n" if path in self.left_out else ""


def summary_pictures(layout: Layout) -> list[Path]:
    """Those that exist, of all that `hang_summary` may have made."""
    patterns = [*map(layout.picture, _OF_ALL), *(layout.picture(kind, "*") for kind in _OF_AN_OP)]
    return [path for pattern in patterns for path in layout.pictures.glob(pattern.name)]


def hang_summary(layout: Layout, summary: Summary, *, draw: bool = True) -> Gallery:
    """Without `draw`, those that are out of date are only removed."""
    wanted: dict[Path, Picture | None] = {layout.picture(kind): of(summary) for kind, of in _OF_ALL.items()}
    for name, op in summary.ops.items():
        wanted |= {layout.picture(kind, name): of(name, op) for kind, of in _OF_AN_OP.items()}
    return _hang(layout, wanted, summary_pictures(layout), draw=draw)


def hang_history(layout: Layout, history: Mapping[str, Sequence[OpNight]]) -> Gallery:
    path = layout.picture("history")
    return _hang(layout, {path: Nights.of(history)}, [path], draw=True)


def _hang(layout: Layout, wanted: Mapping[Path, Picture | None], old: Iterable[Path], *, draw: bool) -> Gallery:
    pictures = {path: picture for path, picture in wanted.items() if picture}
    current = {path for path, picture in pictures.items() if _is_current(path, picture)}
    for path in set(old) - current:
        if path in pictures or (path.exists() and _CHECKSUM in path.read_bytes()):  # else it is the user's own
            path.unlink(missing_ok=True)
    due = [path for path in pictures if path not in current]
    if not (due and draw):
        return Gallery(layout, current, dict.fromkeys(due, _PUT_OFF))
    try:
        from kernelmill.report.pictures.canvas import svg_of
    except ImportError:
        return Gallery(layout, current, dict.fromkeys(due, _NO_LIBRARY))
    for path in due:
        write_atomically(path, _with_checksum(svg_of(pictures[path].draw), pictures[path]))
    return Gallery(layout, set(pictures), {})


def _is_current(path: Path, picture: Picture) -> bool:
    try:
        content = path.read_bytes()
    except FileNotFoundError:
        return False
    return content == _with_checksum(content.rpartition(_CHECKSUM)[0], picture)


def _with_checksum(svg: bytes, picture: Picture) -> bytes:
    return svg + _CHECKSUM + f"{digest(_code_key(), repr(picture), svg)} -->\n".encode()


@cache
def _code_key() -> str:
    return digest_files(Path(__file__).parent.glob("*.py"))
