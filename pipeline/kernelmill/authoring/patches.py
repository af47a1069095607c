"""Applies a unified diff by its lines' content, since an agent's line numbers are often wrong."""

import re

from kernelmill.errors import UsageError


def patched(source: str, patch: str) -> str:
    lines = source.splitlines()
    _, *parts = re.split(r"^@@(.*)\n", "\n".join(patch.splitlines()).rstrip("\n") + "\n", flags=re.MULTILINE)
    if not parts:
        raise UsageError("the patch has no hunk: give a unified diff, in which each hunk begins with a line of @@")
    shift = 0
    for number, (head, hunk) in enumerate(zip(parts[::2], parts[1::2], strict=True), 1):
        marked = [line or " " for line in hunk.splitlines() if not line.startswith(("\\", "```"))]
        if odd := [line for line in marked if line[0] not in " +-"]:
            raise UsageError(f"hunk {number} of the patch has a line that begins with no space, + or -: {odd[0]!r:.80}")
        old, new = ([line[1:] for line in marked if line[0] in marks] for marks in (" -", " +"))
        stripped, wanted = [line.rstrip() for line in lines], [line.rstrip() for line in old]
        places = [at for at in range(len(lines) + 1) if stripped[at : at + len(old)] == wanted]
        stated = int(found[1]) - bool(old) + shift if (found := re.match(r" -(\d+)", head)) else None
        places = [stated] if stated is not None and stated in places else places
        if len(places) != 1:
            cause = f"fits in {len(places)} places: add lines of context" if places else "fits nowhere in the file"
            raise UsageError(f"hunk {number} of the patch {cause}. Nothing was saved")
        lines[places[0] : places[0] + len(old)] = new
        shift += len(new) - len(old)
    return "\n".join(lines) + "\n"
