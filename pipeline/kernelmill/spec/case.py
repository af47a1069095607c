"""One set of arguments for an op, described fully enough to be made again."""

from pydantic import JsonValue

from kernelmill.model import Model
from kernelmill.spec.binding import BATCH
from kernelmill.spec.inputs import DType

ABSENT = "absent"  # among a case's ranges: an optional input is None


class Case(Model):
    axes: dict[str, int]
    dtype: DType
    scalars: dict[str, JsonValue] = {}  # the arguments that vary between cases
    batch: list[int] = []  # what "..." stands for
    ranges: dict[str, str] = {}  # by input; left out: "unit"
    layouts: dict[str, str] = {}  # by input; left out: "dense"
    seed: int = 0

    @property
    def sizes(self) -> dict[str, JsonValue]:
        """Axes, batch dimensions and scalar choices, as a workload names them."""
        batch: dict[str, JsonValue] = {BATCH: list(self.batch)} if self.batch else {}
        return {**batch, **self.axes, **self.scalars}
