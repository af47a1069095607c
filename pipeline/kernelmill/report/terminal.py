"""What a run ends with."""

from collections.abc import Collection

from tabulate import tabulate

from kernelmill.records.night import Night
from kernelmill.records.summary import Summary
from kernelmill.report import wording
from kernelmill.spec.model import BUILT_IN_BASELINES
from kernelmill.workspace.layout import Layout


def closing_table(whole: Summary, ops: Collection[str]) -> str:
    """Of the ops of the run."""
    summary = whole.model_copy(update={"ops": {name: op for name, op in whole.ops.items() if name in ops}})
    peers = BUILT_IN_BASELINES if summary.is_timed else ()
    rows = [
        [
            name,
            op.state,
            wording.best(op),
            *(wording.factor(op.speedups.get(peer)) for peer in peers),
            wording.verdicts(op),
        ]
        for own, whole in summary.ops.items()
        for name, op in ((own, whole), ("  with backward", whole.with_backward))
        if op
    ]
    headers = ["op", "state", "best", *(f"vs {peer}" for peer in peers), "versions"]
    lines = [tabulate(rows, headers, disable_numparse=True) if rows else "specs/ holds no op."]
    if summary.error:
        lines.append(summary.error)
    lines += [op.error or f"{name}: {op.missing}" for name, op in summary.ops.items() if op.error or op.missing]
    lines += [
        f"{name}{passes}: {wording.unranked(op)}"
        for name, whole in summary.ops.items()
        for passes, op in (("", whole), (", with backward", whole.with_backward))
        if op and op.unranked
    ]
    if summary.platform and summary.platform.kind == "interpreter":
        lines.append("No GPU: Triton's interpreter judged small cases. Each best is provisional, by counted traffic.")
    if summary.without_cupti:
        lines.append(f"Timed with CUDA events, not CUPTI: {summary.without_cupti}")
    if noisy := [name for name, op in summary.ops.items() if op.has_doubts]:
        lines.append(f"Some times of {', '.join(noisy)} are noisy: see the logs.")
    return "\n".join([*lines, f"Summary: {Layout(summary.device).summary_md}"])


def night_in_words(night: Night, layout: Layout) -> str:
    lines = [f"Failed: {line}" for failure in night.failures for line in failure.splitlines()]
    for kind, heading in wording.HEADINGS.items():
        lines += [f"{heading}: {wording.change(op, change)}" for op, change in wording.changes_of(night, kind)]
    return "\n".join([*(lines or ["Nothing has changed."]), f"Nightly report: {layout.nightly_md}"])
