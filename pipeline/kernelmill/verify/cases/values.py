"""Draws the values of an input."""

import torch

from kernelmill.spec.inputs import Index, TensorInput

UNIT = "unit"

_RANGES = {
    "real": [UNIT, "small", "large", "shifted", "mixed", "tied"],
    "logits": [UNIT, "small", "large", "sunken", "masked"],
    "positive": [UNIT, "small", "large"],
    "probabilities": [UNIT, "peaked"],
}
_SCALES = {"small": 1e-3, "large": 1e3, "peaked": 5.0}


def ranges_of(tensor: TensorInput) -> list[str]:
    if isinstance(tensor.values, Index) or tensor.dtype == "bool":
        return [UNIT]
    return [UNIT, "large", "tied"] if "int" in (tensor.dtype or "") else _RANGES[tensor.values]


def draw(kind: str, within: str, shape: list[int], dtype: torch.dtype, generator: torch.Generator) -> torch.Tensor:
    """`kind` is the spec's word for the values, and `within` one of its ranges."""
    if not dtype.is_floating_point:
        # Large integers are beyond float16 and float32, and a product of two still fits.
        reach = {"large": max(2 ** (4 * dtype.itemsize - 2), 100), "tied": 2}.get(within, 100)
        low = 1 if kind == "positive" else -reach if dtype.is_signed else 0
        low, high = (0, 1) if dtype == torch.bool else (low, reach)
        return draw_integers(low, high + 1, shape, generator).to(dtype)

    limits = torch.finfo(dtype)
    wide = torch.float64 if dtype == torch.float64 else torch.float32
    values = torch.randn(shape, dtype=wide, generator=generator, device=generator.device).mul_(_SCALES.get(within, 1))
    far = min(1000.0, limits.max / 4)
    if within == "shifted":
        values.mul_(max(1.0, far * limits.eps)).add_(far)
    elif within == "sunken":
        values.mul_(max(3.0, far * limits.eps)).sub_(far)
    elif within == "tied":
        values.mul_(1.5).round_()  # a few small integers: equal values, and exact zeros
    elif within == "mixed":
        exponents = torch.rand(shape[:1] + [1] * (len(shape) - 1), generator=generator, device=generator.device)
        values.mul_(10 ** (6 * exponents - 3))
    if kind == "positive":
        values.abs_().clamp_(min=limits.tiny)
    elif kind == "probabilities":
        values = values.softmax(-1)
    values.clamp_(-limits.max, limits.max)
    if within == "masked" and values.ndim and values.numel() and dtype != torch.float8_e4m3fn:
        values.masked_fill_(_holes(shape, generator), -torch.inf)
    return values.to(dtype)


def draw_integers(low: int, high: int, shape: list[int], generator: torch.Generator) -> torch.Tensor:
    return torch.randint(low, high, shape, generator=generator, device=generator.device)


def _holes(shape: list[int], generator: torch.Generator) -> torch.Tensor:
    """Scattered places, and in every other row all places before some point; never a whole row."""
    length = shape[-1]
    places = torch.arange(length, device=generator.device)
    kept = draw_integers(length // 2, length, [*shape[:-1], 1], generator)
    leading = torch.arange(kept.numel(), device=generator.device).view(kept.shape) % 2 == 0
    scattered = torch.rand(shape, generator=generator, device=generator.device) < 0.3
    return (scattered | (leading & (places < kept))) & (places != kept)
