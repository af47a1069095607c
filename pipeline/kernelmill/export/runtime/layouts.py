"""The strides that an op's results and inputs are promised to have, whatever serves the call."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch.utils._pytree import tree_map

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

    def on_dense(self, reference: Callable[[Sequence[Any]], Any], values: Sequence[Any]) -> Any:
        """A reference may count on the spec's `contiguous` for an input that it changes: `flatten` copies any other."""
        places = [
            at
            for at, (rule, value) in enumerate(zip(self.inputs, values, strict=True))
            if isinstance(rule, TensorRule) and rule.mutated and rule.dense and not rule.order
            if isinstance(value, torch.Tensor) and not value.is_contiguous()
        ]
        if not places:
            return reference(values)
        dense = [value.contiguous() if at in places else value for at, value in enumerate(values)]
        result = reference(dense)
        for at in places:
            values[at].copy_(dense[at])
        return tree_map(lambda each: next((values[at] for at in places if each is dense[at]), each), result)

    def _order_for(self, rank: int) -> list[int]:
        """torch.compile has to know a result's strides beforehand, whereas a kernel may return any."""
        rules = [rule for rule in self.inputs if not isinstance(rule, ScalarRule) and len(rule.shape) == rank]
        return list((rules and rules[0].order) or range(rank))
