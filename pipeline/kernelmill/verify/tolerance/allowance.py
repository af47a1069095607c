"""Which answers are right for one set of inputs. docs/judging.md gives the reasons.

An answer is right if it lies as near the oracle as runs of the reference do that make a right kernel's errors. Each
run can only widen that, so more are made only while an answer is in doubt.
"""

import contextlib
import math
from collections.abc import Iterable, Iterator
from dataclasses import replace

import torch

from kernelmill.errors import SpecError
from kernelmill.execution.devices.storage import any_set
from kernelmill.verify.oracle.decisions import Decisions, Selection
from kernelmill.verify.oracle.disturbance import Disturbance, Hardware
from kernelmill.verify.oracle.operators import FP8_MATMULS, RUNNING_SUMS
from kernelmill.verify.oracle.outline import Outline
from kernelmill.verify.oracle.reference import Inputs, Reference, is_float
from kernelmill.verify.oracle.sums import FLOAT32, FLOAT64, finite_sizes
from kernelmill.verify.oracle.widening import Widening
from kernelmill.verify.tolerance.compare import NOISE_LIMIT, Expectation
from kernelmill.verify.tolerance.spread import NUDGE, PUSH, Spread
from kernelmill.verify.tolerance.ties import FAR, Ties

CLEAR_PASS = 0.3  # of the allowance; a correctly rounded half-precision result uses a sixth

# How much is done: the oracle alone; torch's own run too; a run that rounds as torch does; two that round otherwise; a
# few of each kind; more roundings, twice; the noise that was put off; other decisions; enough to reject on.
# A run of a large case takes seconds, so the steps are small, and in 16 bits its noise is put off: that seldom decides.
DEPTHS = ORACLE, TORCH, ROUNDED, DITHERED, FEW, MORE, MANY, NOISE, DECISIONS, THOROUGH = range(10)

# The numbers of the runs that each depth adds.
_NUDGES = {FEW: range(4), THOROUGH: range(4, 12)}  # a lone element shows under a sixteenth of its noise once in 10^15
_LATE_NUDGES = {NOISE: _NUDGES[FEW], THOROUGH: _NUDGES[THOROUGH]}
_ROUNDINGS = {ROUNDED: [0], DITHERED: [1, 2], FEW: [3], MORE: range(4, 7), MANY: range(7, 12), THOROUGH: range(12, 24)}
_ALTERNATIVES = {DECISIONS: 4, THOROUGH: 24}
_TURNS = (1, 2, 4)  # so that the errors of two sums do not cancel in every run
_EDGE_GAIN = 1 / 3  # that run is the worst that rounding can do, so it needs less margin than the others
_JUMP_NOISE, _JUMP_GAIN = 32, 2  # how many roundings may push a value over a jump: of float32, and of 16 bits
_GOLDEN = (math.sqrt(5) - 1) / 2  # its multiples spread evenly, modulo 1


