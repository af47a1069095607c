"""Fills the page's template. Every value is escaped, and the page's policy lets it load and run nothing else."""

import base64
import hashlib
from collections.abc import Mapping
from pathlib import Path

from markupsafe import Markup

from kernelmill.records.summary import Summary
from kernelmill.report import wording
from kernelmill.report.gather import OpResults
from kernelmill.report.html.code import MOST_LINES, Packer
from kernelmill.report.html.paths import path_remover
from kernelmill.report.html.standings import LEVEL, overview_of, standing_of
from kernelmill.templating import templates_in
from kernelmill.workspace.layout import Layout

_HERE = Path(__file__).parent


def report_html(summary: Summary, results_by_op: Mapping[str, OpResults]) -> str:
    """An op without results has what the summary holds: no source, IR or kernel facts."""
    without_paths = path_remover()
    packer = Packer(Layout(summary.device).packed_ir, without_paths)
    pages = templates_in(_HERE)
    pages.autoescape = True
    pages.finalize = lambda value: without_paths(value) if type(value) is str else value  # not Markup
    script, style = ((_HERE / name).read_text(encoding="utf-8") for name in ("report.js", "report.css"))
    page = pages.get_template("report.html.j2").render(
        summary=summary,
        results_by_op=results_by_op,
        say=wording,
        standing_of=standing_of,
        overview_of=overview_of,
        level=LEVEL,
        log_of=lambda op: Layout(summary.device).op_log(op).name,
        code_of=packer.code_of,
        most_lines=MOST_LINES,
        script=Markup(script),
        style=Markup(style),
        policy=Markup(f"default-src 'none'; script-src {_permit(script)}; style-src {_permit(style)}"),
    )
    packer.keep()
    return page


def _permit(content: str) -> str:
    return f"'sha256-{base64.b64encode(hashlib.sha256(content.encode()).digest()).decode()}'"
