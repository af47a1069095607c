"""Finds what an example's integer inputs are: indices, slots, lengths or offsets, as a spec's `values` says it.

It claims nothing that could make a right kernel fail. An input that it leaves out keeps the example's values.
"""

import itertools
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch

from kernelmill.authoring.derive.probe import Inputs, Limit, Probe
from kernelmill.spec.expression import evaluate

Sizes = dict[str, int]
Values = dict[str, Any]  # as in a spec

KEYS = "values: {index: AXIS} with `unique`, `sorted` or `also: [-1]`, or values: {range: [1, AXIS]}"

_MOST_MARKERS = 2
_LARGEST_PAGE = 512
_LOWEST_LENGTHS = (1, 2, 3)


@dataclass(frozen=True)
class Sample:
    """One call of a reference, and the way to others of its kind."""

    run: Callable[[Inputs], Any]
    blanks_at: Callable[[Sizes], Inputs]  # its inputs at other sizes, with any values
    sizes: Sizes
    limits: Mapping[str, Mapping[str, int]]  # by axis, its `min` and `multiple_of`
    integers: Mapping[str, torch.Tensor]  # on the CPU
    drawn: Collection[str] = ()  # those whose values are independent draws, so that two equal slots show no intent


def integer_values(sample: Sample) -> tuple[dict[str, Values], str | None]:
    """By input. They may hold only while one axis keeps its size, such as a page's that the reference divides by."""
    found = _values(sample)
    pages = [axis for axis, size in sample.sizes.items() if size <= _LARGEST_PAGE]
    for axis in pages if found.keys() < sample.integers.keys() else ():
        if (pinned := _values(_without(sample, axis))).keys() == sample.integers.keys():
            return pinned, axis
    return found, None


def _without(sample: Sample, axis: str) -> Sample:
    return replace(
        sample,
        sizes={other: size for other, size in sample.sizes.items() if other != axis},
        blanks_at=lambda sizes: sample.blanks_at(sizes | {axis: sample.sizes[axis]}),
    )


def _values(sample: Sample) -> dict[str, Values]:
    offsets = {name: found for name in sample.integers if (found := _as_offsets(sample, name))}
    for keeps_minima in False, True:
        sizes = [_small_sizes(sample, turn, keeps_minima) for turn in (0, 1)]
        probes = [_probe(sample, each, offsets) for each in sizes]
        if all(probe.outcome({}) is not None for probe in probes):
            return _Study(sample, sizes, probes, offsets).values()
    return {}


