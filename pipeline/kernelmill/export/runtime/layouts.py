"""The strides that an op's results are promised to have, whatever serves the call."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch

from kernelmill.export.runtime.arguments import tensors_in
from kernelmill.export.runtime.limits import ScalarRule, TensorRule
from kernelmill.export.runtime.overlap import share_storage


@dataclass(frozen=True)
class Layouts:
    inputs: Sequence[TensorRule | ScalarRule]
    is_seeded: bool

    def blank_like(self, tensor: torch.Tensor) -> torch.Tensor:
        order = self._order_for(tensor.ndim)
        return torch.empty_permuted(tensor.shape, order, dtype=tensor.dtype, device=tensor.device)

    def as_promised(self, values: Sequence[Any], result: torch.Tensor) -> torch.Tensor:
        is_dense = not result.storage_offset() and result.permute(self._order_for(result.ndim)).is_contiguous()
        if is_dense and not any(share_storage(result, tensor) for tensor in tensors_in(values)):
            return result
        return self.blank_like(result).copy_(result)

    def for_seed(self, values: Sequence[Any]) -> Sequence[Any]:
        """Which element gets which random number may depend on the strides, and on the alignment."""
        if not self.is_seeded:
            return values

        def laid_out(rule: TensorRule | ScalarRule, value: Any) -> Any:
            if not isinstance(rule, TensorRule) or rule.mutated or value is None or value.layout != torch.strided:
                return value
            is_dense = value.permute(self._order_for(value.ndim)).is_contiguous() and not value.storage_offset()
            return value if is_dense else self.blank_like(value).copy_(value)

        return list(map(laid_out, self.inputs, values))

    def _order_for(self, rank: int) -> list[int]:
        """torch.compile has to know a result's strides beforehand, whereas a kernel may return any."""
        rules = [rule for rule in self.inputs if not isinstance(rule, ScalarRule) and len(rule.shape) == rank]
        return list((rules and rules[0].order) or range(rank))
