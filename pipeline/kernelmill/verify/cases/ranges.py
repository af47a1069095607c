"""Which ranges of values an input is drawn from, by what its spec says."""

import torch

from kernelmill.spec.case import ABSENT
from kernelmill.spec.inputs import DType, Index, Range, TensorInput
from kernelmill.spec.model import Spec
from kernelmill.verify.cases.values import INTEGER_RANGES, NAN, UNIT, UNUSED_NAN, Drawing

_RANGES = {
    "real": [UNIT, "small", "large", "shifted", "mixed", "tied"],
    "logits": [UNIT, "small", "large", "sunken", "masked"],
    "positive": [UNIT, "small", "large"],
    "probabilities": [UNIT, "peaked"],
}
UPSTREAM_RANGES = [UNIT, "small", "large", "shifted", "zeros"]


def ranges_of(tensor: TensorInput) -> list[str]:
    """Those that are combined with every size, dtype and layout."""
    values = tensor.values
    if isinstance(values, Index):
        ranges = [UNIT, *["repeated"] * (not values.unique), *["marked"] * bool(values.also)]
    elif tensor.dtype == "bool":
        ranges = [UNIT]
    elif isinstance(values, Range):
        ranges = [UNIT, "tails", "repeated"]
    else:
        ranges = [UNIT, "full", "large", "tied"] if "int" in (tensor.dtype or "") else _RANGES[values]
    return ranges + [ABSENT] * tensor.optional


def far_from_zero(spec: Spec) -> dict[str, str]:
    """For the first input, if it may lie there. A rounding of its values then outweighs their differences."""
    first = list(spec.tensors.items())[:1]
    return {name: within for name, tensor in first for within in ("shifted", "sunken") if within in ranges_of(tensor)}


def special_ranges_of(tensor: TensorInput, case_dtype: DType) -> list[str]:
    """Those with values that ops treat specially. Each gets cases of its own."""
    values, is_float = tensor.values, "float" in tensor.dtype_in(case_dtype)
    nans = [NAN, UNUSED_NAN] * (is_float and not tensor.finite)
    if isinstance(values, Index):
        return ["lowest", "highest", *["all-marked"] * bool(values.also)]
    if isinstance(values, Range):
        return ["lowest", "highest", "zeros", "peaks", "tails", *nans]
    if values == "probabilities":
        return ["zeros", "peaks", *nans]
    zeros = ["zeros", "all-zero"] * (values != "positive")
    return [*zeros, "peaks", *(["tails", "outliers", *nans] if is_float else INTEGER_RANGES[:-1])]


def drawing_of(
    tensor: TensorInput,
    within: str,
    shape: list[int],
    dtype: torch.dtype,
    bounds: tuple[float, float] | None,
    seed: int,
) -> Drawing:
    """`bounds` are those that the spec states."""
    values = tensor.values
    if isinstance(values, str):
        return Drawing(values, within, shape, dtype, seed)
    if isinstance(values, Index):
        return Drawing("index", within, shape, dtype, seed, bounds, values.sorted, values.unique, tuple(values.also))
    return Drawing("range", within, shape, dtype, seed, bounds, values.sorted)
