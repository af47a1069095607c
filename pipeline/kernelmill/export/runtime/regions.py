"""Where in an op's domain a kernel beats torch: a decision tree over a call's features. It imports no torch."""

import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

Features = dict[str, float | str]  # numbers are ordered, and words are not


class Leaf(NamedTuple):
    route: int | None = None  # None: torch
    seen: Mapping[str, Collection[str]] = {}  # by feature, the words that the route has been timed with here


class Split(NamedTuple):
    feature: str
    value: float | str
    yes: "Leaf | Split"  # the feature is at most that number, or is that word
    no: "Leaf | Split"


Tree = Leaf | Split


@dataclass(frozen=True)
class Regions:
    tree: Tree
    workloads: Mapping[str, int | None] = field(default_factory=dict)  # by `key_of`; they were timed themselves

    def route_for(self, features: Features) -> int | str:
        """Its place, or why torch serves the call."""
        if (key := key_of(features)) in self.workloads:
            route = self.workloads[key]
            return "it was as fast or faster on this workload" if route is None else route
        leaf = leaf_of(self.tree, features)
        if leaf.route is None:
            return "no kernel was reliably faster on calls of about this size"
        for name in unseen_in(leaf, features):
            return f"no call of about this size was timed with {name} = {features[name]}"
        return leaf.route


def features_of(
    sizes: Mapping[str, int],
    shapes: Collection[Sequence[str]],
    dtype: str,
    scalars: Mapping[str, Any],
    layouts: Mapping[str, str],
) -> Features:
    """A kernel's speed jumps where an input's last dimension passes a power of two, or loses its alignment.

    `shapes` are the spec's. The two dtypes of 16 bits count as one.
    """
    found: Features = {**sizes, "all sizes": math.prod(sizes.values()), "dtype": dtype.replace("bfloat16", "float16")}
    for axis in sorted(sizes.keys() & {shape[-1] for shape in shapes if shape}):
        found[f"{axis} of a power of two"] = round(sizes[axis] / 2 ** max(sizes[axis] - 1, 0).bit_length(), 4)
        found[f"the alignment of {axis}"] = "odd" if sizes[axis] % 16 else "16"
    found |= {name: repr(value) for name, value in scalars.items()}
    return found | {f"the layout of {name}": layout for name, layout in layouts.items()}


def layout_of(shape: Sequence[int], strides: Sequence[int]) -> str:
    steps = [(size, stride) for size, stride in zip(shape, strides, strict=True) if size > 1]
    if all(stride == math.prod(size for size, _ in steps[at + 1 :]) for at, (_, stride) in enumerate(steps)):
        return "contiguous"
    if not all(stride for _, stride in steps):
        return "broadcast"
    return "rows" if steps[-1][1] == 1 else "transposed" if any(stride == 1 for _, stride in steps) else "strided"


def key_of(features: Features) -> str:
    return " ".join(str(features[name]) for name in sorted(features))


def holds(feature: float | str, value: float | str) -> bool:
    return feature == value if isinstance(feature, str) or isinstance(value, str) else feature <= value


def leaf_of(tree: Tree, features: Features) -> Leaf:
    while isinstance(tree, Split):
        tree = tree.yes if holds(features.get(tree.feature, 1), tree.value) else tree.no
    return tree


def unseen_in(leaf: Leaf, features: Features) -> list[str]:
    return [name for name, words in leaf.seen.items() if name in features and features[name] not in words]
