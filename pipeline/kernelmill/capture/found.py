"""What the recorder has found in one process of a script."""

from typing import Literal

from pydantic import JsonValue

from kernelmill.model import Model


class Tensor(Model):
    shape: list[int]
    strides: list[int]
    dtype: str
    is_trained: bool


class Scalar(Model):
    value: JsonValue


class Cost(Model):
    """Of one ATen operator with one signature. All but `count` are for one call."""

    is_on_gpu: bool
    count: int
    bytes: int
    flops: int
    us: float | None


class Unit(Model):
    """The calls with one signature: of a known op, of a module apart from its ops and children, or of the rest."""

    name: str
    kind: Literal["op", "module", "other"]
    values: dict[str, Tensor | Scalar]  # an op's, by the names in its spec; otherwise the first tensors
    calls: int
    costs: tuple[list[Cost], list[Cost]]  # forward and backward
    least_bytes: tuple[int, int]  # of all calls, if each read its inputs and wrote its results once
    is_swapped: bool = False  # `apply` would put the op in here
    # Of a module:
    has_children: bool = False
    reference: str | None = None
    inputs: dict[str, Tensor] = {}  # of the reference
    why_no_reference: str | None = None

    @property
    def tensors(self) -> dict[str, Tensor]:
        return {name: value for name, value in self.values.items() if isinstance(value, Tensor)}


class Found(Model):
    units: list[Unit]
