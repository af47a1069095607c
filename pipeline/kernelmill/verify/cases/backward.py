"""Gives a schedule's cases a backward pass each: its upstream gradient, what is frozen or unused, and a scenario."""

import itertools
import random
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any, TypeVar, get_args

from kernelmill.execution.devices.base import Budget
from kernelmill.execution.worker.backward import UPSTREAM
from kernelmill.spec.case import Backward, Case, Scenario
from kernelmill.spec.model import Spec
from kernelmill.verify.cases.layouts import UPSTREAM_LAYOUTS
from kernelmill.verify.cases.ranges import UPSTREAM_RANGES
from kernelmill.verify.cases.schedule import Schedule, small_case
from kernelmill.verify.cases.sizes import cost
from kernelmill.verify.cases.special import SpecialCases
from kernelmill.verify.cases.values import NAN

Item = TypeVar("Item")

_SCENARIO_ELEMENTS = 2**17
_PLAIN = 0.6  # of the generated cases, in each respect
_MOST_SUBSETS = 14


def with_backward(plan: Schedule, spec: Spec, budget: Budget, outputs: Sequence[int], seed: int) -> Schedule:
    """`outputs` are the numbers of those that have a gradient."""
    ways = _Ways(spec, outputs, random.Random(seed))
    bases = SpecialCases(spec, budget, small_case(spec, budget), ways.rng).plain_ones()
    # With a NaN in an input, the forward pass alone would show it.
    special = [_given(case) for case in plan.special if NAN not in case.ranges.values()]
    return replace(
        plan,
        steps=list(map(_given, plan.steps)),
        special=[*ways.each_alone(bases), *special, *ways.on_long_rows(plan.steps[1::2])],
        generated=list(map(ways.drawn, plan.generated)),
        extremes=list(map(_given, plan.extremes)),
        tall=plan.tall and _given(plan.tall),
    )


class _Ways:
    def __init__(self, spec: Spec, outputs: Sequence[int], rng: random.Random) -> None:
        self._spec, self.rng = spec, rng
        self._frozen, self._unused = _proper_subsets(spec.gradients), _proper_subsets(outputs)
        # Torch's own op could not be run again on an input that it has changed.
        left_out = ("plain", "checkpoint", "reentrant") if spec.mutates else ("plain",)
        self._scenarios = [scenario for scenario in get_args(Scenario) if scenario not in left_out]

    def each_alone(self, bases: list[Case]) -> Iterator[Case]:
        """On each of the bases, since another choice of a scalar may take another backward kernel."""
        for at, base in enumerate(bases):
            cases = [_given(base, scenario=scenario) for scenario in self._scenarios]
            cases += [_given(base, layout=layout) for layout in UPSTREAM_LAYOUTS[: 3 if at else None]]
            cases += [_given(base, within=within) for within in (*UPSTREAM_RANGES[1 : 1 if at else None], NAN)]
            cases += [_given(base, frozen=frozen) for frozen in self._frozen]
            cases += [_given(base, unused=unused) for unused in self._unused]
            pairs = itertools.product([] if at else self._frozen[:3], self._unused[:3])
            cases += [_given(base, frozen=frozen, unused=unused) for frozen, unused in pairs]
            yield from map(self._reseeded, cases)

    def on_long_rows(self, cases: list[Case]) -> Iterator[Case]:
        """They may have kernels of their own."""
        for case in cases:
            for scenario, layout in ("twice", "expanded"), ("interleaved", "transposed"):
                frozen = self._now_and_then(self._frozen) or []
                yield self._reseeded(
                    _given(case.model_copy(update={"ranges": {}}), layout, scenario=scenario, frozen=frozen)
                )

    def drawn(self, case: Case) -> Case:
        is_small = cost(self._spec, case).elements <= _SCENARIO_ELEMENTS
        return _given(
            case,
            self._now_and_then(UPSTREAM_LAYOUTS),
            self._now_and_then(UPSTREAM_RANGES[1:]) if case.ranges else None,
            frozen=self._now_and_then(self._frozen) or [],
            unused=self._now_and_then(self._unused) or [],
            scenario=self._now_and_then(self._scenarios if is_small else []) or "plain",
        )

    def _now_and_then(self, options: Sequence[Item]) -> Item | None:
        return self.rng.choice(options) if options and self.rng.random() > _PLAIN else None

    def _reseeded(self, case: Case) -> Case:
        return case.model_copy(update={"seed": self.rng.getrandbits(62)})


def _given(case: Case, layout: str | None = None, within: str | None = None, **backward: Any) -> Case:
    layouts = case.layouts | ({UPSTREAM: layout} if layout else {})
    ranges = case.ranges | ({UPSTREAM: within} if within else {})
    return case.model_copy(update={"backward": Backward(**backward), "layouts": layouts, "ranges": ranges})


def _proper_subsets(items: Sequence[Item]) -> list[list[Item]]:
    """Of many items, only each alone and all but each."""
    sizes = range(1, len(items)) if 2 ** len(items) - 2 <= _MOST_SUBSETS else (1, len(items) - 1)
    return [list(subset) for size in sizes for subset in itertools.combinations(items, size)]
