"""Finds which of a script's numbers are axes, by changing them and seeing what follows and what still runs."""

import bisect
import contextlib
import itertools
import math
import re
import time
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from fractions import Fraction
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from kernelmill.authoring.derive.calls import Builder, Call, is_index
from kernelmill.authoring.derive.program import Program
from kernelmill.spec.expression import evaluate
from kernelmill.spec.model import Workload

Place = tuple[str, int]  # an input, and one of its dimensions
Sizes = dict[Place, int]
Group = tuple[int, ...]  # knobs that have to change together

_LARGEST_SETTING = 16  # a number this small that shapes only a model's parameters, such as a filter's width, is fixed
_MOST_REAL_ELEMENTS = 2**24
_MOST_GROUPS_TRIED, _LARGEST_STEP = 64, 1024
_SECONDS = 45  # for the whole search; what it has not shown by then to vary stays fixed
_PRIMES = (2, 3, 5, 7, 11, 13)
_ROOMY = 2**10  # how much more a pool grows, so that it still has a slot for each token


@dataclass(frozen=True)
class Axes:
    sizes: dict[str, int]  # in the script
    knobs: dict[int, str]
    homes: dict[str, Place]  # where each can be read off the inputs
    shapes: dict[str, list[str | int]]
    limits: dict[str, dict[str, int]]
    is_complete: bool

    def values(self, program: Program, sizes: Mapping[str, int]) -> list[int]:
        """Of every knob."""
        return [sizes[self.knobs[at]] if at in self.knobs else knob.value for at, knob in enumerate(program.knobs)]


