"""Finds the matmuls that a reference spells out, as in `(q[..., None] * state).sum(-2)`."""

from collections import deque
from collections.abc import Sequence

import torch

from kernelmill.verify.oracle.operators import Call


class Contractions:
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
            if product is call.args[0] and (rank := call.args[0].ndim):
                summed = {dim % rank for dim in call.get("dim")}
                sizes = list(zip(*(_own_sizes(factor, rank) for factor in factors), strict=True))
                is_shared = all(sizes[dim][0] == sizes[dim][1] for dim in summed)
                if is_shared and any(1 in sizes[dim] for dim in range(rank) if dim not in summed):
                    return factors
        return ()


def _own_sizes(tensor: torch.Tensor, rank: int) -> list[int]:
    """1 where it is broadcast."""
    sizes = [size if stride else 1 for size, stride in zip(tensor.shape, tensor.stride(), strict=True)]
    return [1] * (rank - tensor.ndim) + sizes
