"""A case in words: `x = float32[3, 17] (transposed), ids = int64[3] holding [4, 0, 4], eps = 0.01`."""

from collections.abc import Mapping
from typing import Any

import torch

from kernelmill.spec.case import ABSENT, Case
from kernelmill.spec.model import Spec
from kernelmill.verify.cases.layouts import DENSE
from kernelmill.verify.cases.values import NAN, UNIT, UNUSED_NAN

_MOST_SHOWN = 12
_RANGE_WORDS = {
    NAN: "with one NaN",
    UNUSED_NAN: "with NaN where the reference ignores it",
    "zeros": "with zeros and rows of zeros",
    "all-zero": "all zeros",
    "peaks": "with ties and rows of zeros",
    "tails": "every order of magnitude",
    "full": "its dtype's whole range",
    "marked": "some values from `also`",
    "all-marked": "only values from `also`",
}


def in_words(spec: Spec, case: Case, inputs: Mapping[str, Any] | None = None) -> str:
    """With `inputs`, the values of its indices and lengths too."""
    parts = []
    for name, shape in spec.shapes(case).items():
        layout, within = case.layouts.get(name, DENSE), case.ranges.get(name, UNIT)
        traits = [layout] * (layout != DENSE) + [_RANGE_WORDS.get(within, f"{within} values")] * (within != UNIT)
        tensor = f"{spec.tensors[name].dtype_in(case.dtype)}{shape}" + f" ({', '.join(traits)})" * bool(traits)
        if inputs and spec.tensors[name].fixed_dtype in ("int32", "int64") and inputs[name] is not None:
            tensor += _holding(inputs[name])
        parts.append(f"{name} = {None if within == ABSENT else tensor}")
    return ", ".join(parts + [f"{name} = {value!r}" for name, value in case.scalars.items()])


def _holding(values: torch.Tensor) -> str:
    if values.numel() <= _MOST_SHOWN:
        return f" holding {values.tolist()}" * bool(values.numel())
    first = ", ".join(map(str, values.flatten()[: _MOST_SHOWN // 2].tolist()))
    return f" holding [{first}, ...] from {values.min()} to {values.max()}"
