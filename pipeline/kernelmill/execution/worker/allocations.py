"""What a kernel file allocates during a judged call: poisoned if it asked for no values, and between guard bands."""

import torch

from kernelmill.errors import KernelFault
from kernelmill.execution.devices.storage import GUARD, POISON, bytes_of, dtype_name, moved_to

_GUARDED_BYTES = 2**27  # in all, since each guarded tensor is kept alive until the call has been checked


class Allocations:
    def __init__(self) -> None:
        self._room = _GUARDED_BYTES
        self._buffers: list[tuple[torch.Tensor, torch.Tensor]] = []

    def adopt(self, fresh: torch.Tensor, *, has_values: bool) -> torch.Tensor:
        """What to hand the kernel in place of a tensor that torch has just made."""
        own = bytes_of(fresh)
        if not has_values:
            own.fill_(POISON)  # an element that is never written cannot be right by luck
        if not 0 < len(own) <= self._room - 2 * GUARD:
            return fresh
        buffer = own.new_full((len(own) + 2 * GUARD,), POISON)
        self._room -= len(buffer)
        guarded = moved_to(buffer[GUARD:-GUARD].copy_(own), fresh)
        self._buffers.append((buffer, torch.empty_like(fresh, device="meta")))
        return guarded

    def spoilt(self) -> list[torch.Tensor]:
        """A flag for whether `check` would raise."""
        bands = [band for buffer, _ in self._buffers for band in (buffer[:GUARD], buffer[-GUARD:])]
        return [torch.cat(bands).min() != POISON] if bands else []

    def check(self) -> None:
        for buffer, like in self._buffers:
            for side, band in ("before the start", buffer[:GUARD]), ("past the end", buffer[-GUARD:]):
                if written := int((band.view(-1, like.itemsize) != POISON).any(1).sum()):
                    own = f"{dtype_name(like.dtype)}{list(like.shape)}"
                    raise KernelFault("writes-beside-buffer", f"{side} of a {own} that it allocated", count=written)


def make_resizable(tensor: torch.Tensor) -> None:
    """A storage between guard bands cannot grow, so the tensor gives them up."""
    if not tensor.untyped_storage().resizable():
        tensor.set_(tensor.untyped_storage().clone(), tensor.storage_offset(), tensor.shape, tensor.stride())
