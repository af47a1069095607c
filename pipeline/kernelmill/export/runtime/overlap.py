"""Whether two tensors may have an element in common."""

import torch


def share_storage(one: torch.Tensor, other: torch.Tensor) -> bool:
    return bool(one.numel()) and torch._C._is_alias_of(one, other)  # type: ignore[attr-defined]


def may_overlap(one: torch.Tensor, other: torch.Tensor) -> bool:
    """False also for the parts of a fused tensor, which take turns in memory: the queries and keys of each token."""
    if not (share_storage(one, other) and other.numel()):
        return False
    distance = other.data_ptr() - one.data_ptr()
    periods = {step * tensor.itemsize for tensor in (one, other) for step in tensor.stride() if step}
    periods.add(2 * one.untyped_storage().nbytes())  # for parts that lie one after the other
    return not any(_width(one, period) <= distance % period <= period - _width(other, period) for period in periods)


def _width(tensor: torch.Tensor, period: int) -> int:
    """The bytes that it spans, leaving out the dimensions that step by whole periods."""
    steps = [(size, step * tensor.itemsize) for size, step in zip(tensor.shape, tensor.stride(), strict=True)]
    return tensor.itemsize + sum((size - 1) * step for size, step in steps if step % period)
