"""Finds the matmuls that a kernel may make where the reference makes none, or others."""

from collections import deque
from collections.abc import Iterable, Sequence
from typing import TypeGuard
from weakref import WeakKeyDictionary

import torch

from kernelmill.verify.oracle.operators import Call

_LINEAR = {"_to_copy", "clone", "div", "masked_fill", "mul", "tril", "triu", "where"}


class SpeltOut:
    """Matmuls such as `(q[..., None] * state).sum(-2)`."""

    def __init__(self) -> None:
        self._products = deque[tuple[object, list[torch.Tensor]]](maxlen=2)  # autograd makes two before it sums them

    def note(self, call: Call, result: object) -> None:
        if call.func is torch.ops.aten.mul.Tensor and len(factors := call.tensors()) == 2:
            self._products.append((result, factors))
        elif call.name != "sum":
            self._products.clear()

    def factors_of(self, call: Call) -> Sequence[torch.Tensor]:
        """Nothing, unless it sums a product along dimensions that both factors have, and one of them lacks another."""
        for product, factors in self._products if call.name == "sum" and call.get("dim") else ():
            if (rank := call.args[0].ndim) and product is call.args[0]:
                summed = {dim % rank for dim in call.get("dim")}
                sizes = list(zip(*(_own_sizes(factor, rank) for factor in factors), strict=True))
                is_shared = all(sizes[dim][0] == sizes[dim][1] for dim in summed)
                if is_shared and any(1 in sizes[dim] for dim in range(rank) if dim not in summed):
                    return factors
        return ()


class Chains:
    """Matmuls whose square result is only masked or scaled on its way into another, as in linear attention.

    A kernel may then make `k.T @ v` first. Rounding that has the effect of rounding q, although q is an input.
    """

    def __init__(self, firsts: set[int]) -> None:
        """It adds their numbers to `firsts`."""
        self.count, self._firsts = 0, firsts
        self._origins = WeakKeyDictionary[torch.UntypedStorage, set[int]]()

    def note(self, call: Call, operands: Iterable[torch.Tensor], result: object) -> None:
        """The tensors are those that hold the values."""
        is_matmul = call.role == "matmul"
        if (is_matmul or (self._origins and call.name in _LINEAR)) and _is_dense(result):
            storages = [tensor.untyped_storage() for tensor in operands if _is_dense(tensor)]
            origins = {origin for storage in storages for origin in self._origins.get(storage, ())}
            if is_matmul:
                self._firsts |= origins
                origins = {self.count} if result.shape[-1:] == result.shape[-2:-1] else set()
                self.count += 1
            if origins:
                self._origins[result.untyped_storage()] = origins


def _is_dense(value: object) -> TypeGuard[torch.Tensor]:
    return isinstance(value, torch.Tensor) and value.layout == torch.strided


def _own_sizes(tensor: torch.Tensor, rank: int) -> list[int]:
    """1 where it is broadcast."""
    sizes = [size if stride else 1 for size, stride in zip(tensor.shape, tensor.stride(), strict=True)]
    return [1] * (rank - tensor.ndim) + sizes
