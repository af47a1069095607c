"""Writes the code that repeats a recording on new tensors. It launches the compiled kernels directly."""

import copy
import math
from collections.abc import Iterator
from typing import Any

import torch
from torch.utils._pytree import tree_leaves

from kernelmill.export.runtime.recording import Descriptor, Recording, Step, View
from kernelmill.export.runtime.source import Source


class _Code(str):
    """Stands in a line as it is."""


class Replay:
    """With `is_watched` it allocates where a dispatch mode can see it, which takes longer."""

    def __init__(self, recording: Recording, device: torch.device, *, is_watched: bool) -> None:
        self._recording, self._device = recording, device
        self._is_compiled = any(step.grid for step in recording.steps)
        self._is_watched = is_watched
        self._buffers = recording.arguments | {s.result.buffer: s.result for s in recording.steps if s.result}
        blank = {step.result.buffer for step in recording.steps if step.result and not step.function}
        for result in _views_in(recording.result):  # allocated in the shape that is returned, it needs no view
            own = self._buffers[result.buffer]
            if result.buffer in blank and (result.dtype, _span(result), result.offset) == (own.dtype, _span(own), 0):
                self._buffers[result.buffer] = result

    def write(self, source: Source) -> bool:
        """False, with nothing written, if it would have to view a buffer as another dtype."""
        self._source, steps, lines = source, self._recording.steps, list[str]()
        if self._is_compiled:
            index, again = self._device.index, f"run({', '.join(source.arguments)})"
            lines.append(f"if {source.name(torch._C._cuda_getDevice)}() != {index}:")
            lines.append(f"    with {source.name(torch.cuda.device)}({index}): return {again}")
            lines.append(f"stream = {source.name(torch._C._cuda_getCurrentRawStream)}({index})")
        last_use = {view.buffer: step for step in steps for view in _views_in((step.args, step.kwargs, step.result))}
        kept = {*self._recording.arguments, *(view.buffer for view in _views_in(self._recording.result))}
        try:
            for step in steps:
                lines.append(self._line(step))
                lines += [f"del t{buffer}" for buffer, last in last_use.items() if last is step and buffer not in kept]
            lines.append(f"return {self._text(self._recording.result, is_returned=True)}")
        except TypeError:
            return False
        source.lines += lines
        return True

    def _line(self, step: Step) -> str:
        name = self._source.name
        if step.grid:
            return self._launch(step.function, step.grid, step.args)
        if not step.function:
            assert step.result
            view = self._buffers[step.result.buffer]
            form = f"{view.shape}, {view.strides}"
            if self._is_compiled and not self._is_watched:
                allocate = torch._C._dynamo.guards._empty_strided_cuda  # type: ignore[attr-defined]
                return f"t{view.buffer} = {name(allocate)}({form}, {name(view.dtype)})"
            like = f"t{min(self._recording.arguments)}"
            return f"t{view.buffer} = {like}.new_empty_strided({form}, dtype={name(view.dtype)})"
        given = ", ".join([*map(self._text, step.args), *(f"{k}={self._text(v)}" for k, v in step.kwargs.items())])
        call = f"{name(step.function)}{'.run' * ('grid' in step.kwargs)}({given})"
        return f"t{step.result.buffer} = {call}" if step.result else call

    def _launch(self, kernel: Any, grid: tuple[int, ...], args: tuple[Any, ...]) -> str:
        """Triton's launcher only arranges the arguments of a C function, so a copy of it does that once, here."""
        launcher, calls = copy.copy(kernel.run), list[tuple[Any, ...]]()  # loads the kernel
        c_function, launcher.launch = launcher.launch, lambda *given: calls.append(given)
        texts = (_Code(self._text(each, as_address=True)) for each in args)
        launcher(*map(int, grid), _Code("stream"), kernel.function, kernel.packed_metadata, None, None, None, *texts)
        return f"{self._source.name(c_function)}({', '.join(map(self._text, calls[0]))})"

    def _text(self, value: Any, *, as_address: bool = False, is_returned: bool = False) -> str:
        """What is returned is no view to autograd, which would forbid a change in place or make a reference cycle."""
        if isinstance(value, _Code):
            return value
        if isinstance(value, tuple):
            texts = (self._text(each, as_address=as_address, is_returned=is_returned) for each in value)
            return f"({''.join(text + ', ' for text in texts)})"
        if isinstance(value, Descriptor):
            return f"{self._source.name(_based_on)}({self._source.name(value.blank)}, {self._text(value.base)})"
        if not isinstance(value, View):
            return self._source.name(value)
        buffer = f"t{value.buffer}"
        if as_address:
            return f"{buffer}.data_ptr()" + f" + {value.offset}" * bool(value.offset)
        if value.dtype != self._buffers[value.buffer].dtype:
            raise TypeError
        if value == self._buffers[value.buffer]:
            return buffer
        offset = f"{buffer}.storage_offset() + {value.offset // value.dtype.itemsize}"
        return f"{buffer}.as_strided({value.shape}, {value.strides}, {offset})" + ".detach()" * is_returned


def _based_on(blank: Any, base: torch.Tensor) -> Any:
    descriptor = object.__new__(type(blank))
    vars(descriptor).update(vars(blank), base=base)
    return descriptor


def _span(view: View) -> int:
    reach = sum((size - 1) * stride for size, stride in zip(view.shape, view.strides, strict=True))
    return reach + 1 if math.prod(view.shape) else 0


def _views_in(values: Any) -> Iterator[View]:
    for leaf in tree_leaves(values):
        if isinstance(leaf, View | Descriptor):
            yield leaf.base if isinstance(leaf, Descriptor) else leaf
