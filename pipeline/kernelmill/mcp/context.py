"""An estimate of how much of the agent's context the calls have taken, and a hand-over for when that is most of it."""

import itertools
import math
from pathlib import Path

from kernelmill.benchmark.phrases import micros
from kernelmill.files import write_atomically
from kernelmill.records.summary import OpSummary
from kernelmill.report import wording
from kernelmill.spec.loader import SPECS

HAND_OVER = Path("docs", "summarization.md")
FULL = 0.7

_TITLE = "# Where the work stands"
_CHARACTERS_PER_TOKEN = 3.5  # code is denser than prose


class Usage:
    """Since the server started, which is usually when the conversation did."""

    def __init__(self, budget: int) -> None:
        self.budget, self._characters, self._has_warned = budget, 0, False
        self._has_handed_over = False

    @property
    def tokens(self) -> int:
        return math.ceil(self._characters / _CHARACTERS_PER_TOKEN)

    @property
    def share(self) -> float:
        return self.tokens / self.budget

    def add(self, *texts: str) -> None:
        self._characters += sum(map(len, texts))

    def begin_again(self) -> None:
        """After a hand-over: some clients keep one server for all their conversations."""
        if self._has_handed_over:
            self._characters, self._has_warned, self._has_handed_over = 0, False, False

    def warning(self) -> str:
        """Given once."""
        if self.share <= FULL or self._has_warned:
            return ""
        self._has_warned = True
        return f"\nThese calls have used over {FULL:.0%} of the context budget: call check_context_usage."

    def hand_over(self, standing: str, name: str | None, op: OpSummary | None, signature: str | None) -> Path:
        """Replaces an earlier hand-over, and no other file."""
        self._has_warned = self._has_handed_over = True
        lines = [_TITLE, "", standing, ""]
        if name and op:
            lines += [
                f"The op is `{name}`, in `{SPECS / name}/`." + (f" A version defines `{signature}`." * bool(signature))
            ]
            lines += [f"The best is {wording.best(op)}." if op.best else f"Not finished: {op.error or op.missing}.", ""]
            for version, entry in op.versions.items():
                times = [micros(w.versions_us[version]) for w in op.workloads if version in w.versions_us]
                facts = [entry.note, entry.reason, *entry.hints, times and f"Times in us: {', '.join(times)}"]
                facts.append(f"Findings: {wording.kinds(entry.findings)}" if entry.findings else None)
                told = " ".join(f"{str(fact).removesuffix('.')}." for fact in facts if fact)
                lines.append(f"- `{version}.py`: {wording.verdict(entry)}. {told}".strip())
            lines.append("")
        lines.append(
            "To carry on in a new conversation, call `get_overview` and `get_current_status`. No work is lost."
        )
        paths = (HAND_OVER.with_stem(HAND_OVER.stem + f"-{number}" * (number > 1)) for number in itertools.count(1))
        path = next(path for path in paths if not path.exists() or path.read_bytes().startswith(_TITLE.encode()))
        write_atomically(path, "\n".join(lines) + "\n")
        return path
