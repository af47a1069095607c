"""Finds, by trying the reference, which of an example's sizes can vary, and which of them vary together."""

import itertools
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch

Place = tuple[str, int]  # an input, and one of its dimensions; or a scalar, with its index in a list or else -1
Change = Mapping[Place, int]

_NAMES = "BHMNKDCSTLPQRUVW"
_STEPS = (1, 2, 4, 8, 16, 32, 64, 128, 256)
_MINIMA = (1, 2, 3, 7, 16, 33, 64, 129, 256, 1024)
_MOST_SPLIT = 6  # places of one size, whose subsets are all tried
_SMALLEST_SIZE = 4  # a smaller number among the scalars is rather a `dim` than a size


@dataclass
class Axis:
    size: int
    places: dict[Place, int]  # each with its multiple of the size
    limits: dict[str, int] = field(default_factory=dict)

    def at(self, size: int) -> Change:
        return {place: size * factor for place, factor in self.places.items()}


def find_axes(inputs: Mapping[str, Any], takes: Callable[[Change], bool]) -> tuple[dict[str, Axis], list[str]]:
    """`takes` says whether the reference runs with those sizes changed. Sizes that cannot vary get no axis.

    Also returns a sentence on each size that could vary, and stays because a right kernel may rely on it.
    """
    by_size: dict[int, list[Place]] = {}
    for name, value in inputs.items():
        for dimension, size in enumerate(value.shape if isinstance(value, torch.Tensor) else ()):
            if size > 1:
                by_size.setdefault(size, []).append((name, dimension))
    numbers = list(_numbers(inputs))
    (axes, notes), stuck = _batch_of_one(inputs, takes), []
    for size, places in by_size.items():
        for group in _groups(inputs, size, places, takes):
            axis, equal = Axis(size, dict.fromkeys(group, 1)), [place for place, value in numbers if value == size]
            # If the reference does not need the number, it may be this size or a block's: then the size stays.
            if (varies := _varies(axis, takes)) and equal:
                notes.append(
                    f"Dimension {group[0][1]} of {group[0][0]} stays {size}, since {equal[0][0]} has that value too. "
                    "To vary it, give an example in which they differ."
                )
            elif varies:
                axes.append(axis)
            elif equal and _varies(following := Axis(size, dict.fromkeys([*group, *equal], 1)), takes):
                axes.append(following)
            else:
                stuck.append(axis)
    for small, large in itertools.combinations(sorted(stuck, key=lambda axis: axis.size), 2):
        joined = Axis(small.size, small.places | dict.fromkeys(large.places, large.size // small.size))
        is_free = not any(joined.places.keys() & axis.places.keys() for axis in axes)
        if is_free and large.size % small.size == 0 and _varies(joined, takes):
            axes.append(joined)
    order = list(inputs)
    axes.sort(key=lambda axis: min((order.index(name), dimension) for name, dimension in axis.places))
    letters = _NAMES[max(4 - len(axes), 0) if len(axes) != 3 else 2 :]
    names = (name for name in itertools.chain(letters, (f"N{at}" for at in itertools.count())) if name not in inputs)
    return dict(zip(names, axes, strict=False)), notes


def _batch_of_one(inputs: Mapping[str, Any], takes: Callable[[Change], bool]) -> tuple[list[Axis], list[str]]:
    """A leading 1 is a batch unless it may mean something else: a single row, or a tensor that is broadcast."""
    shapes = {name: value.shape for name, value in inputs.items() if isinstance(value, torch.Tensor)}
    ones, first = [(name, 0) for name, shape in shapes.items() if len(shape) > 1 and shape[0] == 1], next(iter(shapes))

    def grow(places: list[Place]) -> bool:
        return all(takes(dict.fromkeys(places, size)) for size in (2, 3))

    if (first, 0) not in ones:
        return [], []
    fewer = [[place for place in ones if place != left] for left in ones[1:]]
    is_ambiguous = any(map(grow, [*fewer, ones[:1]] if fewer else []))
    if not is_ambiguous and len(shapes[first]) > 2 and grow(ones):
        return [Axis(1, dict.fromkeys(ones, 1))], []
    note = f"Dimension 0 of {first} stays 1. To have larger batches judged, give an example that has one."
    return [], [note] * (is_ambiguous or grow(ones))


def _groups(
    inputs: Mapping[str, Any], size: int, places: list[Place], takes: Callable[[Change], bool]
) -> Iterator[list[Place]]:
    """Equal sizes are one axis, unless one tensor has the size twice: a square example does not make a square op."""
    if len({name for name, _ in places}) < len(places):
        # Inputs of one shape keep one shape, if they can.
        alike = [
            [other for other in places if (inputs[other[0]].shape, other[1]) == (inputs[name].shape, at)]
            for name, at in places
        ]
        subsets = (
            [list(subset) for count in range(1, len(places)) for subset in itertools.combinations(places, count)]
            if len(places) <= _MOST_SPLIT
            else []
        )
        for group in [*alike, *subsets]:
            if group == places:
                break
            if set(group) < set(places) and _varies(Axis(size, dict.fromkeys(group, 1)), takes):
                places = [place for place in places if place not in group]
                yield group
    yield places


def _varies(axis: Axis, takes: Callable[[Change], bool]) -> bool:
    """Also finds its limits."""

    def steps_by(step: int) -> bool:
        """Twice, since one size may fit by chance."""
        smaller = [size for size in (axis.size - step, axis.size - 2 * step) if size > 0]
        return bool(smaller) and not axis.size % step and all(takes(axis.at(size)) for size in smaller)

    step = next(filter(steps_by, _STEPS), None)
    if not step:
        return False
    sizes = [*(size * step for size in _MINIMA if size * step < axis.size - step), axis.size - step]
    least = next(size for size in sizes if takes(axis.at(size)))
    axis.limits = {key: value for key, value in {"min": least, "multiple_of": step}.items() if value > 1}
    return True


def _numbers(inputs: Mapping[str, Any]) -> Iterator[tuple[Place, int]]:
    for name, value in inputs.items():
        for at, item in enumerate(value) if isinstance(value, list) else [(-1, value)]:
            if type(item) is int and item >= _SMALLEST_SIZE:
                yield (name, at), item
