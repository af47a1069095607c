"""The `kernelmill` command."""

import importlib.metadata
import json
import sys
from collections.abc import Sequence

from kernelmill.cli.commands import COMMANDS
from kernelmill.cli.outcome import FAILED, REFUSED, show
from kernelmill.cli.parser import make_parser
from kernelmill.errors import KernelmillError, UsageError


def main(arguments: Sequence[str] | None = None) -> int:
    parser = make_parser()
    args, rest = parser.parse_known_args(arguments)
    if rest and args.command not in ("run", "gate"):
        parser.error(f"unrecognized arguments: {' '.join(rest)}")
    if args.version:
        print(importlib.metadata.version("kernelmill"))
        return 0
    if not args.command:
        parser.error(f"give a command: {', '.join(COMMANDS)}")
    args.flags = rest
    try:
        outcome = COMMANDS[args.command](args)
    except KeyboardInterrupt:
        return 130
    except (KernelmillError, OSError) as error:
        print(f"kernelmill: {error}", file=sys.stderr)
        if args.json:
            print(json.dumps({"error": str(error)}))
        return FAILED if args.command == "check" and not isinstance(error, UsageError | OSError) else REFUSED
    show(json.dumps(outcome.data, indent=1) if args.json else outcome.text.rstrip("\n"))
    return outcome.status
