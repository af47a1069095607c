"""One set of arguments for an op, described fully enough to be made again."""

from typing import Literal

from pydantic import JsonValue

from kernelmill.model import Model
from kernelmill.spec.binding import BATCH
from kernelmill.spec.inputs import DType

ABSENT = "absent"  # among a case's ranges: an optional input is None

# How a backward pass comes about:
#   twice                  it is the second, under retain_graph
#   interleaved, nested    another forward call comes before it, and that one's backward pass after it or before it
#   resized                as nested, where the other call has other sizes and scalars
#   checkpoint, reentrant  under the two kinds of torch.utils.checkpoint
Scenario = Literal["plain", "twice", "interleaved", "nested", "resized", "checkpoint", "reentrant"]


class Backward(Model):
    """The upstream gradient's range and layout are among the case's."""

    frozen: list[str] = []  # of the spec's `gradients`
    unused: list[int] = []  # the outputs that the loss leaves out, counted from 0
    scenario: Scenario = "plain"


class Case(Model):
    axes: dict[str, int]
    dtype: DType
    scalars: dict[str, JsonValue] = {}  # the arguments that vary between cases
    batch: list[int] = []  # what "..." stands for
    ranges: dict[str, str] = {}  # by input; left out: "unit"
    layouts: dict[str, str] = {}  # by input; left out: "dense"
    seed: int = 0
    backward: Backward | None = None  # None: the forward pass alone, with no input that requires a gradient

    @property
    def sizes(self) -> dict[str, JsonValue]:
        """Axes, batch dimensions and scalar choices, as a workload names them."""
        batch: dict[str, JsonValue] = {BATCH: list(self.batch)} if self.batch else {}
        return {**batch, **self.axes, **self.scalars}
