"""The memory that judge and worker share: inputs between guard bands, and room for the results."""

import itertools
import math
from dataclasses import dataclass, replace

import torch

from kernelmill.errors import KernelFault
from kernelmill.execution.devices.base import Condition, Device
from kernelmill.execution.devices.storage import (
    GUARD,
    POISON,
    any_set,
    bits,
    differences,
    distinct,
    dtype_name,
    same_bits,
)
from kernelmill.execution.worker.backward import OTHER, UPSTREAM
from kernelmill.execution.worker.messages import Action, Argument, Invoke, Series, Shared, Slot, Values
from kernelmill.spec.model import Spec
from kernelmill.verify.cases.layouts import ANY_TENSOR, DENSE, Placement, place
from kernelmill.verify.oracle.reference import Inputs

_SMALLEST = 2**26


@dataclass(frozen=True)
class Staging:
    """One call's arguments, laid out."""

    shared: Shared | None
    arguments: dict[str, Argument]
    results: list[Slot]
    size: int
    writes_may_collide: bool = True  # unless the reference is known to have no such writes

    def request(self, do: Action, condition: Condition = "plain", number: int | None = None) -> Invoke:
        return Invoke(
            do=do,
            memory=self.shared,
            arguments=list(self.arguments.values()),
            results=self.results,
            condition=condition,
            number=number,
            writes_may_collide=self.writes_may_collide,
        )


def lay_out(spec: Spec, inputs: Inputs, layouts: dict[str, str], outputs: list[torch.Tensor]) -> Staging:
    """Only the tensors' shapes and dtypes matter here."""
    end = GUARD

    def slot(tensor: torch.Tensor, placement: Placement) -> Slot:
        nonlocal end
        start, size = end, placement.extent * tensor.itemsize
        end += (math.ceil(size / GUARD) + 1) * GUARD
        shape, dtype = list(tensor.shape), dtype_name(tensor.dtype)
        return Slot(
            start=start, size=size, dtype=dtype, shape=shape, strides=placement.strides, offset=placement.offset
        )

    arguments = {}
    for name, value in inputs.items():
        own = name.removeprefix(OTHER)
        keyword = name in spec.inputs and spec.inputs[name].keyword
        if isinstance(value, torch.Tensor):
            layout = layouts.get(UPSTREAM if name.startswith(UPSTREAM) else name, DENSE)
            if (
                layout == "broadcast"
                and value.ndim
                and not value.is_meta
                and not same_bits(value, value[:1].expand_as(value))
            ):
                layout = DENSE  # the spec made these values itself
            placement = place(spec.tensors.get(own, ANY_TENSOR), list(value.shape), layout)
            arguments[name] = Argument(
                name=name, keyword=keyword, mutated=own in spec.mutates, slot=slot(value, placement)
            )
        else:
            arguments[name] = Argument(name=name, keyword=keyword, value=value)
    results = [slot(output, place(ANY_TENSOR, list(output.shape), DENSE)) for output in outputs]
    return Staging(None, arguments, results, end)


class Exchange:
    def __init__(self, device: Device, spec: Spec) -> None:
        self._device, self._spec = device, spec
        self._memory = torch.empty(0, dtype=torch.uint8)
        self._shared: Shared | None = None
        self._all: list[torch.Tensor] = []

    def stage(self, inputs: Inputs, layouts: dict[str, str], outputs: list[torch.Tensor]) -> Staging:
        staging = lay_out(self._spec, inputs, layouts, outputs)
        shared = self._reserve(staging.size, staging.size)
        self._memory[: staging.size].fill_(POISON)
        self._write(staging, inputs, 0)
        self._device.synchronize()
        return replace(staging, shared=shared)

    def stage_series(self, calls: dict[int, Inputs], layouts: dict[str, str]) -> Series:
        """Leaves room at the start for one call's inputs, and lays every call's values out after it."""
        stagings = {number: lay_out(self._spec, inputs, layouts, []) for number, inputs in calls.items()}
        step = max(staging.size for staging in stagings.values())
        size = step * (len(calls) + 1)
        shared = self._reserve(size, max(size, int(self._device.budget.timed_bytes)))  # at once, for all later rounds
        values = {}
        for at, (number, staging) in enumerate(stagings.items(), 1):
            self._write(staging, calls[number], at * step)
            values[number] = Values(arguments=list(staging.arguments.values()), shift=at * step)
        self._device.synchronize()
        return Series(memory=shared, calls=values)

    def collect(self, staging: Staging, inputs: Inputs) -> list[torch.Tensor]:
        """The results, then the inputs that the op changes. Raises KernelFault if anything else was written."""
        slots = {name: argument.slot for name, argument in staging.arguments.items() if argument.slot}
        wanted = [*staging.results, *(slots[name] for name in self._spec.mutates)]
        found = [slot.tensor_in(self._memory).clone() for slot in wanted]
        flags = {}
        for name, slot in slots.items():
            view = slot.tensor_in(self._memory)
            if not staging.arguments[name].mutated:
                code = "changes-upstream" if name.startswith(UPSTREAM) else "changes-input"
                flags[code, name] = differences([view], [inputs[name]])
            bits(distinct(view, view)).fill_(-1)
        for name, slot in slots.items():
            around = self._memory[slot.start - GUARD // 2 : slot.start + slot.size + GUARD // 2]
            flags["writes-beside-input", name] = [around.min() != POISON]
        for code, name in itertools.compress(flags, any_set(*flags.values())):
            raise KernelFault(code, input=name.removeprefix(OTHER))
        return found

    def release(self) -> None:
        """Frees the memory. Every worker that was given any must have ended."""
        self._memory, self._shared = torch.empty(0, dtype=torch.uint8), None
        while self._all:
            self._device.unshare(self._all.pop())

    def _reserve(self, size: int, ample: int) -> Shared:
        if not self._shared or size > self._shared.size:
            size = _SMALLEST if size <= _SMALLEST else ample
            self._memory, handle = self._device.share(size)
            self._shared = Shared(handle=handle, size=size)
            self._all.append(self._memory)
        return self._shared

    def _write(self, staging: Staging, inputs: Inputs, shift: int) -> None:
        for name, argument in staging.arguments.items():
            if argument.slot:
                view, value = argument.slot.shifted(shift).tensor_in(self._memory), inputs[name]
                distinct(view, view).copy_(distinct(value, view))
