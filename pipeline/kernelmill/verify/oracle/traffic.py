"""The least bytes that a call has to move, where it indexes its inputs or changes them in place."""

import torch

from kernelmill.errors import SpecError
from kernelmill.execution.worker.backward import forward_only
from kernelmill.verify.oracle.outline import Outline
from kernelmill.verify.oracle.reference import Inputs, Reference, tensors_of
from kernelmill.verify.oracle.tape import Tape

_INDICES = (torch.int32, torch.int64)


def least_bytes(reference: Reference, inputs: Inputs, outline: Outline) -> int:
    """One read of each element that a result depends on, and one write of each that is new or changed.

    It runs the reference once more, unless the outline's figure stands.
    """
    spec, inputs = reference.spec, forward_only(inputs)
    tensors = tensors_of(inputs)
    if spec.bytes is None and (spec.mutates or any(tensor.dtype in _INDICES for tensor in tensors.values())):
        try:
            return _touched_bytes(reference, inputs, tensors) + outline.backward_bytes
        except (SpecError, RuntimeError) as error:  # the reference has just run, so this is no fault of the spec's
            print(f"the floor counts whole tensors, since the reference could not be followed: {error}")
    return outline.least_bytes


def _touched_bytes(reference: Reference, inputs: Inputs, tensors: dict[str, torch.Tensor]) -> int:
    spec, tape = reference.spec, Tape()
    given = {name: tape.region(tensor).buffer for name, tensor in tensors.items()}
    for name, buffer in given.items():
        buffer.is_data = tensors[name].dtype not in (*_INDICES, torch.bool)
    with tape:
        results = list(map(tape.region, reference.returned(inputs)))
    count = len(results) - len(spec.mutates)
    changed = [region.buffer for region in results[count:]]
    new = [region for region in results[:count] if region.buffer not in changed]

    for region in new:
        region.mark()
    for step in tape.steps:
        step.mark_writes_to(changed)
    written = sum(region.nbytes for region in new) + sum(buffer.marked_bytes() for buffer in changed)
    tape.trace_back()
    # An input with no mark may have been read in a way that is no operator, such as `tolist`.
    read = [
        given[name].marked_bytes() or tensor.nbytes * (name not in spec.mutates) for name, tensor in tensors.items()
    ]
    return written + sum(read)