def _small_sizes(sample: Sample, turn: int, keeps_minima: bool) -> Sizes:
    """The two turns have no size in common, and put the axes in opposite orders."""
    sizes = {}
    for at, axis in enumerate(list(sample.sizes)[:: -1 if turn else 1]):
        step, least = sample.limits.get(axis, {}).get("multiple_of", 1), sample.limits.get(axis, {}).get("min", 1)
        sizes[axis] = (3 + turn + 2 * at + (least // step if keeps_minima else 0)) * step
    return sizes


def _probe(sample: Sample, sizes: Sizes, offsets: Mapping[str, Values]) -> Probe:
    blanks = sample.blanks_at(sizes)
    ends = {name: [evaluate(end, sizes) for end in found["range"]] for name, found in offsets.items()}
    even = {name: torch.linspace(lo, hi, len(blanks[name]), dtype=torch.float64) for name, (lo, hi) in ends.items()}
    return Probe(sample.run, blanks, {name: values.to(blanks[name].dtype) for name, values in even.items()})


def _as_offsets(sample: Sample, name: str) -> Values | None:
    """They ascend to the number of rows of a packed tensor, which is not one that has a row for each of them."""
    own, blanks = sample.integers[name], sample.blanks_at(sample.sizes)
    if own.ndim != 1 or len(own) < 2 or own[0] < 0 or own[0] == own[-1] or bool((own.diff() < 0).any()):
        return None
    others = _small_sizes(sample, 0, keeps_minima=False), _small_sizes(sample, 1, keeps_minima=False)
    for other, blank in blanks.items():
        for at, size in enumerate(blank.shape[:2] if isinstance(blank, torch.Tensor) and other != name else ()):
            if size == own[-1] != len(own) and (not at or blank.shape[0] == 1):
                points = [(sizes, sample.blanks_at(sizes)[other].shape[at]) for sizes in (sample.sizes, *others)]
                if (total := _formula(points, shifts=[0])) is not None:
                    return {"range": [min(int(own[0]), 1), total], "sorted": True}
    return None


class _Study:
    def __init__(self, sample: Sample, sizes: list[Sizes], probes: list[Probe], offsets: dict[str, Values]) -> None:
        self._sample, self._sizes, self._probes, self._offsets = sample, sizes, probes, offsets
        self._probe = probes[0]
        scalars = sample.blanks_at(sample.sizes).values()
        self._numbers = [value for value in scalars if type(value) is int]

    def values(self) -> dict[str, Values]:
        """Inputs that may depend on each other are drawn apart only if that is safe for all of them."""
        integers = self._sample.integers
        found = {name: values for name, values in self._offsets.items() if not self._is_capped(name, values)}
        found |= {name: values for name in integers if name not in self._offsets and (values := self._bounded(name))}
        ranges = [name for name, values in found.items() if "range" in values]
        highest = {name: self._highest(values) for name, values in found.items() if name not in self._offsets}
        is_padded = any("also" in values for values in found.values())  # with lengths, only past them
        if found.keys() < integers.keys() or len(ranges) + is_padded > 1:
            found = {name: values for name, values in found.items() if values.keys() == {"index"}}
        return found if self._probe.outcome({name: highest[name] for name in found if name in highest}) else {}

    def _highest(self, values: Values) -> int:
        end = values["index"] if "index" in values else values["range"][1]
        return int(evaluate(end, self._sizes[0])) - ("index" in values)

    def _bounded(self, name: str) -> Values | None:
        if not (own := self._sample.integers[name]).numel():
            return None
        limits = [limit for probe in self._probes if (limit := probe.limit(name, int(own.max())))]
        if len(limits) < len(self._probes):
            return None
        points = [(sizes, limit.highest) for sizes, limit in zip(self._sizes, limits, strict=True)]
        count, highest = _formula([(sizes, top + 1) for sizes, top in points], [0]), _formula(points, [0, -1, 1])
        is_length = limits[0].is_silent and isinstance(count, int)
        if count is not None and not is_length and self._probe.outcome({name: 0}):
            return self._as_index(name, count, limits[0])
        return None if highest is None else self._as_length(name, highest)

    def _as_index(self, name: str, count: str | int, limit: Limit) -> Values | None:
        own, probe, size = self._sample.integers[name], self._probe, evaluate(count, self._sample.sizes)
        inside = own[(own >= 0) & (own < size)]
        markers = own[(own < 0) | (own >= size)].unique().tolist()
        # A negative index that counts from the end, or that is clamped, is not one that a kernel has to skip.
        alike = [(marker, other) for marker in markers for other in {0, marker % (limit.highest + 1)}]
        if len(markers) > _MOST_MARKERS or not all(probe.tells_apart(name, *pair) for pair in alike):
            return None
        values: Values = {"index": count, **({"also": markers} if markers else {})}
        is_distinct = len(inside.unique()) == len(inside)
        if own.numel() > 1 and probe.is_overwritten_through(name, limit.highest):
            if own.numel() > size or not (is_distinct or name in self._sample.drawn):
                return None
            values["unique"] = True
        if not markers and name not in self._sample.drawn and _ascends(own):
            values["sorted"] = True
        return values

    def _as_length(self, name: str, highest: str | int) -> Values | None:
        own = self._sample.integers[name]
        least, most = int(own.min()), int(own.max())
        if least < 0 or most > evaluate(highest, self._sample.sizes):
            return None
        usable = (low for low in _LOWEST_LENGTHS if low >= least or self._probe.is_defined(name, low))
        if (lowest := next(usable, None) if least else 0) is None:
            return None
        values: Values = {"range": [lowest, highest]}
        if own.ndim > 1 and own.shape[-1] > 1:  # such as a start and an end in each row
            return None
        return None if self._is_capped(name, values) else values

    def _is_capped(self, name: str, values: Values) -> bool:
        """Whether a scalar may promise the kernel that no length is greater, as a `max_seqlen` does."""
        own = self._sample.integers[name]
        longest = int((own.diff(prepend=own.new_zeros(1)) if "sorted" in values else own).max())
        return any(longest <= number < evaluate(values["range"][1], self._sample.sizes) for number in self._numbers)


def _ascends(values: torch.Tensor) -> bool:
    """Not as `arange` does, which is only the easiest way to write distinct indices."""
    steps = values.diff() if values.ndim and values.shape[-1] > 2 else values.new_zeros(1)
    return bool((steps >= 0).all() and steps.any() and (steps != 1).any())


def _formula(points: Sequence[tuple[Sizes, int]], shifts: Sequence[int]) -> str | int | None:
    """The simplest arithmetic on axes that gives each number at its sizes."""
    sizes, number = points[0]
    if all(other == number for _, other in points):
        return number
    for shift in shifts:
        for term in _terms(sizes, number - shift):
            text = f"{term} {'+' if shift > 0 else '-'} {abs(shift)}" if shift else term
            if all(evaluate(text, each) == wanted for each, wanted in points):
                return text
    return None


def _terms(sizes: Sizes, number: int) -> Iterator[str]:
    for text in *sizes, *map("*".join, itertools.combinations(sizes, 2)):
        if not number % (value := int(evaluate(text, sizes))):
            yield text if number == value else f"{number // value}*{text}"
        elif number > 0 and not value % number:
            yield f"{text}//{value // number}"
    for one, other in itertools.permutations(sizes, 2):
        yield from (f"{one} + {other}", f"{one} - {other}", f"{one} - {other} + 1")
