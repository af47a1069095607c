"""The commands' arguments."""

import argparse
from pathlib import Path
from typing import Any


def make_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="kernelmill", description="Judge, time and rank Triton kernels.")
    parser.add_argument("--version", action="store_true", help="print the version")
    commands = parser.add_subparsers(dest="command", metavar="COMMAND")

    def command(name: str, purpose: str, *, settings: bool = False, **more: Any) -> argparse.ArgumentParser:
        added = commands.add_parser(name, help=purpose, **{"description": purpose, **more})
        if name == "mcp":
            added.set_defaults(json=False)
        else:
            added.add_argument("--json", action="store_true", help="print the result as JSON")
        if settings:
            added.add_argument("--config", nargs="+", default=[], metavar="NAME=VALUE", help="as for `run`")
        return added

    init = command("init", "make a workspace with one example op")
    init.add_argument("directory", type=Path)
    init.add_argument("--slurm", action="store_true", help="add profiles/slurm/, to a new or an old workspace")

    new = command("new", "write an op's spec and a first kernel")
    new.add_argument("op", help="a known op such as rms_norm, a function of torch, or a name for --reference")
    new.add_argument("--reference", metavar="NAME|FILE", help="a dotted name, or a .py file that defines `reference`")
    new.add_argument("--inputs", metavar="CODE", help="an example: 'args = [torch.randn(4096, 1024)]'; may set kwargs")
    new.add_argument("--gradients", action="store_true", help="judge the gradients too, and write a backward pass")

    importing = command("import", "turn a KernelBench problem into a spec, and its solution into a version")
    importing.add_argument("problem", type=Path, help="defines Model, get_inputs and get_init_inputs")
    importing.add_argument("solution", type=Path, nargs="?", help="defines ModelNew, unless the problem's file does")
    importing.add_argument("--op", help="default: from the problem's file name")
    importing.add_argument("--eval", action="store_true", help="put the model in eval mode; KernelBench does not")

    command(
        "capture",
        "run a script, show which ops take its time, and add them to the workspace at its shapes",
        settings=True,
        usage="kernelmill capture [--json] [--config NAME=VALUE ...] -- COMMAND",
    ).add_argument("script", nargs="*", metavar="COMMAND", help="such as: python train.py --steps 3")

    check = command("check", "judge and time one kernel; exits with 3 if it does not pass", settings=True)
    check.add_argument("file", type=Path, help="a kernel file; or specs/OP/NAME, for a version that is an entry")
    check.add_argument("--quick", action="store_true", help="try small cases only; this never records a pass")
    check.add_argument("--watch", action="store_true", help="check it again whenever it, its spec or a helper is saved")
    check.add_argument("--force", action="store_true", help="judge it again even if it has a verdict")
    check.add_argument("--op", help="for a file outside specs/, which is copied there as the op's next version")

    run = command(
        "run",
        "run the pipeline in this workspace",
        usage="kernelmill run [--nightly] [--docker IMAGE] [--json] [SNAKEMAKE FLAGS]",
        description="Runs the pipeline on all cores. Every other flag goes to Snakemake, as in --config ops=softmax.",
        allow_abbrev=False,
    )
    run.add_argument("--docker", metavar="IMAGE", help="run it all in a Docker container of that image")
    run.add_argument(
        "--nightly",
        action="store_true",
        help="judge and time all again, and compare with the history; exits with 3 for a regression",
    )

    command(
        "gate",
        "for CI: run the pipeline, and exit with 3 if any version is rejected",
        usage="kernelmill gate [--json] [SNAKEMAKE FLAGS]",
        allow_abbrev=False,
    )

    diff = command("diff", "show two versions' times, facts and source side by side", settings=True)
    diff.add_argument("op")
    diff.add_argument("versions", nargs=2, metavar="VERSION")
    diff.add_argument("--workload", type=int, default=1, metavar="N", help="whose kernels to show; default: 1")
    diff.add_argument("--ir", choices=["ttir", "ttgir", "ptx"], help="also show how their compiled code differs")

    export = command("export", "write the winners as an installable package of torch operators", settings=True)
    export.add_argument("directory", type=Path)
    export.add_argument("--name", help="the package's; default: the folder's")
    export.add_argument(
        "--format", choices=["pip", "kernels"], default="pip", help="kernels: for Hugging Face's package of that name"
    )
    export.add_argument("--unfinished", action="store_true", help="also take ops with fewer than three versions")

    command("status", "show each op's state and its next step", settings=True).add_argument(
        "op", nargs="?", help="show this one alone, with its versions"
    )
    command("explain", "print a page, a template, or an entry on an error or an op").add_argument(
        "topic", nargs="?", help="left out: list them"
    )
    command("doctor", "check the GPU, the driver, torch, Triton, the timer, Apptainer and Slurm")

    mcp = command("mcp", "serve the workspace to an agent, over standard input and output", settings=True)
    mcp.add_argument("directory", type=Path, nargs="?", default=Path(), help="the workspace; default: here")
    mcp.add_argument("--context-budget", type=int, default=200_000, metavar="TOKENS", help="default: 200000")
    mcp.add_argument(
        "--answer-within",
        type=float,
        default=45,
        metavar="SECONDS",
        help="a longer call goes on, and get_result fetches it; default: 45",
    )

    prune = command("prune", "delete results that nothing refers to; reports and history stay")
    prune.add_argument("--older-than", type=float, default=30, metavar="DAYS", help="default: 30")
    prune.add_argument("--dry-run", action="store_true", help="only list them")
    return parser
