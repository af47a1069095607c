"""Joins what each version was compiled for with its verdicts on every device of the workspace."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from kernelmill.errors import KernelmillError
from kernelmill.records.summary import Summary, VersionSummary
from kernelmill.records.targets import Build
from kernelmill.report.gather import OpResults
from kernelmill.workspace.layout import Layout


@dataclass(frozen=True)
class Row:
    op: str
    version: str
    verdicts: dict[str, str]  # by device
    builds: dict[str, Build]  # by target


def other_summaries(layout: Layout) -> list[Path]:
    return sorted(set(layout.reports.parent.glob(f"*/{layout.summary_json.name}")) - {layout.summary_json})


def portability(layout: Layout, summary: Summary, results_by_op: Mapping[str, OpResults]) -> list[Row]:
    devices: dict[str, Summary | None] = {summary.device: summary}
    for path in other_summaries(layout):
        try:
            devices[path.parent.name] = Summary.read(path)
        except (KernelmillError, OSError):
            devices[path.parent.name] = None
    return [
        Row(
            op,
            name,
            {device: _verdict(found, op, name, version.summary) for device, found in devices.items()},
            version.targets.builds if version.targets else {},
        )
        for op, results in results_by_op.items()
        for name, version in results.versions.items()
    ]


def _verdict(summary: Summary | None, op: str, version: str, here: VersionSummary) -> str:
    if not summary:
        return "unreadable"
    there = summary.ops[op].versions.get(version) if op in summary.ops else None
    if not (there and there.verdict):
        return "-"
    if not (there.sha256 and here.sha256):
        return f"{there.verdict}, perhaps as another file"
    if there.sha256 != here.sha256:
        return "changed since"
    return there.verdict + (", best" if summary.ops[op].best == version and summary.ops[op].basis == "time" else "")
