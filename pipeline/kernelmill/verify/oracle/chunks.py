"""Cuts a large case along a batch axis, so that its float64 oracle never exists whole."""

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch

from kernelmill.errors import SpecError
from kernelmill.execution.worker.backward import RECIPE, forward_only, upstream_name
from kernelmill.spec.case import Case
from kernelmill.spec.loader import spec_path
from kernelmill.spec.model import Spec
from kernelmill.verify.cases.sizes import resized
from kernelmill.verify.oracle.outline import Outline
from kernelmill.verify.oracle.reference import Inputs, Reference

CHUNK_ELEMENTS = 2**24
_CHUNKS_IN_MEMORY = 32
_BACKWARD_SHARE = 4  # autograd keeps what a forward pass alone would free


@dataclass(frozen=True)
class Chunk:
    inputs: Inputs
    start: int | None  # along the batch axis; None for the whole case
    length: int = 0

    def origin_in(self, whole: torch.Tensor, part: torch.Tensor, spec: Spec) -> list[int]:
        """Where this chunk's part of an output begins."""
        shorter = [size != full for size, full in zip(part.shape, whole.shape, strict=False)]
        cut = [size for size, is_shorter in zip(part.shape, shorter, strict=False) if is_shorter]
        origin = [(self.start or 0) * is_shorter for is_shorter in shorter]
        # A piece of an image can keep its length under a filter while the whole image does not.
        overhangs = any(at + size > full for at, size, full in zip(origin, part.shape, whole.shape, strict=False))
        if part.ndim != whole.ndim or overhangs or cut != ([] if self.start is None else [self.length]):
            cause = "the oracle's shape differs" if self.start is None else "an output does not keep the batch axis"
            raise SpecError(f"{spec_path(spec.op)}: {cause}: {list(part.shape)} for {list(whole.shape)}")
        return origin


def region(whole: torch.Tensor, origin: list[int], part: torch.Tensor) -> torch.Tensor:
    return whole[tuple(slice(at, at + size) for at, size in zip(origin, part.shape, strict=True))]


def chunks(
    reference: Reference, batch_axes: Sequence[str], case: Case, inputs: Inputs, outline: Outline, room: float = 0
) -> Iterator[Chunk]:
    """An axis that a trained input lacks is not cut, since that gradient is a sum along it.

    `room` is the most elements that the device could judge at once. In small chunks a large GPU waits for the host.
    """
    spec = reference.spec
    axes = [axis for axis in batch_axes if all(axis in spec.tensors[name].names for name in outline.gradients)]
    axis = max((axis for axis in axes if _can_cut(spec, axis)), key=case.axes.__getitem__, default=None)
    cut = [inputs[name] for name, given in spec.tensors.items() if axis in given.names and inputs[name] is not None]
    most = max(CHUNK_ELEMENTS // (_BACKWARD_SHARE if outline.gradients else 1), room / _CHUNKS_IN_MEMORY)
    pieces = math.ceil(max(tensor.numel() for tensor in (*outline.tensors, *cut)) / most)
    return _cut(reference, axis, case, inputs, pieces) if axis and pieces > 1 else iter([Chunk(inputs, None)])


def usable_batch_axes(spec: Spec, separable: list[str]) -> list[str]:
    return [axis for axis in spec.batch_axes if _can_cut(spec, axis)] or separable


def separable_axes(reference: Reference, small: Case) -> list[str]:
    """The axes along which the oracle of two pieces is the two pieces of the oracle: the op mixes nothing there."""
    spec = reference.spec
    if reference.has_check:
        return []
    found = []
    for axis, limits in spec.limits.items():
        case = resized(small, {axis: max(small.axes[axis], 7 * limits.multiple_of)})
        if _can_cut(spec, axis) and not spec.objection(case) and _separates(reference, axis, case):
            found.append(axis)
    return found


def _separates(reference: Reference, axis: str, case: Case) -> bool:
    try:
        inputs = reference.inputs(case)
        wholes = reference.oracle(inputs)
        return all(
            torch.allclose(region(whole, chunk.origin_in(whole, part, reference.spec), part), part, 1e-12, 1e-12, True)
            for chunk in _cut(reference, axis, case, inputs, 2)
            for whole, part in zip(wholes, reference.oracle(chunk.inputs), strict=True)
        )
    except SpecError:
        return False


def _can_cut(spec: Spec, axis: str) -> bool:
    """Whether every input that has the axis has it once, by its plain name, and not as a bound of its values."""
    return all(
        tensor.names.count(axis) == 1 and axis in tensor.shape
        for tensor in spec.tensors.values()
        if axis in tensor.names
    )


def _cut(reference: Reference, axis: str, case: Case, inputs: Inputs, pieces: int) -> Iterator[Chunk]:
    spec = reference.spec
    size, unit = case.axes[axis], spec.limits[axis].multiple_of
    step = math.ceil(size / pieces / unit) * unit
    if step >= size:
        yield Chunk(inputs, None)
        return
    for start in range(0, size, step):
        length = min(step, size - start)
        parts = {
            name: _aligned(inputs[name].narrow(tensor.shape.index(axis) - len(tensor.shape), start, length))
            for name, tensor in spec.tensors.items()
            if axis in tensor.names and inputs[name] is not None
        }
        if recipe := inputs.get(RECIPE):
            forms = reference.differentiable(forward_only(inputs | parts), recipe["trained"])
            for name, at in zip(map(upstream_name, itertools.count()), recipe["used"], strict=False):
                origin = Chunk(inputs, start, length).origin_in(inputs[name], forms[at], spec)
                parts[name] = region(inputs[name], origin, forms[at])
        yield Chunk(inputs | parts, start, length)


def _aligned(part: torch.Tensor) -> torch.Tensor:
    """As the whole was: cuBLAS refuses the scales of a float8 matmul otherwise."""
    return part.clone() if part.data_ptr() % 16 else part
