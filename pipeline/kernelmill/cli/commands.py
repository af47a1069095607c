"""What each command does with its arguments."""

import importlib.util
import json
import os
import shlex
import shutil
import subprocess
import sys
from argparse import Namespace
from collections.abc import Callable
from pathlib import Path

from tabulate import tabulate

from kernelmill.authoring import doctor, knowledge, scaffold
from kernelmill.authoring.checking import next_step
from kernelmill.authoring.diff import compare_versions
from kernelmill.authoring.versions import folder_of
from kernelmill.authoring.workbench import Workbench
from kernelmill.capture import adoption, ranking
from kernelmill.capture.command import capture
from kernelmill.cli.check import check
from kernelmill.cli.outcome import FAILED, REJECTED, Outcome, show_progress
from kernelmill.errors import UsageError
from kernelmill.execution.process.tree import die_with_parent
from kernelmill.export.command import export
from kernelmill.records.summary import Summary
from kernelmill.report import wording
from kernelmill.spec.loader import SPECS, load_spec
from kernelmill.workflow.command import snakemake_command
from kernelmill.workflow.manifest import MANIFEST, Manifest
from kernelmill.workspace.container.docker import in_docker
from kernelmill.workspace.layout import Layout
from kernelmill.workspace.plan import demand_workspace
from kernelmill.workspace.prune import delete_records, outdated_folders
from kernelmill.workspace.settings import NIGHTLY
from kernelmill.workspace.turn import take_turn

_RANDOM = "it is random, and the kernel's random numbers could not be reproduced for the backward pass"


def _run(args: Namespace) -> Outcome:
    if args.docker:
        demand_workspace()
        docker = in_docker(args.docker, ["run", *["--nightly"] * args.nightly, *["--json"] * args.json, *args.flags])
        os.execv(docker[0], docker)
    command, variables = snakemake_command(args.flags), {**os.environ, **({NIGHTLY: "1"} if args.nightly else {})}
    if not args.json:
        os.execve(command[0], command, variables)  # so Snakemake's signals and exit status are the command's
    status, summary, _ = _run_and_read(command, variables)
    return Outcome(
        "", json.loads(summary.model_dump_json()) if summary else {"error": "the run wrote no summary"}, status
    )


def _gate(args: Namespace) -> Outcome:
    status, summary, ops = _run_and_read(snakemake_command(args.flags), dict(os.environ))
    if not summary:
        return Outcome(
            "The gate fails: the run wrote no summary.", {"error": "the run wrote no summary"}, status or FAILED
        )
    versions = {
        f"{op} {name}": entry for op in ops if op in summary.ops for name, entry in summary.ops[op].versions.items()
    }
    others = {name: entry for name, entry in versions.items() if entry.verdict != "passed" or entry.forward_only}
    rejected = [name for name, entry in others.items() if entry.verdict not in (None, "unsupported")]
    is_unfinished = bool(status) or not versions or any(entry.verdict is None for entry in others.values())
    status = REJECTED if rejected else status or FAILED * is_unfinished
    lines = [
        f"{name}: forward only, but its spec has `gradients`"
        if entry.verdict == "passed"
        else f"{name}: {entry.verdict or 'not judged'}. {entry.reason}"
        for name, entry in others.items()
    ]
    lines.append(
        f"The gate {'fails' if status else 'passes'}: {len(versions) - len(others)} of {len(versions)} versions passed."
    )
    data = {
        "passed": not status,
        "versions": {name: json.loads(entry.model_dump_json()) for name, entry in others.items()},
    }
    return Outcome("\n".join(lines), data, status)


def _run_and_read(command: list[str], variables: dict[str, str]) -> tuple[int, Summary | None, list[str]]:
    """Snakemake's exit status, the summary, and the ops of the run."""
    before = MANIFEST.stat().st_mtime_ns if MANIFEST.exists() else None
    status = subprocess.call(command, env=variables, stdout=sys.stderr, preexec_fn=die_with_parent)
    if not MANIFEST.exists() or MANIFEST.stat().st_mtime_ns == before:
        return status, None, []
    manifest = Manifest.read(MANIFEST)  # it says which device the run was for
    return status, Summary.read_if_present(Layout(manifest.settings.device).summary_json), list(manifest.ops)


