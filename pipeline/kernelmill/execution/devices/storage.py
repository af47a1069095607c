"""Tensors as the bytes that they lie in."""

from collections.abc import Iterable, Sequence
from itertools import islice

import torch

POISON = 0xFF  # as a float of any width, NaN
GUARD = 2**14  # bytes of poison on either side of a tensor; also keeps it as aligned as torch's allocator would

_INTEGERS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def bytes_of(tensor: torch.Tensor) -> torch.Tensor:
    """Its whole storage."""
    return torch.empty(0, dtype=torch.uint8, device=tensor.device).set_(tensor.untyped_storage())


def laid_over(
    memory: torch.Tensor, dtype: torch.dtype, offset: int, shape: list[int], strides: list[int]
) -> torch.Tensor:
    """A tensor whose storage is exactly the bytes `memory`, though they may be a part of a larger one."""
    start = int(memory.storage_offset())
    storage = memory.untyped_storage()[start : start + len(memory)]
    return torch.empty(0, dtype=dtype, device=memory.device).set_(storage, offset, shape, strides)


def moved_to(memory: torch.Tensor, like: torch.Tensor) -> torch.Tensor:
    return laid_over(memory, like.dtype, int(like.storage_offset()), list(like.shape), list(like.stride()))


def distinct(tensor: torch.Tensor, like: torch.Tensor) -> torch.Tensor:
    """Without the copies that a broadcast has made in `like`."""
    return tensor[tuple(slice(None if stride else 1) for stride in like.stride())]


def bits(tensor: torch.Tensor) -> torch.Tensor:
    """As signed integers of the same width: poison reads -1, and NaN equals itself."""
    return tensor.view(_INTEGERS[tensor.itemsize])


def same_bits(a: torch.Tensor, b: torch.Tensor) -> bool:
    return torch.equal(bits(a), bits(b))


def differences(tensors: Iterable[torch.Tensor], others: Iterable[torch.Tensor]) -> list[torch.Tensor]:
    """A flag for each pair, which is set unless they have the same shape and bits."""
    return [
        (bits(a) != bits(b)).any() if a.shape == b.shape else a.new_ones((), dtype=torch.bool)
        for a, b in zip(tensors, others, strict=True)
    ]


def any_set(*groups: Sequence[torch.Tensor]) -> list[bool]:
    """For each group of flags. All are read at once: on a GPU that jobs share, each read takes a millisecond."""
    flags = [flag for group in groups for flag in group]
    found = iter(torch.stack(flags).tolist() if flags else ())
    return [True in list(islice(found, len(group))) for group in groups]
