"""`kernelmill check`: prints the verdict as soon as it is known, then the times, then the rank."""

import json
import os
import sys
import time
from argparse import Namespace
from pathlib import Path

from kernelmill.authoring.checking import check_of, failure_in_words, next_step
from kernelmill.authoring.figures import figures_of
from kernelmill.authoring.versions import add_version, folder_of
from kernelmill.authoring.workbench import Workbench
from kernelmill.cli.outcome import REJECTED, Outcome, show, show_progress
from kernelmill.errors import KernelmillError, SpecError, UsageError
from kernelmill.records.summary import VersionSummary
from kernelmill.records.version import ValidateRecord
from kernelmill.report.gather import outcome_of
from kernelmill.spec.loader import SPECS
from kernelmill.spec.model import REFERENCE_FILE
from kernelmill.workspace.plan import demand_workspace, read_source, version_files

_POINTER = "`kernelmill explain {}`".format
_POLL_S = 0.25


def check(args: Namespace) -> Outcome:
    target = _Target(args)
    return _watch(target, args) if args.watch else _check_once(target, args)


class _Target:
    """What is to be checked: a file in specs/, a file from elsewhere, or an `entry` of a spec."""

    def __init__(self, args: Namespace) -> None:
        self._given, self._file, op = args.file, Path(os.path.normpath(args.file.absolute())), args.op
        self._is_in_place = self._file.parent.parent.name == SPECS.name and op in (None, self._file.parent.name)
        self._is_entry = not self._file.is_file() and self._file.suffix != ".py" and bool(op or self._is_in_place)
        if not (self._file.is_file() or self._is_entry):
            raise UsageError(f"{args.file} is not a file")
        if self._is_in_place:
            os.chdir(self._file.parents[2])
            op = self._file.parent.name
            if not (self._is_entry or self._file in version_files(self._file.parent)):
                raise UsageError(
                    f"{args.file} is no version: its name has to end in .py, not be {REFERENCE_FILE}, "
                    "and not begin with _ or ."
                )
        demand_workspace()
        self.bench = Workbench(args.config, show_progress)
        if not op:
            raise UsageError(f"{args.file} is outside specs/: say which op it is for, with --op")
        if not folder_of(op).is_dir():
            raise UsageError(f"there is no specs/{op}: `kernelmill new {op}` makes it")
        self.op: str = op

    def version(self) -> tuple[str, list[str]]:
        """Its name, and what to say of that. A file from elsewhere is copied into specs/."""
        if self._is_entry:
            names = [version.name for version in self.bench.plan_of(self.op).versions]
            if self._file.name not in names:
                raise UsageError(f"{self._given} is not a file, nor one of the versions {', '.join(names)}")
            return self._file.name, []
        if self._is_in_place:
            return self._file.stem, []
        copy = add_version(self.op, read_source(self._file))
        return copy.stem, [f"{self._given} is {copy}."]

    def state(self) -> object:
        """Changes when the version is due again: with its file, its spec, or any code that it has loaded."""
        try:
            plan, is_copied = self.bench.plan_of(self.op), not (self._is_in_place or self._is_entry)
            own = [
                version
                for version in plan.versions
                if version.name == (self.version()[0] if is_copied else self._file.name.removesuffix(".py"))
            ]
            return [version.records["write"] for version in own]
        except (SpecError, OSError) as error:  # as in the middle of a save
            return str(error)


def _check_once(target: _Target, args: Namespace) -> Outcome:
    bench, op, (version, lines) = target.bench, target.op, target.version()
    if args.quick:
        return _quickly(target, version, lines)
    said = _Said(lines, silent=args.json)
    for stage in bench.judging(op, version, force=args.force):
        results = bench.results(op)
        if not (own := results.versions.get(version)):
            continue
        if own.summary.verdict not in (None, "passed"):
            said.add(check_of(results, version).lines(_POINTER)[0])
        elif stage == "validate" and isinstance(judged := own.records.get(stage), ValidateRecord) and judged.coverage:
            said.add(f"{op} {version}: passed {judged.coverage.in_words}.")
        elif stage == "benchmark":
            said.add(*(f"  {figures.in_words}" for figures in figures_of(results, version)))
    found, step = check_of(bench.results(op), version), next_step(op, bench.summary(op))
    rest = [line for line in found.lines(_POINTER) if line not in said.lines]
    status = 0 if found.verdict == "passed" else REJECTED
    return Outcome(
        "\n".join([*rest, f"{op} is at {found.state}: {step}."]),
        json.loads(found.model_dump_json()) | {"next": step},
        status,
    )


class _Said:
    """Prints each line once. The last report then has only what is new, such as times that the ranking has retaken."""

    def __init__(self, lines: list[str], *, silent: bool) -> None:
        self.lines: list[str] = []
        self._is_silent = silent
        self.add(*lines)

    def add(self, *lines: str) -> None:
        new = [line for line in lines if line not in self.lines]
        self.lines += new
        if not self._is_silent:
            show("\n".join(new))


def _quickly(target: _Target, version: str, lines: list[str]) -> Outcome:
    record, file = target.bench.try_quickly(target.op, version)
    entry = VersionSummary(**outcome_of(record) | ({"verdict": None} if record.passed else {}))
    cases = record.coverage.cases if isinstance(record, ValidateRecord) and record.coverage else None
    words = (
        f"no fault in {cases} small cases. That is no verdict: check it without --quick."
        if record.passed
        else failure_in_words(entry, file, _POINTER, record.detail)
    )
    data = json.loads(entry.model_dump_json()) | {"op": target.op, "version": version, "quick": True, "cases": cases}
    return Outcome("\n".join([*lines, f"{target.op} {version}: {words}"]), data, 0 if record.passed else REJECTED)


def _watch(target: _Target, args: Namespace) -> Outcome:
    """Until it is interrupted. With --json each result is one line."""
    while True:
        state = target.state()
        try:
            outcome = _check_once(target, args)
        except KernelmillError as error:
            outcome = Outcome(f"kernelmill: {error}", {"error": str(error)})
        show(json.dumps(outcome.data) if args.json else f"{outcome.text}\n")
        args.force = False
        print("Watching for changes. Ctrl-C ends it.", file=sys.stderr, flush=True)
        while target.state() == state:
            time.sleep(_POLL_S)
        time.sleep(_POLL_S)  # an editor may still be writing
