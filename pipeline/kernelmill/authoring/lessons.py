"""Finds in an op's records which changes paid, and keeps them beside the reports."""

import difflib
from collections.abc import Iterator, Mapping

from kernelmill.authoring.versions import folder_of
from kernelmill.authoring.workbench import Workbench
from kernelmill.benchmark.diagnosis.findings import AT_THE_FLOOR
from kernelmill.benchmark.ranking import scores
from kernelmill.records.lessons import Lessons, Step
from kernelmill.report import wording
from kernelmill.report.gather import OpResults
from kernelmill.report.summarise import summarise
from kernelmill.spec.loader import spec_file

_LONGEST_DIFF = 80  # lines


def save_lessons(bench: Workbench, op: str, notes: Mapping[str, str]) -> Lessons:
    """Earlier notes stay unless new ones replace them, and earlier steps unless the op has records of some now."""
    has_spec = spec_file(folder_of(op)).exists()
    earlier = lessons_of(bench, op) or Lessons(op=op)
    steps = list(_steps(bench.results(op))) if has_spec else []
    found = Lessons(op=op, notes=earlier.notes | dict(notes), steps=steps or earlier.steps)
    found.write(bench.layout.lessons / f"{op}.json")
    return found


def lessons_of(bench: Workbench, op: str) -> Lessons | None:
    return next((each for each in all_lessons(bench) if each.op == op), None)


def all_lessons(bench: Workbench) -> list[Lessons]:
    return list(map(Lessons.read, sorted(bench.layout.lessons.glob("*.json"))))


def in_words(lessons: Lessons, *, whole: bool = False) -> list[str]:
    lines = [f"{key.replace('_', ' ').capitalize()}, as noted: {text}" for key, text in lessons.notes.items() if whole]
    for step in lessons.steps:
        gain = f"{step.gain:.2f}x as fast as" if step.basis == "time" else f"moves {step.gain:.2f}x fewer bytes than"
        fixed = f" It ended: {', '.join(step.fixed)}." * bool(step.fixed)
        lines.append(
            f"- {lessons.op} {step.version} {'is ' * (step.basis == 'time')}{gain} {step.over}. {step.idea}{fixed}"
        )
        lines += [wording.fenced(step.diff, "diff")] * whole
    return lines


def _steps(results: OpResults) -> Iterator[Step]:
    passed = {name: version for name, version in results.versions.items() if version.benchmark and version.costs}
    weights, summary = [workload.weight for workload in results.plan.spec.workloads], summarise(results).versions
    best = next(iter(passed), "")
    for name, version in passed.items():
        costs = scores({each: passed[each].costs for each in (best, name)}, weights)
        if costs.keys() == {best, name} and costs[name].beats(costs[best]):
            before, after = ({finding.kind for finding in summary[each].findings} for each in (best, name))
            old, new = (each.source.splitlines() for each in (passed[best], version))
            diff = difflib.unified_diff(old, new, f"{best}.py", f"{name}.py", lineterm="", n=1)
            yield Step(
                version=name,
                over=best,
                gain=round(costs[best].value / costs[name].value, 3),
                basis="time" if version.timings else "traffic",
                idea=summary[name].note,
                fixed=sorted(before - after - {AT_THE_FLOOR}),
                diff="\n".join(list(diff)[:_LONGEST_DIFF]),
            )
            best = name
