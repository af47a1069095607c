"""What the page opens with, and the means that its tables are sorted by."""

from dataclasses import dataclass

from kernelmill.benchmark.ranking import weighted_mean
from kernelmill.records.summary import OpSummary, Summary

LEVEL = 0.02  # a speed-up this near to 1 may fall on the other side in the next run


@dataclass(frozen=True)
class Overview:
    """Ops with their speed-ups over their fastest baselines, the highest first; and the rejected versions."""

    faster: list[tuple[str, float]]
    level: list[tuple[str, float]]
    slower: list[tuple[str, float]]
    rejected: list[tuple[str, str]]


def overview_of(summary: Summary) -> Overview:
    ratios = [(name, min(op.speedups.values())) for name, op in summary.ops.items() if op.best and op.speedups]
    ratios.sort(key=lambda entry: -entry[1])
    return Overview(
        faster=[entry for entry in ratios if entry[1] > 1 + LEVEL],
        level=[entry for entry in ratios if 1 - LEVEL <= entry[1] <= 1 + LEVEL],
        slower=[entry for entry in ratios if entry[1] < 1 - LEVEL],
        rejected=[
            (name, version_name)
            for name, op in summary.ops.items()
            for version_name, version in op.versions.items()
            if version.verdict not in (None, "passed", "unsupported")
        ],
    )


@dataclass(frozen=True)
class Standing:
    """Of an op's best version, as weighted geometric means."""

    of_floor: float | None
    traffic: float | None


def standing_of(op: OpSummary) -> Standing:
    best, weights = op.best or "", [entry.weight for entry in op.workloads]
    of_floor, traffic = {}, {}
    for at, entry in enumerate(op.workloads):
        if entry.floor_us and (us := entry.versions_us.get(best)):
            of_floor[at] = entry.floor_us / us
        if ratio := entry.versions_traffic.get(best):
            traffic[at] = ratio
    return Standing(*(weighted_mean(figures, weights) if figures else None for figures in (of_floor, traffic)))
