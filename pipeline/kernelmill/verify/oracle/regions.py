"""Marks on the elements of a storage, set and read through any view of it. They outlive its values."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch

Key = Sequence[torch.Tensor | None]  # as aten.index takes it

_COUNTED_AT_ONCE = 2**24  # a count widens its operand to int64


@dataclass(eq=False)
class Buffer:
    elements: int
    itemsize: int
    device: torch.device
    is_data: bool = False  # it depends on an input that holds neither indices nor truth values
    is_mask: bool = False  # its False, 0 or -inf stand for places that are left out, whatever the data are
    marks: torch.Tensor | None = None  # a byte for each element, from the first mark on

    def marked_bytes(self) -> int:
        parts = () if self.marks is None else self.marks.split(_COUNTED_AT_ONCE)
        return self.itemsize * sum(int(part.count_nonzero()) for part in parts)


class Region:
    """Where a tensor lies in its buffer. One that views it in elements of another width stands for all of it."""

    def __init__(self, buffer: Buffer, tensor: torch.Tensor) -> None:
        self.buffer, self.shape, self.nbytes = buffer, list(tensor.shape), tensor.numel() * tensor.itemsize
        self._strides, self._offset = tensor.stride(), tensor.storage_offset()
        self._is_exact = tensor.itemsize == buffer.itemsize

    def marked(self) -> torch.Tensor | None:
        """In its shape. None if no element is."""
        if self.buffer.marks is None:
            return None
        marks = self._marks(self.shape) if self._is_exact else self.buffer.marks.any().expand(self.shape)
        return marks if marks.any() else None

    def mark(self, where: torch.Tensor | None = None) -> None:
        """Left out, `where` is everywhere. It may broadcast to this shape, or this shape to it."""
        if where is None or not self._is_exact:
            self._marks(self._distinct()).fill_(True)
            return
        distinct, extra, where = self._distinct(), where.ndim - len(self.shape), where.to(self.buffer.device)
        where = where.any(list(range(extra))) if extra > 0 else where[(None,) * -extra]
        if shared := [at for at, size in enumerate(distinct) if size == 1 != where.shape[at]]:
            where = where.any(shared, keepdim=True)
        self._marks(distinct).masked_fill_(where, True)

    def mark_at(self, key: Key, where: torch.Tensor | None = None) -> None:
        """`where` has the shape of what the key picks."""
        is_direct = self._is_exact and self._distinct() == self.shape
        marks = self._marks(self.shape) if is_direct else self._filled(self.shape, False)
        torch.ops.aten.index_put_(marks, key, self._filled([], True) if where is None else where, where is not None)
        if not is_direct:
            self.mark(marks)

    def clear(self, key: Key | None = None) -> None:
        if self._is_exact and key is None:
            self._marks(self._distinct()).fill_(False)
        elif self._is_exact and self._distinct() == self.shape:
            torch.ops.aten.index_put_(self._marks(self.shape), key, self._filled([], False))

    def _distinct(self) -> list[int]:
        return [size if step else min(size, 1) for size, step in zip(self.shape, self._strides, strict=True)]

    def _marks(self, shape: list[int]) -> torch.Tensor:
        if self.buffer.marks is None:
            self.buffer.marks = self._filled([self.buffer.elements], False)
        if not self._is_exact:
            return self.buffer.marks
        return self.buffer.marks.as_strided(shape, self._strides, self._offset if math.prod(shape) else 0)

    def _filled(self, shape: list[int], value: bool) -> torch.Tensor:
        return torch.full(shape, value, device=self.buffer.device)
