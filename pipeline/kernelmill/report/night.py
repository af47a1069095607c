"""A night opens by making every record out of date, and closes by entering the history.

A run that is killed in between leaves it open, and the next nightly run goes on with it.
"""

from collections.abc import Sequence
from datetime import UTC, datetime
from itertools import islice

from kernelmill.files import write_atomically
from kernelmill.records.environment import EnvironmentRecord
from kernelmill.records.night import Night, OpNight
from kernelmill.report.gather import gather, read_if_whole
from kernelmill.report.pictures.gallery import hang_history
from kernelmill.report.pictures.nights import MOST_NIGHTS
from kernelmill.report.render import templates
from kernelmill.workspace import history
from kernelmill.workspace.layout import Layout
from kernelmill.workspace.plan import Plan

_NAME = "%Y-%m-%dT%H-%M-%SZ"


def name_of_night(layout: Layout) -> str:
    """That of the open night, or a new one."""
    try:
        name = layout.open_night.read_text()
        datetime.strptime(name, _NAME)
    except (FileNotFoundError, ValueError):
        return datetime.now(UTC).strftime(_NAME)
    return name


def open_night(plan: Plan, name: str) -> None:
    write_atomically(plan.layout.open_night, name)
    begun = plan.environment.with_name("night")  # for each environment, since a night may be taken up in another
    if not begun.exists() or begun.read_text(errors="replace") != name:
        plan.environment.unlink(missing_ok=True)  # all else is made from it, so Snakemake makes all else again
        write_atomically(begun, name)


def close_night(plan: Plan, name: str, ops: Sequence[str], threshold_percent: float, *, succeeded: bool) -> Night:
    layout = plan.layout
    night = history.read_night(layout, name)
    if not night:
        failures: list[str] = []
        environment = read_if_whole(EnvironmentRecord, plan.environment, failures)
        finished = [found for op in ops if (found := _finished(plan, op, name, failures))]
        night = Night(
            name=name,
            platform=environment.platform if environment else None,
            threshold_percent=threshold_percent,
            ops=[op.op for op in finished],
            changes={op.op: op.changes for op in finished if op.changes},
            failures=failures or ([] if succeeded else ["a job failed: see the run's output"]),
        )
        history.append(layout, night, finished)
    pictures = hang_history(layout, {op: list(islice(history.nights_of(layout, op), MOST_NIGHTS)) for op in plan.ops})
    page = templates().get_template("nightly.md.j2").render(night=night, layout=layout, pictures=pictures)
    write_atomically(layout.nightly_md, page)
    layout.open_night.unlink(missing_ok=True)
    return night


def _finished(plan: Plan, op: str, night: str, failures: list[str]) -> OpNight | None:
    if op in plan.broken:
        failures.append(plan.broken[op])
        return None
    faults: list[str] = []
    found = read_if_whole(OpNight, plan.comparison(op, night), faults)
    if not found:
        failures.append(
            f"{op} was not finished: {'; '.join(faults or gather(plan.ops[op]).faults) or 'a job is missing'}"
        )
    return found
