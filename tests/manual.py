"""The manual's pages and the examples in them."""

import re
import subprocess

from support import CHECKOUT

PAGES = [CHECKOUT / "README.md", *sorted(CHECKOUT.glob("docs/**/*.md")), *sorted(CHECKOUT.glob("knowledge/*.md"))]
FENCED = re.compile(r"^```(\w*)\n(.*?)^```", re.MULTILINE | re.DOTALL)


def examples(page, language):
    return [text for marked, text in FENCED.findall((CHECKOUT / page).read_text()) if marked == language]


def follow(page, folder, variables):
    """Does what the page shows, and yields each command with the lines shown under it and with its outcome.

    A block that begins with a file's name in a comment is saved under it. A console block holds commands after `$ `.
    """
    for language, text in FENCED.findall((CHECKOUT / page).read_text()):
        if named := re.match(r"# (\S+\.\w+)\n", text):
            (folder / named[1]).write_text(text[named.end() :])
        for step in re.split(r"^\$ ", text, flags=re.MULTILINE)[1:] if language == "console" else ():
            command, *shown = step.splitlines()
            if command.startswith("cd "):
                folder /= command.removeprefix("cd ")
                continue
            options = {"cwd": folder, "env": variables, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
            yield command, shown, subprocess.run(["bash", "-c", command], text=True, timeout=900, **options)


def pattern_of(line):
    """Figures may differ, as may the widths of columns. `...` stands for anything."""
    parts = [re.escape(word) for word in re.sub(r"-?\d[\d.]*\d(e-?\d+)?|-?\d", "\0", line).split()]
    return r"\s+".join(parts).replace("\0", r"[-\d.e]+").replace(r"\.\.\.", ".*")
