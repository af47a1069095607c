"""What torch does not offer, from the CUDA driver itself: above all, memory that is shared or fenced.

Torch can share a tensor, but it counts the users in a file in /dev/shm and leaves that behind when a process is
killed, which is how every worker ends.
"""

import contextlib
import ctypes
import platform
from types import SimpleNamespace
from typing import Any

import torch
from cuda.bindings import driver as cuda

from kernelmill.errors import MachineFault

_LARGE_PAGE = 2**21
_HANDLE_BYTES = 64


def share(size: int) -> tuple[torch.Tensor, str]:
    """Allocates whole large pages. With any other size, kernels that range widely over it take up to 1.75x as long."""
    pointer = _call("cuMemAlloc", size + -size % _LARGE_PAGE)
    handle = _call("cuIpcGetMemHandle", pointer)
    return _bytes_at(int(pointer), size), ctypes.string_at(handle.getPtr(), _HANDLE_BYTES).hex()


def unshare(memory: torch.Tensor) -> None:
    _call("cuMemFree", memory.data_ptr())


def attach(handle: str, size: int) -> torch.Tensor:
    opened = cuda.CUipcMemHandle()
    ctypes.memmove(opened.getPtr(), bytes.fromhex(handle), _HANDLE_BYTES)
    lazily = cuda.CUipcMem_flags.CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS.value
    return _bytes_at(int(_call("cuIpcOpenMemHandle", opened, lazily)), size)


def fenced(size: int) -> torch.Tensor:
    """At least `size` bytes, for the life of the process. An access just outside them is an illegal one."""
    properties, access = cuda.CUmemAllocationProp(), cuda.CUmemAccessDesc()
    properties.type = cuda.CUmemAllocationType.CU_MEM_ALLOCATION_TYPE_PINNED
    properties.location.type = access.location.type = cuda.CUmemLocationType.CU_MEM_LOCATION_TYPE_DEVICE
    access.flags = cuda.CUmemAccess_flags.CU_MEM_ACCESS_FLAGS_PROT_READWRITE
    least = cuda.CUmemAllocationGranularity_flags.CU_MEM_ALLOC_GRANULARITY_MINIMUM
    size += -size % _call("cuMemGetAllocationGranularity", properties, least)
    middle = int(_call("cuMemAddressReserve", 3 * size, 0, 0, 0)) + size
    _call("cuMemMap", middle, size, 0, _call("cuMemCreate", size, properties, 0), 0)
    _call("cuMemSetAccess", middle, size, [access], 1)
    return _bytes_at(middle, size)


def forget_cache_priorities() -> None:
    """Makes the L2's lines that were marked to stay, as by `evict_last`, ordinary ones.

    A GPU that keeps no such lines, such as a MIG slice, may refuse. If it has failed, the next call says so.
    """
    with contextlib.suppress(MachineFault):
        _call("cuCtxResetPersistingL2Cache")


def _call(function: str, *arguments: Any) -> Any:
    torch.cuda.synchronize()  # makes torch's context the current one
    status, *results = getattr(cuda, function)(*arguments)
    if status != cuda.CUresult.CUDA_SUCCESS:
        where = "this WSL2 driver" if "microsoft" in platform.release().lower() else "this driver"
        cause = (
            f". A kernel gets its inputs by CUDA IPC, which {where} refuses: use another machine, or "
            "device=cpu-interpreter"
        )
        raise MachineFault(f"the CUDA driver's {function} failed with {status.name}" + cause * ("Ipc" in function))
    return next(iter(results), None)


def _bytes_at(pointer: int, size: int) -> torch.Tensor:
    interface = {"shape": (size,), "typestr": "|u1", "data": (pointer, False), "version": 2}
    return torch.as_tensor(SimpleNamespace(__cuda_array_interface__=interface), device="cuda")
