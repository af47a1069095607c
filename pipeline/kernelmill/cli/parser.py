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
            added.add_argument(
                "--config", nargs="+", default=[], metavar="NAME=VALUE", help="settings, as for `kernelmill run`"
            )
        return added

    init = command("init", "create a workspace with one example op")
    init.add_argument("directory", type=Path, help="the folder for the workspace")
    init.add_argument("--slurm", action="store_true", help="add profiles/slurm/ to a new or existing workspace")

    new = command("new", "write an op's spec and a first kernel")
    new.add_argument("op", help="a known op such as rms_norm, a torch function, or any name if you give --reference")
    new.add_argument(
        "--reference",
        metavar="NAME|FILE",
        help="the function to match: a dotted name, or a .py file that defines `reference`",
    )
    new.add_argument(
        "--inputs",
        metavar="CODE",
        help="example inputs, such as 'args = [torch.randn(4096, 1024)]'; may also set kwargs",
    )
    new.add_argument("--gradients", action="store_true", help="judge the gradients too, and write a backward pass")

    importing = command("import", "turn a KernelBench problem into a spec, and its solution into a kernel file")
    importing.add_argument("problem", type=Path, help="the file that defines Model, get_inputs and get_init_inputs")
    importing.add_argument(
        "solution", type=Path, nargs="?", help="the file that defines ModelNew, if the problem's file does not"
    )
    importing.add_argument("--op", help="the op's name (default: from the problem's file name)")
    importing.add_argument(
        "--eval", action="store_true", help="put the model in eval mode (KernelBench uses training mode)"
    )

    command(
        "capture",
        "run a script, show its most costly ops, and add them to the workspace with the shapes that it uses",
        settings=True,
        usage="kernelmill capture [--json] [--config NAME=VALUE ...] -- COMMAND",
    ).add_argument("script", nargs="*", metavar="COMMAND", help="for example: python train.py --steps 3")

    check = command("check", "judge and time one kernel; exits with 3 if it does not pass", settings=True)
    check.add_argument(
        "file", type=Path, help="a kernel file, or specs/OP/NAME for a version that the spec gives as an `entry`"
    )
    check.add_argument("--quick", action="store_true", help="try small cases only; this never records a pass")
    check.add_argument(
        "--watch", action="store_true", help="check again whenever the kernel, its spec or a helper is saved"
    )
    check.add_argument("--force", action="store_true", help="judge the kernel again, even if it already has a verdict")
    check.add_argument("--op", help="the op of a file outside specs/; the file is copied there as its next version")

    run = command(
        "run",
        "judge and time every new or changed kernel in this workspace",
        usage="kernelmill run [--nightly] [--docker IMAGE] [--json] [SNAKEMAKE FLAGS]",
        description="Judge and time every new or changed kernel, on all cores. "
        "Flags that are not listed here go to Snakemake, such as --config ops=softmax.",
        allow_abbrev=False,
    )
    run.add_argument("--docker", metavar="IMAGE", help="run everything in a Docker container of this image")
    run.add_argument(
        "--nightly",
        action="store_true",
        help="judge and time everything again, and compare with earlier nights; exits with 3 on a regression",
    )

    command(
        "gate",
        "for CI: do as `run`, and exit with 3 if any kernel is rejected or lacks a required backward pass",
        usage="kernelmill gate [--json] [SNAKEMAKE FLAGS]",
        allow_abbrev=False,
    )

    diff = command("diff", "show the times, compiler statistics and source of two versions side by side", settings=True)
    diff.add_argument("op", help="a folder in specs/")
    diff.add_argument("versions", nargs=2, metavar="VERSION", help="two of its versions, such as v1 v2")
    diff.add_argument(
        "--workload", type=int, default=1, metavar="N", help="show the kernels of this workload (default: 1)"
    )
    diff.add_argument("--ir", choices=["ttir", "ttgir", "ptx"], help="also show how their compiled code differs")

    export = command("export", "write the best kernels as an installable package of torch operators", settings=True)
    export.add_argument("directory", type=Path, help="the folder for the package")
    export.add_argument("--name", help="the package's name (default: the folder's name)")
    export.add_argument(
        "--format",
        choices=["pip", "kernels"],
        default="pip",
        help="the package's layout: for pip (the default), or for Hugging Face's `kernels` library",
    )
    export.add_argument("--unfinished", action="store_true", help="also export ops with fewer than three versions")

    command("status", "show each op's state and its next step", settings=True).add_argument(
        "op", nargs="?", help="show only this op, with its versions"
    )
    command("explain", "print a guide, a kernel template, or advice on an error, a finding or an op").add_argument(
        "topic", nargs="?", help="leave it out to list all topics"
    )
    command("doctor", "check the GPU, the driver, torch, Triton, the timer, the CUDA tools, Apptainer and Slurm")

    mcp = command("mcp", "run an MCP server for a coding agent, over standard input and output", settings=True)
    mcp.add_argument(
        "directory", type=Path, nargs="?", default=Path(), help="the workspace (default: the current folder)"
    )
    mcp.add_argument(
        "--context-budget",
        type=int,
        default=200_000,
        metavar="TOKENS",
        help="the size of the agent's context; it is warned at 70%% of this (default: 200000)",
    )
    mcp.add_argument(
        "--answer-within",
        type=float,
        default=45,
        metavar="SECONDS",
        help="after this long a call continues in the background, and get_result waits for it (default: 45)",
    )

    prune = command("prune", "delete out-of-date results; reports and the nightly history are kept")
    prune.add_argument(
        "--older-than", type=float, default=30, metavar="DAYS", help="delete only results older than this (default: 30)"
    )
    prune.add_argument("--dry-run", action="store_true", help="list what would be deleted, and delete nothing")
    return parser
