"""Takes the machine's own paths out of messages, since the page is passed around."""

import os
import re
import sys
from collections.abc import Callable

from kernelmill.bundle import PACKAGE

_FOLDERS = re.compile(r"""(?:file://|(?<![\w.…/<)\]*]))/(?:[^\s/'"<>,:;()]+/)+""")


def path_remover() -> Callable[[str], str]:
    """A path in the workspace becomes relative. Any other absolute one keeps its last name alone."""
    workspace = os.path.realpath(".")
    # By name as well, since they may hold spaces or stand alone.
    roots = {workspace, str(PACKAGE), sys.prefix, os.environ.get("HOME", "/")} - {"/", ""}
    names = "|".join(map(re.escape, sorted(roots, key=len, reverse=True)))
    known = re.compile(rf"(?<![\w.<])({names})(?:(/)|(?![\w.-]))")

    def replacement(found: re.Match[str]) -> str:
        if found[1] == workspace:
            return "" if found[2] else "."
        return "/_/" if found[2] else "…"  # a stand-in, for the second pass to shorten

    return lambda text: _FOLDERS.sub("…/", known.sub(replacement, text)) if "/" in text else text
