"""What each command does with its arguments."""

import importlib.util
import os
import shlex
import shutil
import subprocess
import sys
from argparse import Namespace
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tabulate import tabulate

from kernelmill.authoring import doctor, knowledge, scaffold
from kernelmill.authoring.checking import check_of, next_step
from kernelmill.authoring.diff import compare_versions
from kernelmill.authoring.versions import add_version, folder_of
from kernelmill.authoring.workbench import Workbench
from kernelmill.errors import UsageError
from kernelmill.execution.process.tree import die_with_parent
from kernelmill.export.command import export
from kernelmill.records.summary import Summary
from kernelmill.report import wording
from kernelmill.spec.loader import SPECS, load_spec
from kernelmill.spec.model import REFERENCE_FILE
from kernelmill.workflow.command import snakemake_command
from kernelmill.workflow.manifest import MANIFEST, Manifest
from kernelmill.workspace.layout import Layout
from kernelmill.workspace.plan import demand_workspace, read_source, version_files
from kernelmill.workspace.prune import delete_records, outdated_folders
from kernelmill.workspace.settings import NIGHTLY
from kernelmill.workspace.turn import take_turn

FAILED, REFUSED, REJECTED = 1, 2, 3

_RANDOM = "it is random, and a kernel's draws could not be repeated for its gradient"


@dataclass(frozen=True)
class Outcome:
    text: str
    data: Any  # for --json
    status: int = 0


def _run(args: Namespace) -> Outcome:
    command, variables = snakemake_command(args.flags), {**os.environ, **({NIGHTLY: "1"} if args.nightly else {})}
    if not args.json:
        os.execve(command[0], command, variables)  # so Snakemake's signals and exit status are the command's
    before = MANIFEST.stat().st_mtime_ns if MANIFEST.exists() else None
    status = subprocess.call(command, env=variables, stdout=sys.stderr, preexec_fn=die_with_parent)
    summary = None
    if MANIFEST.exists() and MANIFEST.stat().st_mtime_ns != before:  # it says which device the run was for
        summary = Summary.read_if_present(Layout(Manifest.read(MANIFEST).settings.device).summary_json)
    return Outcome("", summary.model_dump(mode="json") if summary else {"error": "the run wrote no summary"}, status)


def _init(args: Namespace) -> Outcome:
    lines, profile = [], None
    if not (args.slurm and (args.directory / SPECS).is_dir()):
        scaffold.init(args.directory)
        lines.append(f"Made a workspace. Next: cd {shlex.quote(str(args.directory))} && kernelmill run")
        lines.append("Agents: read its AGENTS.md, or use the server `kernelmill mcp`.")
    if args.slurm:
        profile = str(scaffold.add_slurm_profile(args.directory))
        lines.append(f"Added {profile}: set your partition in its config.yaml")
    return Outcome("\n".join(lines), {"workspace": str(args.directory), "profile": profile})


def _new(args: Namespace) -> Outcome:
    return _made(scaffold.new_op(args.op, args.reference, args.inputs))


def _import(args: Namespace) -> Outcome:
    return _made(scaffold.import_problem(args.problem, args.solution, args.op, in_eval_mode=args.eval))


def _made(made: scaffold.Made) -> Outcome:
    spec = load_spec(SPECS / made.op)
    lines = [f"Wrote {', '.join(map(str, made.files))}. A version defines {wording.signature(spec)}.", *made.notes]
    lines.append(f"Next: kernelmill check {made.kernel or SPECS / made.op / 'v1.py, once you have written it'}")
    return Outcome("\n".join(lines), made.model_dump(mode="json"))


def _check(args: Namespace) -> Outcome:
    file, op = args.file.absolute(), args.op
    if not file.is_file():
        raise UsageError(f"{args.file} is not a file")
    file = Path(os.path.normpath(file))
    is_in_place = file.parent.parent.name == SPECS.name and op in (None, file.parent.name)
    if is_in_place:
        os.chdir(file.parents[2])
        op = file.parent.name
        if file not in version_files(file.parent):
            raise UsageError(
                f"{args.file} is no version: its name has to end in .py, not be {REFERENCE_FILE}, "
                "and not begin with _ or ."
            )
    demand_workspace()
    bench = Workbench(args.config, _show_progress)
    if not op:
        raise UsageError(f"{args.file} is outside specs/: say which op it is for, with --op")
    if not folder_of(op).is_dir():
        raise UsageError(f"there is no specs/{op}: `kernelmill new {op}` makes it")
    version = file.stem if is_in_place else add_version(op, read_source(file)).stem
    bench.judge(op, version, force=args.force)
    check = check_of(bench.results(op), version)
    step = next_step(op, bench.summary(op))
    copied = [] if is_in_place else [f"{args.file} is {check.file}."]
    text = "\n".join([*copied, check.in_words("`kernelmill explain {}`".format), f"{op} is at {check.state}: {step}."])
    return Outcome(text, check.model_dump(mode="json") | {"next": step}, 0 if check.verdict == "passed" else REJECTED)


def _show_progress(line: str | None) -> None:
    if line and (sys.stderr.isatty() or line.startswith("kernelmill: ")):
        print(line[:120], file=sys.stderr)


