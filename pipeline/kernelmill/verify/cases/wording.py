"""A case in words: `x = float32[3, 17] (transposed), ids = int64[3] holding [4, 0, 4], eps = 0.01`."""

from collections.abc import Mapping
from typing import Any

import torch

from kernelmill.execution.worker.backward import UPSTREAM
from kernelmill.spec.case import ABSENT, Case, Scenario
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
    "outliers": "with an outlier at one end of each row",
    "near-one": "values near 1",
    "above": "values around 5",
    "below": "values around -5",
    "tails": "every order of magnitude",
    "full": "its dtype's whole range",
    "marked": "some values from `also`",
    "all-marked": "only values from `also`",
}
_LAYOUT_WORDS = {"expanded": "all strides 0, as from y.sum()"}
_SCENARIOS: dict[Scenario, str] = {
    "plain": "",
    "twice": " a second time, under retain_graph",
    "interleaved": " after a second forward call",
    "nested": " after a second forward call and its backward pass",
    "resized": " after a forward and backward pass with other sizes",
    "checkpoint": " under checkpoint(use_reentrant=False)",
    "reentrant": " under checkpoint(use_reentrant=True)",
}


def in_words(spec: Spec, case: Case, inputs: Mapping[str, Any] | None = None) -> str:
    """With `inputs`, the values of its indices and lengths too."""
    parts = []
    for name, shape in spec.shapes(case).items():
        tensor = f"{spec.tensors[name].dtype_in(case.dtype)}{shape}{_traits(case, name)}"
        if inputs and spec.tensors[name].fixed_dtype in ("int32", "int64") and inputs[name] is not None:
            tensor += _holding(inputs[name])
        parts.append(f"{name} = {None if case.ranges.get(name) == ABSENT else tensor}")
    parts += [f"{name} = {value!r}" for name, value in case.scalars.items()]
    if backward := case.backward:
        upstream = f" from an upstream gradient{traits}" if (traits := _traits(case, UPSTREAM)) else ""
        unused = " and ".join(f"output {at + 1}" for at in backward.unused)
        parts.append(f"backward{upstream}" + f" with {unused} unused" * bool(unused) + _SCENARIOS[backward.scenario])
    return ", ".join(parts)


def _traits(case: Case, name: str) -> str:
    layout, within = case.layouts.get(name, DENSE), case.ranges.get(name, UNIT)
    traits = [_LAYOUT_WORDS.get(layout, layout)] * (layout != DENSE)
    traits += [_RANGE_WORDS.get(within, f"{within} values")] * (within != UNIT)
    traits += ["frozen"] if case.backward and name in case.backward.frozen else []
    return f" ({', '.join(traits)})" * bool(traits)


def _holding(values: torch.Tensor) -> str:
    if values.numel() <= _MOST_SHOWN:
        return f" holding {values.tolist()}" * bool(values.numel())
    first = ", ".join(map(str, values.flatten()[: _MOST_SHOWN // 2].tolist()))
    return f" holding [{first}, ...] from {values.min()} to {values.max()}"
