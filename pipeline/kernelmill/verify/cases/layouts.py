"""The ways in which an input can lie in memory."""

import math
from dataclasses import dataclass

from kernelmill.spec.binding import BATCH
from kernelmill.spec.inputs import Order, TensorInput
from kernelmill.spec.model import Spec

DENSE = "dense"


@dataclass(frozen=True)
class Placement:
    strides: list[int]
    offset: int
    extent: int  # of the storage, in elements


def layouts_of(spec: Spec, name: str) -> list[str]:
    tensor = spec.tensors[name]
    if tensor.layout != "any":
        return [DENSE]
    layouts = [DENSE, "offset", "strided"]
    if len(tensor.shape) > 1:
        layouts += ["transposed", "sliced"]
    # Repeating one value along the last axis would break a row of probabilities or logits.
    if name not in spec.mutates and (
        len(tensor.shape) - (BATCH in tensor.shape) > 1 or tensor.values in ("real", "positive")
    ):
        layouts.append("broadcast")
    return layouts


def place(tensor: TensorInput, shape: list[int], layout: str) -> Placement:
    order = tensor.layout.order if isinstance(tensor.layout, Order) else list(range(len(shape)))
    room, offset = list(shape), 0
    if layout == "offset":
        offset = 1  # so it is not aligned either
    elif layout == "transposed":
        order = order[::-1]
    elif shape and layout == "sliced":
        room[-1], offset = shape[-1] + 16, 8
    elif shape and layout == "strided":
        room[-1] *= 2
    elif shape and layout == "broadcast":
        room[0] = min(shape[0], 1)

    strides, stride = [0] * len(shape), 1
    for dimension in reversed(order):
        strides[dimension] = stride
        stride *= max(room[dimension], 1)
    if shape and layout == "strided":
        strides[-1] = 2
    elif shape and layout == "broadcast":
        strides[0] = 0
    reach = sum((size - 1) * step for size, step in zip(shape, strides, strict=True)) + 1
    return Placement(strides, offset, offset + (reach if math.prod(shape) else 0))
