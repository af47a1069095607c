"""The means that the page's tables are sorted by."""

from dataclasses import dataclass

from kernelmill.benchmark.ranking import weighted_mean
from kernelmill.records.summary import OpSummary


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
