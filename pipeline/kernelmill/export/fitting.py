"""Fits the regions in which each kernel beats torch to a survey, and checks them on points that it has held back."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import pairwise

import numpy as np

from kernelmill.export.runtime.regions import Features, Leaf, Regions, Split, Tree, holds, key_of, leaf_of, unseen_in
from kernelmill.records.survey import Glance

_HELD_BACK = 3  # one in so many
_FEWEST_FITTED, _FEWEST_CHECKED = 6, 2  # in a region with a kernel; with 3 and 1, 1.7x as many unseen calls lose
_ROUNDS = 4
_LEAST_GAIN = 0.02
_LOSS, _NOISE_US = 1.02, 1.0
_FAR = 0.3  # where a gain stops counting while the tree grows: it matters more who wins than by how much


@dataclass(frozen=True, eq=False)
class Sample:
    features: Features
    torch: Glance
    kernels: Mapping[int, Glance]  # by route
    is_workload: bool = False

    def gain(self, route: int, in_graph: bool) -> float:
        """The logarithm of its speed-up; -inf if it is slower beyond the noise.

        Outside a graph it has to win both ways: a host that runs ahead of the GPU waits only for that. Torch is timed
        through the package, whose guards have cost the host enough already, so there no noise is allowed for.
        """
        if route not in self.kernels:
            return -math.inf
        ours, theirs = [self.kernels[route].gpu_us], [self.torch.gpu_us]
        if not in_graph:
            ours.append(self.kernels[route].wall_us)
            theirs.append(max(self.torch.wall_us - _NOISE_US, min(self.torch.wall_us, self.torch.gpu_us)))
        if any(own > _LOSS * other + _NOISE_US for own, other in zip(ours, theirs, strict=True)):
            return -math.inf
        return math.log(sum(theirs) / sum(ours))


def fit(samples: Sequence[Sample], routes: Sequence[int], *, in_graph: bool) -> Regions:
    """A point that was held back and is lost joins the others for a new fit. If that does not end, its region goes."""
    fitter = _Fitter(routes, in_graph)
    drawn = [sample for sample in samples if not sample.is_workload]
    held = drawn[::_HELD_BACK]
    for _ in range(_ROUNDS):
        tree = fitter.grow([sample for sample in samples if sample not in held])[0]
        checked, held = held, [sample for sample in held if not fitter.loses(tree, sample)]
        if len(held) == len(checked):
            break
    workloads = {key_of(each.features): fitter.leaf([each], 1)[0].route for each in samples if each.is_workload}
    return Regions(fitter.checked(tree, checked), workloads)


class _Fitter:
    def __init__(self, routes: Sequence[int], in_graph: bool) -> None:
        self._routes, self._in_graph = routes, in_graph

    def grow(self, samples: Sequence[Sample]) -> tuple[Tree, float]:
        """With its summed gain. A split stays only if it adds to that."""
        leaf, gain = self.leaf(samples, _FEWEST_FITTED)
        if not (split := self._best_split(samples)):
            return leaf, gain
        (yes, one), (no, other) = map(self.grow, _parts(samples, *split))
        if one + other <= gain + _LEAST_GAIN * max(len(samples), 2 * _FEWEST_FITTED) / 2 * (leaf.route is not None):
            return leaf, gain
        return Split(*split, yes, no), one + other

    def leaf(self, samples: Sequence[Sample], fewest: int) -> tuple[Leaf, float]:
        gains = {route: sum(each.gain(route, self._in_graph) for each in samples) for route in self._routes}
        best = max(gains, key=gains.__getitem__)
        if len(samples) < fewest or gains[best] < _LEAST_GAIN * len(samples):
            return Leaf(), 0.0
        words = [name for name, value in samples[0].features.items() if isinstance(value, str)]
        return Leaf(best, {name: sorted({str(each.features[name]) for each in samples}) for name in words}), gains[best]

    def loses(self, tree: Tree, sample: Sample) -> bool:
        leaf = leaf_of(tree, sample.features)
        return _serves(leaf, sample) and sample.gain(leaf.route or 0, self._in_graph) == -math.inf

    def checked(self, tree: Tree, held: Sequence[Sample]) -> Tree:
        if isinstance(tree, Split):
            yes, no = map(self.checked, (tree.yes, tree.no), _parts(held, tree.feature, tree.value))
            return yes if yes == no else tree._replace(yes=yes, no=no)
        is_checked = sum(_serves(tree, sample) for sample in held) >= _FEWEST_CHECKED
        return tree if is_checked and not any(self.loses(tree, sample) for sample in held) else Leaf()

    def _best_split(self, samples: Sequence[Sample]) -> tuple[str, float | str] | None:
        """The one that leaves the least variance in the routes' gains, and in whether any of them wins."""
        if len(samples) <= _FEWEST_FITTED:
            return None
        gains = np.array([[each.gain(route, self._in_graph) for route in self._routes] for each in samples])
        targets = np.clip(np.column_stack([gains, gains.max(1)]), -_FAR, _FAR)
        targets[:, -1] = np.where(np.isinf(gains.max(1)), -1, targets[:, -1])
        targets -= targets.mean(0)

        def explained(split: tuple[str, float | str]) -> float:
            yes = np.array([holds(each.features[split[0]], split[1]) for each in samples])
            return float((targets[yes].sum(0) ** 2).sum() * (1 / yes.sum() + 1 / (~yes).sum()))

        return max(_splits(samples), key=explained, default=None)


def _serves(leaf: Leaf, sample: Sample) -> bool:
    return leaf.route is not None and not unseen_in(leaf, sample.features)


def _splits(samples: Sequence[Sample]) -> Iterator[tuple[str, float | str]]:
    """Of splits that part the samples alike, the first is taken, so the size of the whole call comes first."""
    for name in sorted(samples[0].features, key=lambda name: name != "all sizes"):
        values = {each.features[name] for each in samples}
        numbers = sorted(value for value in values if not isinstance(value, str))
        yield from ((name, math.sqrt(low * high)) for low, high in pairwise(numbers))
        yield from ((name, word) for word in sorted(map(str, values)) if not numbers and len(values) > 1)


def _parts(samples: Sequence[Sample], feature: str, value: float | str) -> list[list[Sample]]:
    return [[each for each in samples if holds(each.features[feature], value) == side] for side in (True, False)]
