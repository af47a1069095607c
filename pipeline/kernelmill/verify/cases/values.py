"""Draws the values of an input. Each way to draw them is called a range.

Each repro script gets a copy of this module.
"""

import math
from dataclasses import dataclass

import torch

UNIT = "unit"
DISTINCT = "distinct"  # indices, as far as there are enough
NAN, UNUSED_NAN = "nan", "unused-nan"  # plain values, until oracle/nans.py has planted NaN among them
# Each is tried if the one before makes the reference's integer arithmetic overflow.
INTEGER_RANGES = ["full", "wide", "past-float32", "large", UNIT]

_SCALES = {"small": 1e-3, "large": 1e3, "peaked": 5.0}
_FAR = 1000.2  # not a float16, so a mean that is rounded to one shows
_ASIDE = 5.0  # its sigmoid is 0.993
_OUTLIER = 12.0  # far above the largest of a long row of normal values
_DECADES = 4  # of the tails, on either side of 1


@dataclass(frozen=True)
class Drawing:
    """All that decides one input's values on a kind of device."""

    kind: str  # the word of the spec's `values`, or "index" or "range"
    within: str
    shape: list[int]
    dtype: torch.dtype
    seed: int
    bounds: tuple[float, float] | None = None
    is_sorted: bool = False
    is_unique: bool = False
    markers: tuple[int, ...] = ()

    def on(self, device: str) -> torch.Tensor:
        within, shape, dtype = self.within, self.shape, self.dtype
        generator = torch.Generator(device).manual_seed(self.seed)
        if not math.prod(shape):
            return torch.empty(shape, dtype=dtype, device=device)
        if not self.bounds:
            drawer = _floats if dtype.is_floating_point else _integers
            values = drawer(self.kind, within, shape, dtype, generator)
        elif self.kind == "index":
            values = _indices(self, int(self.bounds[1]), generator)
        else:
            values = _bounded(within, shape, dtype, *self.bounds, generator)
        return (values.sort().values if self.is_sorted else values).to(dtype)


def _floats(kind: str, within: str, shape: list[int], dtype: torch.dtype, generator: torch.Generator) -> torch.Tensor:
    limits = torch.finfo(dtype)
    wide = torch.float64 if dtype == torch.float64 else torch.float32
    values = torch.randn(shape, dtype=wide, generator=generator, device=generator.device).mul_(_SCALES.get(within, 1))
    far = min(_FAR, limits.max / 4)
    if within == "shifted":
        values.mul_(max(1.0, far * limits.eps)).add_(far)
    elif within == "sunken":
        values.mul_(max(3.0, far * limits.eps)).sub_(far)
    elif within == "near-one":
        values.mul_(max(1 / _FAR, limits.eps)).add_(1)
    elif within in ("above", "below"):
        values.add_(_ASIDE if within == "above" else -_ASIDE)
    elif within == "tied":
        values.mul_(1.5).round_()  # a few small integers: equal values, and exact zeros
    elif within == "mixed":
        values.mul_(10 ** (6 * _uniform(shape[:1] + [1] * (len(shape) - 1), generator) - 3))
    elif within == "tails":
        values = _tails(shape, generator).to(wide)
    elif within == "peaks":
        values = _with_peaks(values, 1.5, generator)
    elif within == "outliers":
        rows = values.view(-1, shape[-1] if shape else 1)
        rows[::2, -1] = rows[1::2, 0] = _OUTLIER
    if kind == "positive":
        values.abs_().clamp_(min=limits.tiny)
    elif kind == "probabilities":
        values = (values.masked_fill_(_holes(shape, generator), -torch.inf) if within == "zeros" else values).softmax(
            -1
        )
    elif within in ("zeros", "all-zero"):
        values = _with_zeros(values, generator) * (within == "zeros")
    values.clamp_(-limits.max, limits.max)
    if within == "masked" and dtype != torch.float8_e4m3fn:
        values.masked_fill_(_holes(shape, generator), -torch.inf)
    return values


