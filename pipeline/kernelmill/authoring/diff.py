"""Two versions of an op side by side: their times, their kernels' facts, their source and their compiled code."""

import difflib
import itertools
import re
import shlex
import textwrap
from collections.abc import Iterator, Sequence

from tabulate import tabulate

from kernelmill.authoring.figures import Figures, figures_of
from kernelmill.benchmark import phrases
from kernelmill.benchmark.phrases import micros
from kernelmill.errors import UsageError
from kernelmill.model import Model
from kernelmill.records.listing import Stage
from kernelmill.records.measurement import CompiledKernel
from kernelmill.records.summary import VersionSummary
from kernelmill.records.tuning import Config
from kernelmill.report import wording
from kernelmill.report.gather import OpResults, VersionResults
from kernelmill.report.summarise import summarise

_CONTEXT = 2
_NUMBERED = re.compile(r"%(?:\d+|(rd?|rs|fd?|p)\d+)\b|(%[A-Za-z_]\w*?)_\d+\b|(\$L__BB)\w+")
_SIGNS = {"equal": " ", "replace": "|", "delete": "<", "insert": ">"}


class Side(Model):
    version: str
    summary: VersionSummary
    source: str
    figures: list[Figures]  # by workload; then again with the backward pass, if it has passed with one
    kernels: list[list[CompiledKernel]]  # by workload, like the next
    configs: list[Config | None]


class Diff(Model):
    op: str
    sides: tuple[Side, Side]
    workload: int  # counted from 0: the one whose kernels are shown
    code: str | None = None  # a unified diff, if one was asked for

    def in_words(self, width: int) -> str:
        names = [side.version for side in self.sides]
        verdicts = [
            f"{side.version}: {side.summary.verdict}. {side.summary.reason or side.summary.note}".rstrip()
            for side in self.sides
        ]
        parts = ["\n".join(verdicts), self._table(list(self._times()), ["workload", *names, " / ".join(names)])]
        if any(side.kernels[self.workload] for side in self.sides):
            parts.append(self._table(list(self._facts()), [self.sides[0].figures[self.workload].workload, *names]))
        parts.append("\n".join(_side_by_side(*(side.source.splitlines() for side in self.sides), width=width)))
        return "\n\n".join(parts + ([self.code or "The compiled code is the same."] if self.code is not None else []))

    def _times(self) -> Iterator[list[str]]:
        for at, named in enumerate(max(self.sides, key=lambda side: len(side.figures)).figures):
            pair = [side.figures[at] if side.figures[at:] else Figures(workload=named.workload) for side in self.sides]
            first, second = (figures.us or figures.traffic for figures in pair)
            yield [named.workload, *map(_cost, pair), wording.factor(first / second if first and second else None)]

    def _facts(self) -> Iterator[list[str]]:
        kernels = [side.kernels[self.workload] for side in self.sides]
        yield ["config", *(phrases.sizes(side.configs[self.workload] or {}) or "default" for side in self.sides)]
        yield ["kernels", *("; ".join(kernel.name for kernel in own) or "-" for own in kernels)]
        for title in wording.FACTS:
            yield [title, *("; ".join(wording.facts(kernel)[title] for kernel in own) or "-" for own in kernels)]

    @staticmethod
    def _table(rows: list[list[str]], titles: list[str]) -> str:
        return tabulate(rows, titles, disable_numparse=True)


def compare_versions(results: OpResults, names: Sequence[str], workload: int = 0, stage: Stage | None = None) -> Diff:
    """Raises UsageError unless both have been judged. It runs nothing."""
    op, count = results.plan.name, len(results.plan.spec.workloads)
    if not 0 <= workload < count:
        raise UsageError(f"--workload {workload + 1}: {op} has workloads 1 to {count}")
    first, second = [_judged(results, name.removesuffix(".py")) for name in names]
    code = None
    if stage:
        one, other = _code(first, workload, stage), _code(second, workload, stage)
        code = "\n".join(difflib.unified_diff(one, other, first.plan.name, second.plan.name, n=_CONTEXT, lineterm=""))
    return Diff(op=op, sides=(_side(results, first), _side(results, second)), workload=workload, code=code)


def _judged(results: OpResults, name: str) -> VersionResults:
    if name not in results.versions:
        raise UsageError(f'{results.plan.name} has no version "{name}"; it has {", ".join(results.versions) or "none"}')
    if (version := results.versions[name]).summary.verdict is None:
        file = shlex.quote(str(version.plan.source))
        raise UsageError(f"{name} has not been judged with these settings: kernelmill check {file}")
    return version


def _side(results: OpResults, version: VersionResults) -> Side:
    op, name = summarise(results), version.plan.name
    return Side(
        version=name,
        summary=op.versions[name],
        source=version.source,
        figures=figures_of(results, name),
        kernels=[version.compiled.get(index, []) for index in range(len(op.workloads))],
        configs=[version.configs.get(index) for index in range(len(op.workloads))],
    )


def _code(version: VersionResults, workload: int, stage: Stage) -> list[str]:
    """Values and registers lose their numbers, or one new instruction would make every later line differ."""
    listings = [version.listing(kernel) for kernel in version.compiled.get(workload, [])]
    lines = [text for listing in listings if listing for text, _ in listing.stages.get(stage, [])]
    if not lines:
        why = "no Triton kernel of it has any" if version.benchmark else f"it is {version.summary.verdict}"
        raise UsageError(f"there is no {stage.upper()} of {version.plan.name} on workload {workload + 1}: {why}")
    return [_NUMBERED.sub(lambda found: found[2] or found[3] or f"%{found[1] or ''}", line) for line in lines]


def _cost(figures: Figures) -> str:
    if figures.us:
        return f"{micros(figures.us)} us{figures.caveats}"
    return f"{figures.traffic:.2f}x the minimum traffic" if figures.traffic else "-"


def _side_by_side(left: list[str], right: list[str], *, width: int) -> Iterator[str]:
    column = max((width - 3) // 2 - 5, 20)
    groups = list(difflib.SequenceMatcher(None, left, right, autojunk=False).get_grouped_opcodes(_CONTEXT))
    if not groups:
        yield "The source is the same."
    for group in groups:
        yield "." * (2 * column + 13)
        for change, *ends in group:
            for pair in itertools.zip_longest(range(*ends[:2]), range(*ends[2:])):
                cells = [_wrapped(lines, at, column) for lines, at in zip((left, right), pair, strict=True)]
                for one, other in itertools.zip_longest(*cells, fillvalue=""):
                    yield f"{one:<{column + 5}} {_SIGNS[change]} {other}".rstrip()


def _wrapped(lines: list[str], at: int | None, width: int) -> list[str]:
    parts = [] if at is None else textwrap.wrap(lines[at], width, subsequent_indent=" " * 8) or [""]
    return [f"{'' if part or at is None else at + 1:>4} {text}" for part, text in enumerate(parts)]
