"""What a random op needs so that one seed gives one result."""

import contextlib
import threading
from collections.abc import Iterator, Sequence
from typing import Any

import torch

_turn = threading.RLock()  # torch's generators belong to the whole process


@contextlib.contextmanager
def keeping_generators() -> Iterator[None]:
    """So that the reference's seed does not become the caller's."""
    if torch.cuda.is_available():
        torch.cuda.init()  # until then it has no generators, and only notes a seed for later
    generators = [torch.default_generator, *torch.cuda.default_generators]
    generators += [torch.mps._get_default_mps_generator()] if torch.backends.mps.is_available() else []
    with _turn:
        copies = [generator.clone_state() for generator in generators]
        try:
            yield
        finally:
            for generator, copy in zip(generators, copies, strict=True):
                # The state is a real tensor, even when tracing or differentiating.
                with torch.utils._python_dispatch._disable_current_modes(), torch._C._DisableFuncTorch():
                    generator.set_state(copy.get_state())


def differentiate_mask(operator: Any, place: int, library: torch.library.Library) -> None:
    """For an operator that scales each element of its argument at `place` by a factor that the others decide.

    Its gradient is the same call on the upstream gradient, so both have the same mask, whoever has drawn it.
    """

    def save(ctx: Any, inputs: Sequence[Any], output: torch.Tensor) -> None:
        ctx.before, ctx.after = inputs[:place], inputs[place + 1 :]

    def backward(ctx: Any, grad: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        return *[None] * len(ctx.before), operator(*ctx.before, grad, *ctx.after), *[None] * len(ctx.after)

    torch.library.register_autograd(operator, backward, setup_context=save, lib=library)
