"""Tests of a call's tensors that are quick enough for every call."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.autograd import forward_ad
from torch.utils._device import DeviceContext

PLAIN = (torch.Tensor, torch.nn.Parameter, type(None))


def guard(tensor: torch.Tensor | None) -> Callable[[Any], bool]:
    """It is torch.compile's, and holds a tensor to its type, dtype, device, sizes, strides, `requires_grad` and
    dispatch keys. Autocast, inference mode and dispatch modes show in those keys."""
    if tensor is None:
        return lambda value: value is None
    guards: Any = torch._C._dynamo.guards  # its stubs lack the tensors
    return guards.TensorGuards(tensor, dynamic_dims_sizes=None, dynamic_dims_strides=None).check  # type: ignore[no-any-return]


def same_alignment(name: str, tensor: torch.Tensor) -> str:
    """A condition for a `Source`."""
    return f"{name}.data_ptr() % 16 == {tensor.data_ptr() % 16}"


def are_modes_harmless() -> bool:
    """Whether torch.set_default_device is the only function mode. It changes nothing for an op that has tensors."""
    modes = map(torch._C._get_function_stack_at, range(torch._C._len_torch_function_stack()))
    return all(type(mode) is DeviceContext for mode in modes)


def are_plain(tensors: Sequence[torch.Tensor | None], *, allows_modes: bool) -> bool:
    """Whether nothing traces, watches or transforms a call on them."""
    return (
        all(type(each) in PLAIN and (each is None or each.layout == torch.strided) for each in tensors)
        and not (torch._C._is_tracing() or torch._C._are_functorch_transforms_active())
        and all(each is None or torch._C._has_storage(each) for each in tensors)
        and not any(each.is_neg() or each.is_conj() or each._is_zerotensor() for each in tensors if each is not None)
        and forward_ad._current_level < 0
        and (allows_modes or not torch._C._len_torch_dispatch_stack())
    )