def _integers(kind: str, within: str, shape: list[int], dtype: torch.dtype, generator: torch.Generator) -> torch.Tensor:
    if dtype == torch.bool:
        low, high = 0, 1
    else:
        limits = torch.iinfo(dtype)
        # "large" is beyond float16, and a product of two still fits.
        large = max(2 ** (4 * dtype.itemsize - 2), 100)
        reaches = {"full": 2**64, "wide": limits.max // 4, "past-float32": 2**25, "large": large, "tied": 2}
        reach = reaches.get(within, 100)
        reach = reach if within == "full" else min(reach, max(limits.max // 4, 100))
        low, high = 1 if kind == "positive" else max(-reach, limits.min), min(reach, limits.max)
    values = _between(low, high, shape, generator)
    if within == "full" and high - low < values.numel():
        values = _shuffled(
            torch.arange(values.numel(), device=values.device) % (high - low + 1) + low, shape, generator
        )
    elif within in INTEGER_RANGES[:-1]:
        values = _with_ends(values, low, high, generator)
    elif within == "peaks":
        values = _with_peaks(values, max(high * 7 // 8, 1), generator).clamp_(low, high)
    elif within in ("zeros", "all-zero"):
        values = _with_zeros(values, generator) * (within == "zeros")
    return values


def _indices(drawing: Drawing, last: int, generator: torch.Generator) -> torch.Tensor:
    within, shape, count = drawing.within, drawing.shape, math.prod(drawing.shape)
    if drawing.is_unique or (within == DISTINCT and count <= last + 1):  # one from each of as many even stretches
        edges = torch.arange(count + 1, device=generator.device) * (last + 1) // count
        values = edges[:-1] + _between(0, last, [count], generator) % edges.diff()
        if within in ("lowest", "highest"):
            values = torch.arange(count, device=generator.device) + (last + 1 - count) * (within == "highest")
        elif count > 2:
            values[0], values[-1] = 0, last
        values = _shuffled(values, shape, generator)
    else:
        values = _bounded(within, shape, torch.int64, 0, last, generator)
    if within in ("marked", "all-marked"):
        turns = _shuffled(torch.arange(count, device=generator.device), shape, generator)
        markers = torch.tensor(drawing.markers, device=generator.device)[turns % len(drawing.markers)]
        values = markers if within == "all-marked" else markers.where(3 * turns < count - 1, values)
    return values


def _bounded(
    within: str, shape: list[int], dtype: torch.dtype, low: float, high: float, generator: torch.Generator
) -> torch.Tensor:
    if dtype.is_floating_point:
        low, high = _held_within(low, high, dtype)
        values = low + (high - low) * _uniform(shape, generator).double()
    else:
        values = _between(int(low), int(high), shape, generator)
    if within in ("lowest", "highest"):
        return values.fill_(low if within == "lowest" else high)
    if within in ("repeated", "peaks"):
        few = values.flatten()[:3].clone()
        few[:2] = torch.tensor([high, low][: len(few)], dtype=few.dtype)
        values = few[_between(0, len(few) - 1, shape, generator)]
    elif within == "tails":  # every order of magnitude, from whichever value is nearest to zero
        nearest, sweep = min(max(0, low), high), _tails(shape, generator).double() / 10**_DECADES
        steps = torch.where(
            sweep > 0, sweep * (high - nearest or low - nearest), sweep * (nearest - low or nearest - high)
        )
        values = (steps if dtype.is_floating_point else steps.clamp(-(2.0**62), 2.0**62).long()) + nearest
    elif within == "zeros":
        values = _with_zeros(values, generator)
    return _with_ends(values.clamp(low, high), low, high, generator)


def _held_within(low: float, high: float, dtype: torch.dtype) -> tuple[float, float]:
    """The outermost values of the dtype between the bounds; its nearest, if there is none."""
    limits = torch.finfo(dtype)
    wanted = torch.tensor([low, high], dtype=torch.float64).clamp(-limits.max, limits.max)
    nearest, step = wanted.to(dtype).double(), limits.eps * wanted.abs().clamp(min=limits.tiny)
    inward = torch.tensor([1.0, -1.0], dtype=torch.float64)
    for share in 0.25, 0.5, 1:
        moved = (wanted + inward * share * step).to(dtype).double()
        nearest = nearest.where((nearest - wanted) * inward >= 0, moved)
    first, last = (nearest if nearest[0] <= nearest[1] else wanted.to(dtype).double()).tolist()
    return first, last


def _tails(shape: list[int], generator: torch.Generator) -> torch.Tensor:
    """Every order of magnitude with each sign. A row keeps to one sign and few sizes, so that none is hidden."""
    length = shape[-1] if len(shape) > 1 else 1
    rows = math.prod(shape) // length
    turns = torch.arange(rows, device=generator.device)[:, None]
    shares = (turns // 2 + _uniform([rows, length], generator)) / math.ceil(rows / 2)
    return (10 ** (_DECADES * (2 * shares - 1)) * (1 - turns % 2 * 2)).view(shape)


def _with_peaks(values: torch.Tensor, peak: float, generator: torch.Generator) -> torch.Tensor:
    """Rows in turn: their highest and lowest values all along; each in only a few places, near and far apart; zeros."""
    rows = values.clamp(-peak, peak).reshape(-1, values.shape[-1] if values.ndim else 1)
    sparse, length = rows[1::4], rows.shape[1]
    sparse.copy_(sparse / 2)
    for value, parity in (-peak, 0), (peak, 2):
        first = _between(0, length // 3, [len(sparse), 1], generator) // 4 * 4 + parity
        apart = torch.tensor([0, 1, 1 << max(length.bit_length() - 3, 0), length // 8 * 4], device=values.device)
        sparse.scatter_(1, (first + apart).clamp_(max=length - 1), value)
    rows[2::4] = 0
    return rows.view(values.shape)


def _with_zeros(values: torch.Tensor, generator: torch.Generator) -> torch.Tensor:
    """Scattered, with either sign. Every fourth row is all zeros, and another is one value throughout."""
    rows = (values * (_uniform(list(values.shape), generator) > 0.3)).reshape(
        -1, values.shape[-1] if values.ndim else 1
    )
    rows[1::4] = 0
    rows[3::4] = values.reshape(rows.shape)[3::4, :1]
    return rows.view(values.shape)


def _with_ends(values: torch.Tensor, low: float, high: float, generator: torch.Generator) -> torch.Tensor:
    if (count := values.numel()) > 2:
        at, apart = _between(0, count - 2, [2], generator)
        values.view(-1)[at], values.view(-1)[(at + 1 + apart) % count] = low, high
    return values


def _holes(shape: list[int], generator: torch.Generator) -> torch.Tensor:
    """Scattered places, and in every other row all places before some point; never a whole row.

    In the first row that point lies near the end.
    """
    if not shape:
        return torch.zeros((), dtype=torch.bool, device=generator.device)
    length = shape[-1]
    places = torch.arange(length, device=generator.device)
    kept = _between(length // 2, length - 1, [*shape[:-1], 1], generator)
    kept.view(-1)[0] = length - 1 - kept.view(-1)[0] % (length // 64 + 1)
    leading = torch.arange(kept.numel(), device=generator.device).view(kept.shape) % 2 == 0
    return ((_uniform(shape, generator) < 0.3) | (leading & (places < kept))) & (places != kept)


def _shuffled(values: torch.Tensor, shape: list[int], generator: torch.Generator) -> torch.Tensor:
    return values[torch.randperm(len(values), generator=generator, device=generator.device)].view(shape)


def _between(low: int, high: int, shape: list[int], generator: torch.Generator) -> torch.Tensor:
    """`high` too, unless it is the highest int64."""
    return torch.randint(low, min(high + 1, 2**63 - 1), shape, generator=generator, device=generator.device)


def _uniform(shape: list[int], generator: torch.Generator) -> torch.Tensor:
    return torch.rand(shape, generator=generator, device=generator.device)