class Allowance:
    def __init__(
        self,
        reference: Reference,
        inputs: Inputs,
        outline: Outline,
        seed: int,
        decisions: Decisions | None = None,
        *,
        is_large: bool = False,
    ) -> None:
        self._reference, self._inputs, self._outline, self._seed = reference, inputs, outline, seed
        self._dtypes = [tensor.dtype for tensor in outline.tensors]
        self._torchs: list[torch.Tensor] | None = None
        self._unit = FLOAT64 if torch.float64 in self._dtypes else FLOAT32
        self._start(decisions or Decisions())
        self._nudges = _LATE_NUDGES if is_large and self._rounds and self._is_narrow else _NUDGES

    @property
    def overflows(self) -> bool:
        """Whether the case is of little use, since its dtypes cannot hold much of the result."""
        flags = [
            3 * (finite_sizes(truth) > torch.finfo(dtype).max).sum() > truth.numel()
            for truth, dtype in zip(self.truths, self._dtypes, strict=True)
            if dtype.is_floating_point
        ]
        return self.facts.overflows or any_set(flags)[0]

    @property
    def may_excuse_anything(self) -> bool:
        """If not, no run after torch's own can make a NaN or another integer right."""
        return self._decisions.are_open or self._rounds

    @property
    def has_ties(self) -> bool:
        return bool(self._decisions.choices) and self._decisions.are_open

    @property
    def depths(self) -> list[int]:
        """Those that can add something here."""
        idle = [ROUNDED, DITHERED, MORE, MANY] * (not self._rounds)
        idle += [DECISIONS] * (not self._decisions.are_open) + [NOISE] * (NOISE not in self._nudges)
        return [depth for depth in DEPTHS if depth not in idle]

    def expectations(self, found: list[torch.Tensor], depth: int) -> list[Expectation]:
        """`found` only says which way the kernel has broken ties."""
        self._widen(depth)
        if depth < DECISIONS or not self._decisions.are_open:
            return [spread.expectation() for spread in self._spreads]
        ties = Ties(self._decisions.choices, self.truths, found)
        followed = self
        if ties.are_shown:
            followed = Allowance(self._reference, self._inputs, self._outline, self._seed, Decisions(ties.chooser()))
            followed._widen(depth)
        others = list(self._alternatives(ties, _ALTERNATIVES[depth]))
        others += [self._torchs] if self._torchs and not (ties.are_shown or self._keeps_running_sum) else []
        return [
            replace(spread.expectation(), span=_span(truth, [other[at] for other in others], self._dtypes[at]))
            for at, (spread, truth) in enumerate(zip(followed._spreads, followed.truths, strict=True))
        ]

    def _start(self, decisions: Decisions) -> None:
        run = Widening(decisions=decisions)
        self.truths = self._reference.widened(self._inputs, run, self._dtypes)
        self.facts, self._decisions, self._depth = run.facts, decisions, ORACLE
        self._hardware = self._hardware_of_case()
        self._spreads = [
            Spread(truth, dtype, on_fp8_cores=self._hardware.fp8_cores)
            for truth, dtype in zip(self.truths, self._dtypes, strict=True)
        ]

    def _hardware_of_case(self) -> Hardware:
        given = {value.dtype for value in self._inputs.values() if is_float(value)}
        has_fp8 = any(dtype.itemsize == 1 for dtype in given)
        is_quantised = has_fp8 or not given or any(_is_bytes(value) for value in self._inputs.values())
        halves = [dtype for dtype in (*given, *self._dtypes * is_quantised) if dtype in (torch.bfloat16, torch.float16)]
        tf32 = self._reference.spec.precision == "tf32" and torch.float32 in given
        return Hardware(
            operands=max(halves, key=lambda dtype: torch.finfo(dtype).eps, default=None),
            tf32=tf32,
            tf32_anywhere=tf32 and not self.facts.has_matmuls,
            fp8_cores=has_fp8 and bool(self._outline.operators & FP8_MATMULS),
        )

    @property
    def _rounds(self) -> bool:
        facts, hardware = self.facts, self._hardware
        return facts.rounds or bool(facts.may_round and hardware.operands) or hardware.tf32 or hardware.fp8_cores

    @property
    def _keeps_running_sum(self) -> bool:
        return self._is_narrow and bool(self._outline.operators & RUNNING_SUMS)

    def _widen(self, depth: int) -> None:
        if depth >= TORCH and self._decisions.scatters:  # the runs to come must agree on who wins a collision
            self._start(Decisions(lambda *_: None))
        while self._depth < depth:
            self._depth += 1
            if self._depth == TORCH:
                self._add_torchs()
                self._add_saturated()
            self._add_noise(self._nudges.get(self._depth, ()))
            self._add_roundings(_ROUNDINGS.get(self._depth, ()) if self._rounds else ())
            if self._depth == THOROUGH:
                self._add_rare_errors()
                self._add_narrow_scalars()

    def _add_rare_errors(self) -> None:
        """Those that only some values bring out, and that do not average out."""
        for spread, result in zip(self._spreads, self._repeat(Disturbance(flushes=True), 0), strict=False):
            spread.add_flushed(result)
        turns = _TURNS if self.facts.sums > 1 else _TURNS[: self.facts.sums]
        chains = (Disturbance(hardware=self._hardware, chains=turn) for turn in turns)
        for one_way in Disturbance(reciprocals=True), *chains:
            for spread, result in zip(self._spreads, self._repeat(one_way, 0), strict=False):
                spread.add_exact(result)
        on_edge = Disturbance(gain=_EDGE_GAIN, hardware=self._hardware, on_edge=True)
        for spread, result in zip(self._spreads, self._repeat(on_edge, 0) if self._rounds else (), strict=False):
            spread.add_rounded(result)

    def _add_narrow_scalars(self) -> None:
        """A kernel gets a Python float as float32. Then `1 - beta` is off by 1e-5 of itself for a beta of 0.999."""
        floats = {name: value for name, value in self._inputs.items() if type(value) is float}
        narrow = dict(zip(floats, torch.tensor([*floats.values()], dtype=torch.float32).tolist(), strict=True))
        results = self._run(Disturbance(complements=True), self._decisions.repeated(), narrow)
        for spread, result in zip(self._spreads, results, strict=False):
            spread.add_exact(result)

    def _add_saturated(self) -> None:
        """Even float64 cannot hold exp(1000). A NaN that comes of that, as when it is masked, is no truth."""
        if any_set([~truth.isfinite().all() for truth in self.truths])[0]:
            for spread, result in zip(self._spreads, self._repeat(Disturbance(saturates=True), 0), strict=False):
                spread.add_saturated(result)

    def _add_torchs(self) -> None:
        with contextlib.suppress(SpecError):  # it may refuse a chunk
            self._torchs = self._reference.returned(self._inputs)
        if not self._torchs or not _same_shapes(self._torchs, self.truths):
            self._torchs = None
            return
        for spread, result in zip(self._spreads, self._torchs, strict=True):
            spread.add_overflows(result)
            if not (self._decisions.are_open or self._keeps_running_sum):  # its jumps are no rounding errors
                may_round = self._is_narrow and (self._rounds or self._reference.has_oracle)
                spread.add_torchs(result, is_narrow=result.itemsize < 4 or may_round)

    @property
    def _is_narrow(self) -> bool:
        return any(is_float(value) and value.itemsize < 4 for value in self._inputs.values())

    def _add_noise(self, numbers: Iterable[int]) -> None:
        for seed in (self._seed + number for number in numbers):
            nudge = Disturbance(noise=NUDGE, seed=seed, row_sums=self.facts.row_sums)
            nudged = self._repeat(nudge, NOISE_LIMIT * self._unit / NUDGE)
            for spread, result in zip(self._spreads, nudged, strict=False):
                spread.add_nudged(result)
            for sign in (1, -1) if self._depth == THOROUGH else ():
                pushed = self._repeat(Disturbance(noise=sign * PUSH, seed=seed, row_sums=nudge.row_sums), 0)
                for spread, near, far in zip(self._spreads, nudged, pushed, strict=False):
                    spread.add_pushed(near, far, sign)

    def _add_roundings(self, numbers: Iterable[int]) -> None:
        for number in numbers:
            rounded = Disturbance(0, 1, _dither(number), self._hardware, self._seed + number, apart=number % 3 == 2)
            rounded.regrouped, rounded.blurs = self.facts.regrouped, self._depth == THOROUGH
            for spread, result in zip(self._spreads, self._repeat(rounded, _JUMP_GAIN), strict=False):
                spread.add_rounded(result)

    def _repeat(self, disturbance: Disturbance, limit: float) -> list[torch.Tensor]:
        """With the oracle's decisions. What a selection orders may be off by `limit` times as much as it is here."""
        decisions = self._decisions.repeated()
        results = self._run(disturbance, decisions)
        for own, other in zip(self._decisions.choices, decisions.choices, strict=False):
            is_same = own.values.shape == other.values.shape
            if isinstance(own, Selection) and is_same and is_float(own.values) and not own.values.equal(other.values):
                moved = (limit * finite_sizes(other.values - own.values)).clamp(min=torch.finfo(torch.float32).tiny)
                moved.masked_fill_(own.values.isfinite() & ~other.values.isfinite(), FAR)  # it has overflowed
                own.slack = moved.maximum(torch.as_tensor(own.slack, device=moved.device))
        return results

    def _alternatives(self, ties: Ties, count: int) -> Iterator[list[torch.Tensor]]:
        """Exact results, after decisions that disturbed arithmetic has made. They come in opposite pairs."""
        for way in range(count):
            chosen, sign = self._decisions, (-1) ** way
            results: list[torch.Tensor] = []
            if chosen.choices:
                results = self._run(Disturbance(), chosen := Decisions(ties.chooser(way)))
            if chosen.jumps:
                noise, gain = sign * _JUMP_NOISE * self._unit, sign * _JUMP_GAIN if way else 1
                disturbance = Disturbance(noise, gain, _dither(way // 2), self._hardware, self._seed + way // 2)
                self._run(disturbance, jumped := chosen.repeated(jumps=False))
                results = self._run(Disturbance(), jumped.repeated()) or results
            if results:
                yield results

    def _run(self, disturbance: Disturbance, decisions: Decisions, scalars: Inputs | None = None) -> list[torch.Tensor]:
        """Nothing if the reference does not survive the errors."""
        with contextlib.suppress(SpecError):
            results = self._reference.widened(
                self._inputs | (scalars or {}), Widening(disturbance, decisions), self._dtypes
            )
            if _same_shapes(results, self.truths):
                return results
        return []


def _dither(number: int) -> float:
    """The first rounds just as torch does."""
    return float(2 ** -(number * _GOLDEN % 1))


def _span(truth: torch.Tensor, others: list[torch.Tensor], dtype: torch.dtype) -> tuple[torch.Tensor, torch.Tensor]:
    """The lowest and the highest right value. Where several jumps meet, the runs have not seen every combination."""
    low = high = truth if truth.is_floating_point() else truth.long()
    for other in (other.to(low.dtype) for other in others):
        low, high = low.fmin(other), high.fmax(other)
    width = high - low  # but one step of an integer or a float8 is a single jump
    width = finite_sizes(width) * (dtype.itemsize > 1) if dtype.is_floating_point else width.where(width > 1, 0)
    return low - width, high + width


def _same_shapes(results: list[torch.Tensor], truths: list[torch.Tensor]) -> bool:
    return [result.shape for result in results] == [truth.shape for truth in truths]


def _is_bytes(value: object) -> bool:
    return isinstance(value, torch.Tensor) and value.dtype in (torch.int8, torch.uint8)
