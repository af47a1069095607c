"""Tells data from the small host tensors that a launcher makes of its own numbers, as in `torch.tensor(x.shape)`."""

import ctypes
import weakref
from typing import Any

import torch
from torch.utils._pytree import tree_leaves

_MOST_ELEMENTS = 64

# What each storage held when it was made. One that holds anything else has been written by a kernel or a copy.
_contents: weakref.WeakKeyDictionary[torch.UntypedStorage, bytes] = weakref.WeakKeyDictionary()


def tensors_in(values: Any) -> list[torch.Tensor]:
    return [leaf for leaf in tree_leaves(values) if isinstance(leaf, torch.Tensor)]


def are_known(values: Any) -> bool:
    """Whether every tensor among them has been noted, or has no values at all."""
    return all(tensor.is_meta or _is_unchanged(tensor) for tensor in tensors_in(values))


def note(values: Any) -> bool:
    """For what was made of known tensors alone. Returns whether all of it is small and on the host."""
    tensors = [tensor for tensor in tensors_in(values) if not tensor.is_meta]
    if not all(map(_is_small_on_host, tensors)):
        return False
    _contents.update({tensor.untyped_storage(): _bytes_of(tensor) for tensor in tensors})
    return True


def forget(values: Any) -> None:
    for tensor in filter(_is_small_on_host, tensors_in(values)):
        _contents.pop(tensor.untyped_storage(), None)


def _is_small_on_host(tensor: torch.Tensor) -> bool:
    if tensor.device.type != "cpu" or tensor.layout != torch.strided or tensor.numel() > _MOST_ELEMENTS:
        return False
    return tensor.untyped_storage().nbytes() <= _MOST_ELEMENTS * tensor.itemsize


def _is_unchanged(tensor: torch.Tensor) -> bool:
    return _is_small_on_host(tensor) and _contents.get(tensor.untyped_storage()) == _bytes_of(tensor)


def _bytes_of(tensor: torch.Tensor) -> bytes:
    storage = tensor.untyped_storage()
    return ctypes.string_at(storage.data_ptr(), storage.nbytes())
