"""Finds the tensors that a kernel keeps from one call to the next. Calls on two streams would share them."""

import gc
from collections.abc import Collection

import torch

from kernelmill.execution.devices.storage import dtype_name


def kept_tensors(device: str, shared: Collection[torch.Tensor]) -> list[str]:
    """All that the device can reach, outside the judge's `shared` memory. The caller must hold none of its own."""
    spans = [range(memory.data_ptr(), memory.data_ptr() + memory.nbytes) for memory in shared]
    gc.collect()
    found = {
        f"{dtype_name(held.dtype)}{list(held.shape)}"
        for held in gc.get_objects()
        if type(held) in (torch.Tensor, torch.nn.Parameter) and held.layout == torch.strided
        if held.device.type == device or (held.is_cpu and device == "cuda" and held.is_pinned())
        if held.numel() and not any(held.data_ptr() in span for span in spans)
    }
    return sorted(found)
