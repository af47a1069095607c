"""What the reference returns for some inputs, without the values, and the least work that it takes."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch

from kernelmill.execution.worker.messages import Container
from kernelmill.verify.oracle import constants
from kernelmill.verify.oracle.operators import SCATTERS


@dataclass(frozen=True)
class Outline:
    container: Container
    outputs: list[torch.Tensor]
    mutated: list[torch.Tensor]
    flops: int
    least_bytes: int  # each input read once and each output written once
    asked: constants.Asked  # the dtypes whose limits it has used
    operators: set[str]  # the names of those that it has called
    gradients: Sequence[str] = ()  # the inputs whose gradients are the last of the outputs
    backward_bytes: int = 0  # the backward pass's part of `least_bytes`

    @property
    def names(self) -> list[str | None]:
        """Of the outputs, for a failure. An op's only one needs none."""
        count = len(self.outputs) - len(self.gradients)
        own = [f"output {at + 1}" if count > 1 else "output" if self.gradients else None for at in range(count)]
        return [*own, *(f"gradient of {name}" for name in self.gradients)]

    @property
    def tensors(self) -> list[torch.Tensor]:
        return self.outputs + self.mutated

    @property
    def writes_may_collide(self) -> bool:
        return bool(self.operators & SCATTERS)