def _init(args: Namespace) -> Outcome:
    lines, profile = [], None
    if not (args.slurm and (args.directory / SPECS).is_dir()):
        scaffold.init(args.directory)
        lines.append(f"Made a workspace. Next: cd {shlex.quote(str(args.directory))} && kernelmill run")
        lines.append("A coding agent can read AGENTS.md there, or use the MCP server, `kernelmill mcp`.")
    if args.slurm:
        profile = str(scaffold.add_slurm_profile(args.directory))
        lines.append(f"Added {profile}: set your partition in its config.yaml")
    return Outcome("\n".join(lines), {"workspace": str(args.directory), "profile": profile})


def _new(args: Namespace) -> Outcome:
    return _made(scaffold.new_op(args.op, args.reference, args.inputs, gradients=args.gradients))


def _import(args: Namespace) -> Outcome:
    return _made(scaffold.import_problem(args.problem, args.solution, args.op, in_eval_mode=args.eval))


def _made(made: scaffold.Made) -> Outcome:
    spec = load_spec(SPECS / made.op)
    lines = [f"Wrote {', '.join(map(str, made.files))}. A version defines {wording.signature(spec)}.", *made.notes]
    lines.append(f"Next: kernelmill check {made.kernel or SPECS / made.op / 'v1.py, once you have written it'}")
    return Outcome("\n".join(lines), made.model_dump(mode="json"))


def _capture(args: Namespace) -> Outcome:
    rows, changes = capture(args.script, args.config, keeps_stdout=not args.json)
    lines = [ranking.in_words(rows), "", *adoption.in_words(changes), adoption.next_step(changes)]
    return Outcome("\n".join(lines), {"rows": [row.as_data() for row in rows], **vars(changes)})


def _diff(args: Namespace) -> Outcome:
    demand_workspace()
    if not folder_of(args.op).is_dir():
        raise UsageError(f"there is no specs/{args.op}")
    found = compare_versions(Workbench(args.config).results(args.op), args.versions, args.workload - 1, args.ir)
    return Outcome(found.in_words(shutil.get_terminal_size((160, 0)).columns), json.loads(found.model_dump_json()))


def _export(args: Namespace) -> Outcome:
    demand_workspace()
    bench, for_kernels = Workbench(args.config, show_progress), args.format == "kernels"
    done = export(bench, args.directory, args.name, unfinished=args.unfinished, for_kernels=for_kernels)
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
    if noisy := [op for op, selection in package.ops.items() if selection.is_noisy]:
        lines.append(f"Warning: the timing of {', '.join(noisy)} was noisy, so the ranking may change.")
    if done.platform and done.platform.kind != "cuda":
        lines.append(f'These kernels have not run on a GPU, so calls go to torch until {package.name}.use("kernels").')
    loading = f"{package.name} = kernels.get_local_kernel(Path({str(args.directory.absolute())!r}))"
    lines.append(f"Next: {loading}" if for_kernels else f"Next: pip install {folder}")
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
    lines = [
        tabulate(rows, ["op", "state", "versions", "next"])
        if rows
        else "specs/ holds no op. Add one with `kernelmill new OP`."
    ]
    for name, version in ops[args.op].versions.items() if args.op else ():
        lines.append(f"{name}: {wording.verdict(version)}" + (f". {version.reason}" if version.reason else ""))
    data = {name: json.loads(op.model_dump_json()) | {"next": next_step(name, op)} for name, op in ops.items()}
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
    if not args.answer_within > 0:
        raise UsageError(f"--answer-within {args.answer_within:g}: give a number of seconds above 0")
    from kernelmill.mcp.server import serve

    os.chdir(args.directory)
    demand_workspace()
    serve(args.config, args.context_budget, args.answer_within)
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
    "capture": _capture,
    "check": check,
    "gate": _gate,
    "run": _run,
    "diff": _diff,
    "export": _export,
    "status": _status,
    "explain": _explain,
    "doctor": _doctor,
    "mcp": _mcp,
    "prune": _prune,
}
