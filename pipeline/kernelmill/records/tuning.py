"""What the search over a version's CONFIGS has found. A config is known by its place in that list, counted from 0."""

from pydantic import JsonValue

from kernelmill.failures import Rejection
from kernelmill.model import Model
from kernelmill.records.base import Record
from kernelmill.spec.inputs import DType

Config = dict[str, JsonValue]  # a value that JSON cannot hold is given by its repr

METHOD = 2  # goes up with a change to timing that can crown another config


class SkippedConfig(Model):
    """It wins no workload of that dtype."""

    config: int
    dtype: DType
    verdict: Rejection
    reason: str


class Winner(Model):
    """With the times of the comparison in which it beat the version's own default."""

    config: int
    us: float
    default_us: float


class Tuning(Model):
    configs: list[Config] = []
    winners: dict[int, Winner] = {}  # by workload, counted from 0; on the others the default stays
    heats_us: dict[int, dict[int, float]] = {}  # by workload, then by config: the median of a few calls
    skipped: list[SkippedConfig] = []
    backward: "Tuning | None" = None  # a search of its own, for both passes together

    @property
    def choices(self) -> dict[int, int]:
        return {workload: winner.config for workload, winner in self.winners.items()}


class SavedTuning(Record):
    """Spares a later run the search, as long as the first four fields hold."""

    kernel: str  # the file's SHA-256
    spec: str
    triton: str
    method: int = 1  # the METHOD of timing that chose the winners
    tuning: Tuning
