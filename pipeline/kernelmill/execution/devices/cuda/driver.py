"""What torch does not offer, from the CUDA driver itself: above all, memory that is shared or fenced.

Torch can share a tensor, but it counts the users in a file in /dev/shm and leaves that behind when a process is
killed, which is how every worker ends.
"""

import ctypes
import functools
from ctypes import byref, c_int, c_size_t, c_uint64
from types import SimpleNamespace
from typing import Any

import torch

from kernelmill.errors import MachineFault

_LARGE_PAGE = 2**21
_LAZY_PEER_ACCESS = 1
_PINNED, _ON_DEVICE, _READ_WRITE = 1, 1, 3
_NONE = c_uint64(0)


class _IpcHandle(ctypes.Structure):
    _fields_ = (("reserved", ctypes.c_ubyte * 64),)


class _AllocationProperties(ctypes.Structure):
    _fields_ = (
        ("type", c_int),
        ("handle_types", c_int),
        ("location_type", c_int),
        ("device", c_int),
        ("metadata", ctypes.c_void_p),
        ("flags", c_uint64),
    )


class _Access(ctypes.Structure):
    _fields_ = (("location_type", c_int), ("device", c_int), ("flags", c_int))


def share(size: int) -> tuple[torch.Tensor, str]:
    """Allocates whole large pages. With any other size, kernels that range widely over it take up to 1.75x as long."""
    pointer, handle = c_uint64(), _IpcHandle()
    _call("cuMemAlloc_v2", byref(pointer), c_size_t(size + -size % _LARGE_PAGE))
    _call("cuIpcGetMemHandle", byref(handle), pointer)
    return _bytes_at(pointer.value, size), bytes(handle).hex()


def unshare(memory: torch.Tensor) -> None:
    _call("cuMemFree_v2", c_uint64(memory.data_ptr()))


def attach(handle: str, size: int) -> torch.Tensor:
    pointer, opened = c_uint64(), _IpcHandle.from_buffer_copy(bytes.fromhex(handle))
    _call("cuIpcOpenMemHandle_v2", byref(pointer), opened, _LAZY_PEER_ACCESS)
    return _bytes_at(pointer.value, size)


def fenced(size: int) -> torch.Tensor:
    """At least `size` bytes, for the life of the process. An access just outside them is an illegal one."""
    properties, page = _AllocationProperties(_PINNED, 0, _ON_DEVICE, 0), c_size_t()
    _call("cuMemGetAllocationGranularity", byref(page), byref(properties), 0)
    size += -size % page.value
    reserved, physical = c_uint64(), c_uint64()
    _call("cuMemAddressReserve", byref(reserved), c_size_t(3 * size), _NONE, _NONE, _NONE)
    _call("cuMemCreate", byref(physical), c_size_t(size), byref(properties), _NONE)
    middle = c_uint64(reserved.value + size)
    _call("cuMemMap", middle, c_size_t(size), _NONE, physical, _NONE)
    _call("cuMemSetAccess", middle, c_size_t(size), byref(_Access(_ON_DEVICE, 0, _READ_WRITE)), c_size_t(1))
    return _bytes_at(middle.value, size)


def forget_cache_priorities() -> None:
    """Makes the L2's lines that were marked to stay, as by `evict_last`, ordinary ones."""
    _call("cuCtxResetPersistingL2Cache")


def _call(function: str, *arguments: Any) -> None:
    torch.cuda.synchronize()  # makes torch's context the current one
    library = _library()
    if status := getattr(library, function)(*arguments):
        name = ctypes.c_char_p()
        library.cuGetErrorName(status, byref(name))
        raise MachineFault(f"the CUDA driver's {function} failed with {(name.value or b'?').decode()}")


@functools.cache
def _library() -> ctypes.CDLL:
    return ctypes.CDLL("libcuda.so.1")


def _bytes_at(pointer: int, size: int) -> torch.Tensor:
    interface = {"shape": (size,), "typestr": "|u1", "data": (pointer, False), "version": 2}
    return torch.as_tensor(SimpleNamespace(__cuda_array_interface__=interface), device="cuda")