class _CheckingBiases(TorchFunctionMode):
    """Without values, a convolution takes a bias of any length."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if re.fullmatch(r"conv(_transpose)?\dd", getattr(func, "__name__", "")):
            given = dict(zip(("input", "weight", "bias"), args, strict=False)) | (kwargs or {})
            if given.get("bias") is not None and len(given["bias"]) != result.shape[1 - given["weight"].ndim]:
                raise ValueError("the convolution's bias has another length than its channels")
        return result


def find_axes(program: Program, build: Builder) -> Axes:
    return _Search(program, build).run()


class _Search:
    def __init__(self, program: Program, build: Builder) -> None:
        self._program, self._build, self._device = program, build, "meta"
        self._deadline = time.monotonic() + _SECONDS
        self._values = [knob.value for knob in program.knobs]
        self._call = build(self._values, "meta")
        self._base = _sizes_of(self._call)
        self._has_indices, self._fills_in = any(map(is_index, self._call.tensors.values())), False
        self._is_small = sum(tensor.numel() for tensor in self._call.tensors.values()) <= _MOST_REAL_ELEMENTS
        try:
            self._run(self._call)
        except Exception:  # shapes alone do not serve every function
            if self._is_small:
                self._device = "cpu"
            elif self._has_indices:
                self._fills_in = True
            else:
                raise
            self._run(build(self._values, self._device))

    def run(self) -> Axes:
        doubled = dict(self._groups())
        while True:
            homes = {group: self._home(group, doubled) for group in doubled}
            names = self._names([group for group, home in homes.items() if home])
            formulas = self._formulas({group: doubled[group] for group in names}, names)
            unexplained = [place for place, formula in formulas.items() if formula is None]
            stray = {
                g for g in doubled if g not in names or any(doubled[g][at] != self._base[at] for at in unexplained)
            }
            if not stray:
                break
            doubled = {group: sizes for group, sizes in doubled.items() if group not in stray}
        known = {place: formula for place, formula in formulas.items() if formula is not None}
        return Axes(
            sizes={name: self._values[group[0]] for group, name in names.items()},
            knobs={at: name for group, name in names.items() for at in group},
            homes={names[group]: home for group, home in homes.items() if home},
            shapes={name: [known[name, at] for at in range(t.ndim)] for name, t in self._call.tensors.items()},
            limits={name: found for group, name in names.items() if (found := self._limits(group, names, known))},
            is_complete=time.monotonic() < self._deadline,
        )

    def _run(self, call: Call) -> None:
        with _CheckingBiases():
            call.run(_filled_in(call) if self._fills_in else call.inputs)

    def _holds_for_real(self, group: Group, sizes: Sizes) -> bool:
        """Whether the group may double alone. Torch checks little of an indexing op's shapes without values."""
        if not self._has_indices:
            return True
        tensors = self._call.tensors
        shapes = {name: [sizes[name, at] for at in range(tensor.ndim)] for name, tensor in tensors.items()}
        twins = [pair for pair in itertools.combinations(tensors, 2) if len({tensors[n].shape for n in pair}) == 1]
        if any(shapes[one] != shapes[other] for one, other in twins if len(shapes[one]) > 1):
            return False
        doubled = [value * (1 + (at in group)) for at, value in enumerate(self._values)]
        is_untried = self._is_small and self._device == "meta"
        return not is_untried or _runs_filled_in(self._build(doubled, "meta")) or not _runs_filled_in(self._call)

    def _try(self, changes: Mapping[Group, int], *, run: bool = True) -> Sizes | None:
        """None if the code fails with those, or anything changes but sizes."""
        if run and time.monotonic() > self._deadline:
            return None
        changed = {at: value for group, value in changes.items() for at in group}
        try:
            values = [changed.get(at, value) for at, value in enumerate(self._values)]
            call = self._build(values, self._device if run else "meta")
            if run:
                self._run(call)
        except Exception:
            return None
        sizes = _sizes_of(call)
        return sizes if sizes.keys() == self._base.keys() and call.scalars == self._call.scalars else None

    def _groups(self) -> Iterator[tuple[Group, Sizes]]:
        """Each with the sizes that follow from doubling it."""
        free, state = set(range(len(self._values))), {*self._call.parameters, *self._call.buffers}
        for at, value in enumerate(self._values):
            if at not in free or self._try({(at,): 2 * value}, run=False) == self._base:
                continue
            equals = sorted(other for other in free - {at} if self._values[other] == value)
            partners = (found for count in range(len(equals)) for found in itertools.combinations(equals, count))
            for others in *itertools.islice(partners, _MOST_GROUPS_TRIED), equals:
                sizes = self._try({(group := (at, *others)): 2 * value})
                if sizes and (others == equals or self._holds_for_real(group, sizes)):
                    moved = {name for (name, dim), size in sizes.items() if size != self._base[name, dim]}
                    if value > _LARGEST_SETTING or moved - state:
                        free -= set(group)
                        yield group, sizes
                    break

    def _home(self, group: Group, doubled: Mapping[Group, Sizes]) -> Place | None:
        value = self._values[group[0]]
        for place, size in self._base.items():
            if size == value and all(sizes[place] == size * (1 + (g == group)) for g, sizes in doubled.items()):
                return place
        return None

    def _names(self, groups: list[Group]) -> dict[Group, str]:
        reserved, names = {*self._call.inputs, *Workload.model_fields}, dict[Group, str]()
        letters = itertools.chain("N" if len(groups) == 1 else "MNKLPQRS", (f"N{at}" for at in itertools.count(1)))
        spare = (letter for letter in letters if letter not in reserved | self._program.names)
        for group in groups:
            own = [self._program.knobs[at].name for at in group]
            fit = [name for name in own if name and name not in reserved and name not in names.values()]
            names[group] = fit[0] if fit else next(spare)
        return names

    def _formulas(self, doubled: Mapping[Group, Sizes], names: Mapping[Group, str]) -> dict[Place, str | int | None]:
        """A sum or a product of axes for each size, if one holds when all of them change at once."""
        trial = {group: self._values[group[0]] * prime for group, prime in zip(names, itertools.cycle(_PRIMES))}
        trials = [trial, *(trial | {group: value * _ROOMY} for group, value in trial.items())]
        attempts = (self._formulas_at(each, doubled, names) for each in trials)
        first = next(attempts)
        return next((found for found in itertools.chain([first], attempts) if None not in found.values()), first)

    def _formulas_at(
        self, trial: Mapping[Group, int], doubled: Mapping[Group, Sizes], names: Mapping[Group, str]
    ) -> dict[Place, str | int | None]:
        found = self._try(trial, run=False) or {}
        bindings = {names[group]: value for group, value in trial.items()}
        formulas: dict[Place, str | int | None] = {}
        for place, size in self._base.items():
            moved = {group: sizes[place] - size for group, sizes in doubled.items() if sizes[place] != size}
            if not moved:
                formulas[place] = size
                continue
            slopes = {names[group]: Fraction(step, self._values[group[0]]) for group, step in moved.items()}
            rest = size - sum(moved.values())
            total = " + ".join(
                [*(_term(slope, name) for name, slope in slopes.items()), *([str(rest)] if rest else [])]
            )
            product = _term(Fraction(size, math.prod(self._values[group[0]] for group in moved)), "*".join(slopes))
            guesses = total.replace("+ -", "- "), product
            formulas[place] = next((text for text in guesses if evaluate(text, bindings) == found.get(place)), None)
        return formulas

    def _limits(self, group: Group, names: Mapping[Group, str], formulas: Mapping[Place, str | int]) -> dict[str, int]:
        value = self._values[group[0]]

        def works(size: int) -> bool:
            bindings = {name: size if other == group else self._values[other[0]] for other, name in names.items()}
            expected = {place: evaluate(formula, bindings) for place, formula in formulas.items()}
            return self._try({group: size}) == expected and all(expected.values())

        steps = [step for step in range(1, min(value, _LARGEST_STEP)) if value % step == 0]
        step = next((step for step in steps if works(value + step)), value)
        sizes = range(step, value + 1, step)
        least = step if works(step) else sizes[min(bisect.bisect_left(sizes, True, key=works), len(sizes) - 1)]
        return {key: limit for key, limit in (("min", least), ("multiple_of", step)) if limit > 1}


def _filled_in(call: Call) -> dict[str, Any]:
    """With indices and lengths of 1, a function touches little of a large cache, and the rest takes no memory."""
    return call.inputs | {
        name: (torch.ones_like if is_index(tensor) else torch.empty_like)(tensor, device="cpu")
        for name, tensor in call.tensors.items()
    }


def _runs_filled_in(call: Call) -> bool:
    with contextlib.suppress(Exception):
        call.run(_filled_in(call))
        return True
    return False


def _sizes_of(call: Call) -> Sizes:
    return {(name, at): size for name, tensor in call.tensors.items() for at, size in enumerate(tensor.shape)}


def _term(factor: Fraction, text: str) -> str:
    scaled = text if factor.numerator == 1 else f"{factor.numerator}*{text}"
    return scaled if factor.denominator == 1 else f"{scaled}//{factor.denominator}"