def _diff(args: Namespace) -> Outcome:
    demand_workspace()
    if not folder_of(args.op).is_dir():
        raise UsageError(f"there is no specs/{args.op}")
    found = compare_versions(Workbench(args.config).results(args.op), args.versions, args.workload - 1, args.ir)
    return Outcome(found.in_words(shutil.get_terminal_size((160, 0)).columns), found.model_dump(mode="json"))


def _export(args: Namespace) -> Outcome:
    demand_workspace()
    done = export(Workbench(args.config, _show_progress), args.directory, args.name)
    package, folder = done.package, shlex.quote(str(args.directory.absolute()))
    lines = [f"{package.name}.{package.signature(op)}" for op in package.ops]
    lines += [f"{op} also needs {', '.join(more)}." for op in package.ops if (more := package.other_imports(op))]
    left_out = {op: why for op, why in done.why_not.items() if op not in package.retired}
    by_torch = {op: done.why_not[op] for op in package.retired}
    by_torch |= {op: _RANDOM for op, selection in package.ops.items() if selection.needs_torchs_numbers}
    lines += [
        f"{package.name}.{package.functions[op]} stays in the package, but runs torch: {why}"
        for op, why in by_torch.items()
    ]
    lines += [f"Left out {op}: {why}" for op, why in left_out.items()]
    if noisy := [op for op, selection in package.ops.items() if selection.has_doubts]:
        lines.append(f"Warning: the timing of {', '.join(noisy)} was noisy, so the ranking may change.")
    if done.platform and done.platform.kind != "cuda":
        lines.append("Provisional: these kernels were chosen by counted traffic, and have not run on a GPU.")
    lines.append(f"Next: pip install {folder}")
    data = {"package": package.name, "ops": package.functions, "left_out": left_out, "runs_torch": by_torch}
    return Outcome(
        "\n".join(lines),
        data | {"device": done.platform and done.platform.name, "in_doubt": noisy},
        REJECTED if done.rejected else 0,
    )


def _status(args: Namespace) -> Outcome:
    demand_workspace()
    bench = Workbench(args.config)
    plan = bench.plan()
    names = sorted([*plan.ops, *plan.broken])
    if args.op and args.op not in names:
        raise UsageError(f"there is no specs/{args.op}; there are {', '.join(names) or 'no ops'}")
    ops = {name: bench.summary(name) for name in ([args.op] if args.op else names)}
    rows = [[name, op.state, wording.verdicts(op), next_step(name, op)] for name, op in ops.items()]
    lines = [tabulate(rows, ["op", "state", "versions", "next"]) if rows else "specs/ holds no op: `kernelmill new OP`"]
    for name, version in ops[args.op].versions.items() if args.op else ():
        lines.append(f"{name}: {version.verdict or 'pending'}" + (f". {version.reason}" if version.reason else ""))
    data = {name: op.model_dump(mode="json") | {"next": next_step(name, op)} for name, op in ops.items()}
    return Outcome("\n".join([f"On {bench.settings.device}:", *lines]), {"device": bench.settings.device, "ops": data})


def _explain(args: Namespace) -> Outcome:
    if not args.topic:
        return Outcome(knowledge.topics_in_words(), knowledge.topics())
    text = knowledge.explain(args.topic)
    return Outcome(text, {"topic": args.topic, "text": text})


def _doctor(_: Namespace) -> Outcome:
    findings = doctor.examine()
    rows = [[f.part, f.status, "\n".join(filter(None, (f.found, f.remedy and f"-> {f.remedy}")))] for f in findings]
    status = FAILED if any(finding.status == "broken" for finding in findings) else 0
    data = {"findings": [finding.model_dump() for finding in findings]}
    return Outcome(tabulate(rows, tablefmt="plain", disable_numparse=True), data, status)


def _mcp(args: Namespace) -> Outcome:
    if not importlib.util.find_spec("mcp"):
        raise UsageError('the server needs the MCP SDK: install kernelmill with its extra, as in pip install ".[mcp]"')
    if args.context_budget < 1:
        raise UsageError(f"--context-budget {args.context_budget}: give a number of tokens, 1 or more")
    from kernelmill.mcp.server import serve

    os.chdir(args.directory)
    demand_workspace()
    serve(args.config, args.context_budget)
    return Outcome("", None)


def _prune(args: Namespace) -> Outcome:
    if not args.older_than >= 0:
        raise UsageError(f"--older-than {args.older_than:g}: give a number of days, 0 or more")
    demand_workspace()
    with take_turn():
        folders = [str(folder) for folder in outdated_folders(args.older_than)]
        for folder in [] if args.dry_run else folders:
            delete_records(Path(folder))
    count = f"{'Would delete' if args.dry_run else 'Deleted'} {len(folders)} folders of old results."
    lines = [*folders, count] if args.dry_run else [count]
    return Outcome("\n".join(lines), {"folders": folders, "deleted": not args.dry_run})


COMMANDS: dict[str, Callable[[Namespace], Outcome]] = {
    "init": _init,
    "new": _new,
    "import": _import,
    "check": _check,
    "run": _run,
    "diff": _diff,
    "export": _export,
    "status": _status,
    "explain": _explain,
    "doctor": _doctor,
    "mcp": _mcp,
    "prune": _prune,
}
