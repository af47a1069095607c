"""The ways in which an input can lie in memory."""

import math
from dataclasses import dataclass

from kernelmill.spec.binding import BATCH
from kernelmill.spec.inputs import Index, Order, TensorInput
from kernelmill.spec.model import Spec

DENSE = "dense"
_GAP = "sliced in dimension "  # counted from the last, as -2

ANY_TENSOR = TensorInput(shape=[])
# "expanded" has one value, as from y.sum(); "constant along rows" is from y.sum(-1), and "sliced" from a torch.cat.
UPSTREAM_LAYOUTS = [
    "expanded", "transposed", "strided", "constant along rows", "broadcast", "sliced", "offset", "permuted"
]  # fmt: skip


@dataclass(frozen=True)
class Placement:
    strides: list[int]
    offset: int
    extent: int  # of the storage, in elements


def wherever_allowed(spec: Spec, layout: str) -> dict[str, str]:
    """A case's layouts, in which every input that takes this one has it."""
    return {name: layout for name in spec.tensors if layout in layouts_of(spec, name)}


def layouts_of(spec: Spec, name: str) -> list[str]:
    tensor = spec.tensors[name]
    dimensions = len(tensor.shape) - (BATCH in tensor.shape)
    if tensor.layout not in ("any", "rows"):
        return [DENSE]
    layouts = [DENSE, "offset", *["sliced"] * (len(tensor.shape) > 1)]
    layouts += [f"{_GAP}{-back}" for back in range(2, len(tensor.shape))] + ["permuted"] * (len(tensor.shape) > 2)
    if tensor.layout == "rows":
        return layouts + ["padded"] * (len(tensor.shape) > 1)
    layouts += ["strided", *["transposed"] * (len(tensor.shape) > 1)]
    # Repeating one value along the last axis would break a row of probabilities or logits.
    is_unique = isinstance(tensor.values, Index) and tensor.values.unique
    if name not in spec.mutates and not is_unique and (dimensions > 1 or tensor.values in ("real", "positive")):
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
    elif shape and layout == "padded":  # so its rows are not aligned
        room[-1] += 3
    elif layout.startswith(_GAP) and (dimension := int(layout.removeprefix(_GAP))) >= -len(shape):
        room[dimension] += 2
        offset = math.prod(shape[dimension + 1 :])
    elif layout == "permuted":
        order = order[-2::-1] + order[-1:]
    elif shape and layout == "strided":
        room[-1] *= 2
    elif shape and layout == "broadcast":
        room[0] = min(shape[0], 1)
    elif shape and layout == "constant along rows":
        room[-1] = 1

    strides, stride = [0] * len(shape), 1
    for dimension in reversed(order):
        strides[dimension] = stride
        stride *= max(room[dimension], 1)
    if shape and layout == "strided":
        strides[-1] = 2
    elif shape and layout == "broadcast":
        strides[0] = 0
    elif shape and layout == "constant along rows":
        strides[-1] = 0
    elif layout == "expanded":
        strides = [0] * len(shape)
    reach = sum((size - 1) * step for size, step in zip(shape, strides, strict=True)) + 1
    return Placement(strides, offset, offset + (reach if math.prod(shape) else 0))
