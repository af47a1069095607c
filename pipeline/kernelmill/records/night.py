"""The history: what a nightly run found for each op, and for the night as a whole."""

from typing import Literal

from pydantic import PositiveFloat

from kernelmill.model import Model
from kernelmill.records.base import Record
from kernelmill.records.environment import Platform
from kernelmill.records.measurement import Timer
from kernelmill.records.op import Basis
from kernelmill.records.version import Verdict

Circumstances = dict[str, str]  # kernel, spec, driver, torch, Triton and the like


class Figure(Model):
    """A median with its confidence interval: microseconds, or without a GPU the traffic over the least possible."""

    value: PositiveFloat
    low: PositiveFloat
    high: PositiveFloat
    card: str | None = None
    eager: PositiveFloat | None = None  # eager torch's time on that GPU that night
    timer: Timer = "cupti"
    busy: bool = False  # another program was on the GPU
    throttled: bool = False


class Mark(Model):
    """What later nights are held against. It moves only for a change that counts, so small ones add up."""

    night: str
    figure: Figure
    circumstances: Circumstances


class VersionNight(Model):
    verdict: Verdict
    reason: str | None = None
    seed: int | None = None
    circumstances: Circumstances
    figures: dict[str, Figure] = {}  # by workload, in words
    marks: dict[str, list[Mark]] = {}  # the oldest, then one for each of the latest other GPUs


class Change(Model):
    kind: Literal["wrong", "slower", "winner", "faster", "mended", "rejected"]
    version: str | None
    what: str
    since: str | None = None  # the night that it is compared with
    causes: list[str] = []  # the circumstances that differ from that night's

    @property
    def is_regression(self) -> bool:
        return self.kind in ("wrong", "slower")


class OpNight(Record):
    night: str
    op: str
    basis: Basis
    winner: str | None  # yesterday's, unless another is clearly better
    versions: dict[str, VersionNight]
    changes: list[Change] = []


class Night(Record):
    name: str  # when it began
    platform: Platform | None
    threshold_percent: float
    ops: list[str]  # those that were finished
    changes: dict[str, list[Change]]  # by op
    failures: list[str]

    @property
    def exit_status(self) -> int:
        regressed = any(change.is_regression for changes in self.changes.values() for change in changes)
        return (3 if regressed else 0) + (1 if self.failures else 0)
