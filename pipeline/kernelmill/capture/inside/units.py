"""What has been charged so far in one process, by op, module or function and by signature."""

import json
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import torch

from kernelmill.capture.inside.costs import Costs, bytes_of, tensors_in


@dataclass
class Unit:
    """The calls of one op, module or function with one signature. `facts` are those of `capture.found.Unit`."""

    facts: dict[str, Any]
    calls: int = 0
    least_bytes: list[int] = field(default_factory=lambda: [0, 0])  # over all calls, forward and backward
    costs: tuple[Costs, Costs] = field(default_factory=lambda: (Costs(), Costs()))

    def count(self, given: Any, result: Any) -> None:
        """A checkpoint's second call is part of the backward pass."""
        if torch._C._current_autograd_node() is None:
            with torch._C.DisableTorchFunction():
                inputs, outputs = tensors_in(given), tensors_in(result)
                moved, trained = bytes_of([*inputs, *outputs]), bytes_of(each for each in inputs if each.requires_grad)
            self.calls += 1
            self.least_bytes[0] += moved
            self.least_bytes[1] += moved + trained

    def as_data(self) -> dict[str, Any]:
        costs = [[cost.as_data() for cost in own.known.values()] for own in self.costs]
        return self.facts | {"calls": self.calls, "least_bytes": self.least_bytes, "costs": costs}


class Units:
    def __init__(self) -> None:
        self._known: dict[Any, Unit] = {}
        self._taken: list[Unit] = []  # kept alive, since a forked child must not free its parent's CUDA events

    def __bool__(self) -> bool:
        return bool(self._known)

    def of(
        self, name: str, kind: str, values: Mapping[str, Any], dtype: torch.dtype | None = None, apart: str = ""
    ) -> Unit:
        with torch._C.DisableTorchFunction():
            own = {name: described(value, dtype) for name, value in values.items()}
        key = name, kind, repr(own), apart
        return self._known.get(key) or self._known.setdefault(key, Unit({"name": name, "kind": kind, "values": own}))

    def take(self) -> list[Unit]:
        """Those that have not been taken before."""
        units, self._known = list(self._known.values()), {}
        self._taken += units
        return units


def numbered(given: Any) -> dict[str, torch.Tensor]:
    return {str(at): tensor for at, tensor in enumerate(tensors_in(given)[:3])}


def described(value: Any, dtype: torch.dtype | None = None) -> Any:
    """As JSON's types, whatever the script has passed."""
    if not isinstance(value, torch.Tensor):
        return {"value": json.loads(json.dumps(value, default=_plain))}
    own = str(dtype if dtype and value.is_floating_point() else value.dtype).removeprefix("torch.")
    is_plain = value.layout == torch.strided and not value.is_nested
    shape, strides = (list(value.shape), list(value.stride())) if is_plain else ([], [])
    return {"shape": shape, "strides": strides, "dtype": own, "is_trained": value.requires_grad}


def _plain(value: Any) -> Any:
    return value.tolist() if hasattr(type(value), "tolist") else type(value).__name__
