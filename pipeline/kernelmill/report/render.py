"""Writes the op logs, the summary in its forms, their pictures, and the portability table."""

from pathlib import Path

import jinja2

from kernelmill.benchmark.phrases import micros
from kernelmill.bundle import PACKAGE
from kernelmill.files import digest, digest_files, write_atomically
from kernelmill.records.conversation import ToolCall
from kernelmill.records.environment import EnvironmentRecord
from kernelmill.records.summary import Summary
from kernelmill.report import wording
from kernelmill.report.gather import gather, read_if_whole
from kernelmill.report.html.page import report_html
from kernelmill.report.pictures.gallery import hang_summary, summary_pictures
from kernelmill.report.portability import other_summaries, portability
from kernelmill.report.summarise import summarise, summarise_refusal
from kernelmill.report.table import results_csv
from kernelmill.templating import templates_in
from kernelmill.workspace.plan import Plan

_HERE = Path(__file__).parent
_IN_EVERY_LOG = b"[Summary of all ops](summary.md)"
_UNDRAWN = " without some pictures"


def report_key(plan: Plan) -> str:
    calls = plan.layout.results.glob(f"*/{plan.layout.calls('').name}")
    own = [path for path in _HERE.rglob("*") if path.suffix in (".py", ".j2", ".js", ".css")]
    own += [*(PACKAGE / "benchmark" / "diagnosis").glob("*.py"), PACKAGE / "benchmark" / "phrases.py"]
    return digest(plan.key, digest_files([*own, *calls, *other_summaries(plan.layout)]))


def reports_are_current(plan: Plan) -> bool:
    try:
        return plan.layout.stamp.read_text(errors="replace") == _stamp(plan)
    except FileNotFoundError:
        return False


def templates() -> jinja2.Environment:
    found = templates_in(_HERE / "templates")
    found.filters.update(text=wording.text, fenced=wording.fenced, micros=micros, factor=wording.factor)
    found.globals.update(say=wording)
    return found


def render_reports(plan: Plan, *, draw: bool = True) -> Summary:
    """Shows every op of the workspace, from whichever of its records exist.

    Drawing takes seconds. Without `draw`, a picture whose data has changed is left out until a render with it.
    """
    layout = plan.layout
    faults: list[str] = []
    environment = read_if_whole(EnvironmentRecord, plan.environment, faults)
    results_by_op = {name: gather(op) for name, op in plan.ops.items()}
    ops = {name: summarise(results) for name, results in results_by_op.items()}
    ops |= {name: ops[name].model_copy(update={"settings": words}) for name, words in plan.other_settings.items()}
    ops |= {name: summarise_refusal(why) for name, why in plan.broken.items()}
    summary = Summary(
        device=layout.device,
        platform=environment.platform if environment else None,
        ceilings=environment.ceilings if environment else None,
        timer=environment.timer if environment and environment.ceilings else None,
        without_cupti=environment.without_cupti if environment else None,
        error="\n".join(faults) or None,
        ops=dict(sorted(ops.items())),
    )

    pictures = hang_summary(layout, summary, draw=draw)
    pages = templates()
    pages.globals.update(summary=summary, layout=layout, pictures=pictures)
    logs = {layout.op_log(name): name for name in ops}
    for path, name in logs.items():
        calls = ToolCall.read_all(layout.calls(name))
        log = pages.get_template("op_log.md.j2").render(
            name=name, op=ops[name], results=results_by_op.get(name), calls=calls
        )
        write_atomically(path, log)
    for path in set(layout.reports.glob(layout.op_log("*").name)) - logs.keys():
        if _IN_EVERY_LOG in path.read_bytes():  # its op is gone, and it is no file of the user's
            path.unlink()
    write_atomically(layout.summary_md, pages.get_template("summary.md.j2").render())
    rows = portability(layout, summary, results_by_op)
    write_atomically(layout.portability_md, pages.get_template("portability.md.j2").render(rows=rows))
    write_atomically(layout.results_csv, results_csv(summary))
    write_atomically(layout.report_html, report_html(summary, results_by_op))
    summary.write(layout.summary_json)
    write_atomically(layout.last_environment, plan.environment.parent.name)
    write_atomically(layout.stamp, _stamp(plan) + (_UNDRAWN if pictures.left_out else ""))
    return summary


def _stamp(plan: Plan) -> str:
    """Of what the reports should show, and of what they hold, in case one is cut short or replaced."""
    layout = plan.layout
    pages = [layout.summary_json, layout.summary_md, layout.results_csv, layout.portability_md, layout.report_html]
    pages += summary_pictures(layout)
    pages += map(layout.op_log, [*plan.ops, *plan.broken])
    return digest(report_key(plan), digest_files(pages))
