"""Plants NaN in an input: in one place that the result depends on, or wherever the reference takes no notice of it."""

import contextlib
from collections.abc import Iterator

import torch

from kernelmill.errors import SpecError
from kernelmill.execution.devices.storage import same_bits
from kernelmill.execution.worker.backward import forward_only
from kernelmill.verify.cases.values import NAN
from kernelmill.verify.oracle.reference import Inputs, Reference, is_float

_TRIES = 6


def places_for_nan(reference: Reference, inputs: Inputs, name: str, within: str, seed: int) -> torch.Tensor | None:
    """A mask of the input's shape; None if it has no such place.

    A kernel that is right with a NaN in any one unused place is right with all of them, and luck then plays no part.
    """
    given = inputs[name]
    if not given.numel():
        return None
    generator = torch.Generator(given.device).manual_seed(seed)
    is_input, clean = name in reference.spec.inputs, reference.returned(inputs)
    unused = _without_gradient(reference, forward_only(inputs), name, generator) if is_input else given == 0
    if within == NAN:
        candidates = list(_single(~unused if not unused.all() else unused, generator))
    else:
        whole_rows = unused.all(-1, keepdim=True).expand_as(unused)
        candidates = [mask for mask in (unused, whole_rows, *_single(unused, generator)) if mask.any()]
    for mask in candidates:
        with contextlib.suppress(SpecError):
            results = reference.returned(inputs | {name: with_value(given, mask, torch.nan)})
            is_same = all(a.shape == b.shape and same_bits(a, b) for a, b in zip(results, clean, strict=True))
            if is_same != (within == NAN):
                return mask
    return candidates[0] if within == NAN and is_input else None


def with_value(given: torch.Tensor, places: torch.Tensor, value: float) -> torch.Tensor:
    return given.double().masked_fill(places, value).to(given.dtype)


def _without_gradient(reference: Reference, inputs: Inputs, name: str, generator: torch.Generator) -> torch.Tensor:
    """Nor with the signs turned, which tells padding from what a ReLU has cut off. All, if autograd cannot tell."""
    unused = torch.ones_like(inputs[name], dtype=torch.bool)
    for sign in 1, -1:
        with contextlib.suppress(SpecError, RuntimeError), torch.enable_grad():
            leaf = (inputs[name].double() * sign).requires_grad_()
            results = reference.returned(inputs | {name: leaf.to(inputs[name].dtype)})
            results = [result for result in results if is_float(result) and result.requires_grad]
            upstream = [torch.rand(r.shape, generator=generator, device=r.device).add_(1).to(r.dtype) for r in results]
            unused &= torch.autograd.grad(results, leaf, upstream)[0] == 0
    return unused


def _single(mask: torch.Tensor, generator: torch.Generator) -> Iterator[torch.Tensor]:
    """Some of its places, each as a mask of its own."""
    places = mask.flatten().nonzero()[:, 0]
    for at in torch.randint(max(len(places), 1), [min(len(places), _TRIES)], generator=generator, device=mask.device):
        yield mask.new_zeros(mask.numel()).index_fill_(0, places[at], True).view(mask.shape)
