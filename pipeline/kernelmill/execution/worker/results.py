"""A result must be a plain tensor of the kernel's own: no input, and no buffer that a later call uses again."""

from collections import deque
from typing import Any

import torch

from kernelmill.errors import KernelFault
from kernelmill.execution.devices.base import Tensors
from kernelmill.execution.devices.storage import differences, dtype_name
from kernelmill.execution.worker.messages import Returned, unpack

_KEPT_BYTES, _KEPT_RESULTS = 2**29, 64
_COPIED_BYTES = 2**24


class Taken:
    """What a call returned. Each tensor that fits its slot is copied there, on the caller's stream."""

    def __init__(self, slots: list[torch.Tensor], result: Any) -> None:
        self.container, values = unpack(result)
        self.returned = [_describe(value) for value in values]
        pairs = zip(slots, values, self.returned, strict=False)
        fitting = [(slot, value.detach()) for slot, value, found in pairs if found == _describe(slot)]
        self._copies = [slot.copy_(value) for slot, value in fitting]
        self.results = [value for _, value in fitting]

    def late(self) -> list[torch.Tensor]:
        """Flags for results that have changed since. To be called once the whole device is idle."""
        return differences(self._copies, self.results)


def copy_of(result: Any) -> Any:
    """What a call returned, as it is now on the caller's stream."""
    container, values = unpack(result)
    copies = [torch.clone(value.detach()) if _describe(value).dtype else value for value in values]
    return copies if container == "sequence" else next(iter(copies), None)


def _describe(value: Any) -> Returned:
    if not isinstance(value, torch.Tensor):
        return Returned(type=type(value).__name__)
    if type(value) is not torch.Tensor:
        raise KernelFault("disqualified", f"returns a {type(value).__name__}, not a plain tensor")
    if hidden := [name for name in vars(value) if hasattr(torch.Tensor, name)]:
        raise KernelFault("disqualified", f"returns a tensor whose `{hidden[0]}` it has replaced, not a plain tensor")
    if value.layout != torch.strided or value.is_nested:
        return Returned(type=f"{value.layout} tensor")
    return Returned(type="Tensor", dtype=dtype_name(value.dtype), shape=list(value.shape), device=value.device.type)


class EarlierResults:
    """Keeps results alive, as a caller might: torch then cannot hand out their memory, so only the kernel can."""

    def __init__(self) -> None:
        self._kept: deque[tuple[torch.Tensor, range]] = deque(maxlen=_KEPT_RESULTS)
        self._last: list[torch.Tensor] = []
        self._copies: list[torch.Tensor] = []

    def changed(self) -> list[torch.Tensor]:
        """Flags for the last call's results."""
        return differences(self._last, self._copies)

    def admit(self, results: list[torch.Tensor], inputs: Tensors, passed_on: set[str]) -> None:
        """A result may be one of the inputs in `passed_on`."""
        fresh = []
        for result in results:
            span = _span(result)
            shared = next((name for name, given in inputs.items() if _overlap(span, _span(given))), None)
            if shared is None:
                fresh.append((result, span))
            elif shared not in passed_on:
                raise KernelFault("returns-input", input=shared)
        # Each kept result is asked again only where it seems to overlap, in case it has been given other memory.
        suspects = [(span, kept) for _, span in fresh for kept, earlier in self._kept if _overlap(span, earlier)]
        if any(_overlap(span, _span(kept)) for span, kept in suspects):
            raise KernelFault("reuses-result")
        self._last = [result for result, _ in fresh if result.nbytes <= _COPIED_BYTES]
        self._copies = [result.clone() for result in self._last]
        self._kept.extend(fresh)
        while sum(len(span) for _, span in self._kept) > _KEPT_BYTES:
            self._kept.popleft()


def _overlap(a: range, b: range) -> bool:
    return bool(a and b) and a.start < b.stop and b.start < a.stop


def _span(tensor: torch.Tensor) -> range:
    """Its addresses."""
    reach = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return range(tensor.data_ptr(), tensor.data_ptr() + (reach + 1) * tensor.itemsize) if tensor.numel() else range(0)
