"""An op's floats as tensors, so that torch.compile does not compile again for each value.

A float that has changed between calls is symbolic there. The compiler can keep it so in arithmetic with a tensor, but
makes it a constant wherever a custom operator takes it.
"""

from collections.abc import Callable, Mapping
from typing import Any

import torch

from kernelmill.export.runtime.limits import Interval


class Boxed:
    """A twin of the op's operator, which takes the floats at those places as tensors on the host."""

    def __init__(
        self,
        library: torch.library.Library,
        name: str,
        schema: str,
        floats: Mapping[int, Interval],
        run: Callable[..., Any],
        outline: Callable[..., Any],
    ) -> None:
        self._floats = floats
        parameters, _, results = schema.partition(" -> ")
        listed = parameters[1:-1].split(", ")
        boxed = [each.replace("Scalar", "Tensor", 1) if at in floats else each for at, each in enumerate(listed)]
        library.define(f"_{name}__boxed({', '.join(boxed)}) -> {results}", tags=[torch.Tag.cudagraph_unsafe])
        self.operator = getattr(getattr(torch.ops, library.ns), f"_{name}__boxed").default

        def unboxed(*values: Any) -> Any:
            return run(*(value.item() if at in floats else value for at, value in enumerate(values)))

        def blanks(*values: Any) -> Any:
            return outline(*(floats[at].low if at in floats else value for at, value in enumerate(values)))

        library.impl(self.operator, unboxed, "CompositeExplicitAutograd")
        torch.library.register_fake(self.operator, blanks, lib=library)

    def __call__(self, *values: Any) -> Any:
        one = torch.ones((), dtype=torch.float64, device="cpu")
        return self.operator(*(one * value if at in self._floats else value for at, value in enumerate(values)))
