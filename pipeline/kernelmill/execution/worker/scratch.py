"""Finds the tensors that a kernel keeps from one call to the next. Calls on two streams would share them."""

import gc
from collections.abc import Collection

import torch

from kernelmill.execution.devices.storage import dtype_name


def kept_tensors(shared: Collection[torch.Tensor]) -> list[str]:
    """All that are alive outside the judge's `shared` memory. The caller must hold no result or input of its own."""
    spans = [range(memory.data_ptr(), memory.data_ptr() + memory.nbytes) for memory in shared]
    gc.collect()
    found = {
        f"{dtype_name(held.dtype)}{list(held.shape)}"
        for held in gc.get_objects()
        if type(held) in (torch.Tensor, torch.nn.Parameter) and held.layout == torch.strided
        if held.numel() and not held.is_meta and not any(held.data_ptr() in span for span in spans)
    }
    return sorted(found)
