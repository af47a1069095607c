"""Which way a tie goes where more than one is right: the kernel's way, if its outputs show that, or else several."""

import contextlib
from collections.abc import Sequence
from dataclasses import dataclass

import torch

from kernelmill.verify.oracle.decisions import Choice, Chooser, Collision, Selection

_HAIR = 2.0**-30  # parts equal values, and no two that float32 tells apart
FAR = 1e300


@dataclass(frozen=True)
class _Shown:
    """What a kernel has chosen."""

    values: torch.Tensor  # indices, or what the target of a scatter holds
    is_ordered: bool = True


class Ties:
    """`choices` and `truths` are of one run of the reference, and `found` is the kernel's answer to it."""

    def __init__(self, choices: Sequence[Choice], truths: list[torch.Tensor], found: list[torch.Tensor]) -> None:
        self._choices, self._shown = choices, dict[int, _Shown]()
        for number, choice in enumerate(choices):
            shown = (_shown_by(choice, truth, given) for truth, given in zip(truths, found, strict=True))
            if best := max(filter(None, shown), key=lambda each: each.is_ordered, default=None):
                self._shown[number] = best

    @property
    def are_shown(self) -> bool:
        return bool(self._shown)

    def chooser(self, way: int | None = None) -> Chooser:
        """Follows the kernel as far as that is right. The other ties go one of many ways: 0 and 1 are the extremes."""

        def choose(number: int, choice: Choice) -> torch.Tensor | None:
            known = self._choices[number] if number < len(self._choices) else choice
            is_same = type(known) is type(choice) and known.values.shape == choice.values.shape
            shown = self._shown.get(number) if is_same else None
            if isinstance(choice, Collision):
                if shown:
                    offered, held = choice.values.double(), shown.values[choice.places]
                    is_held = (offered == held) | (offered.isnan() & held.isnan())
                    return choice.prefer(-(offered - held).abs().nan_to_num(FAR, FAR).where(~is_held, 0))
                return None if way is None else choice.prefer(choice.values.double() * (-1) ** way)
            choice.slack = known.slack if is_same and isinstance(known, Selection) else 0.0
            if choice.is_open and shown:
                return _followed(choice, shown)
            return _broken(choice, way) if choice.is_open and way is not None else None

        return choose


def _shown_by(choice: Choice, truth: torch.Tensor, found: torch.Tensor) -> _Shown | None:
    if isinstance(choice, Collision):
        is_target = truth.numel() == choice.target.numel() and _equal(truth, choice.target)
        return _Shown(found.flatten().double()) if is_target else None
    own, rows = choice.indices, choice.indices[..., 0].numel()
    if not (choice.is_open and truth.numel()) or truth.numel() % rows:
        return None
    with contextlib.suppress(RuntimeError):  # another shape
        truth, found = choice.along_last(truth), choice.along_last(found)
        if not truth.is_floating_point() and truth.dtype != torch.bool and (count := truth.shape[-1]) <= own.shape[-1]:
            if _equal(truth, own[..., :count]):
                return _Shown(found.long())
            if _equal(truth.sort().values, own[..., :count].sort().values):
                return _Shown(found.long(), is_ordered=False)
        if truth.shape == choice.values.shape != own.shape:
            return _shown_by_mask(choice, truth.double(), found.double())
    return None


def _shown_by_mask(selection: Selection, truth: torch.Tensor, found: torch.Tensor) -> _Shown | None:
    """An output may have one value in all places that were not selected."""
    chosen = torch.zeros_like(truth, dtype=torch.bool).scatter_(-1, selection.indices, True)
    filler = truth.gather(-1, chosen.byte().argmin(-1, keepdim=True))
    if ((truth != filler) & ~chosen).any() or (truth == filler).all():
        return None
    # A selected value may happen to equal the filler: then the kernel is taken to have chosen as the reference did.
    rank = 4 * (found != filler) + chosen * (1 + (truth == filler))
    return _Shown(rank.topk(selection.indices.shape[-1]).indices, is_ordered=False)


def _followed(selection: Selection, shown: _Shown) -> torch.Tensor:
    """The kernel's indices in each row where they are distinct, and name values that are as good as the reference's."""
    values, own, count = selection.values.double(), selection.indices, shown.values.shape[-1]
    theirs = shown.values.clamp(0, values.shape[-1] - 1)
    is_right = (theirs == shown.values).all(-1, keepdim=True) & (theirs.sort().values.diff() != 0).all(-1, keepdim=True)
    if not shown.is_ordered or selection.call.get("sorted") is False:
        by_value = theirs.gather(-1, values.gather(-1, theirs).argsort(stable=True))
        ranks = values.gather(-1, own[..., :count]).argsort(stable=True).argsort()
        compared = by_value.gather(-1, ranks)
        theirs = theirs if shown.is_ordered else compared
    else:
        compared = theirs
    is_taken = torch.zeros_like(values, dtype=torch.uint8).scatter_(-1, theirs, 1).gather(-1, own)
    rest = own.gather(-1, is_taken.argsort(stable=True))[..., : own.shape[-1] - count]
    slack = torch.as_tensor(selection.slack, device=values.device).expand_as(values)
    a, b = values.gather(-1, compared), values.gather(-1, own[..., :count])
    is_close = (a - b).abs() <= slack.gather(-1, compared) + slack.gather(-1, own[..., :count])
    is_right &= (is_close | (a == b) | (a.isnan() & b.isnan())).all(-1, keepdim=True)
    return torch.cat([theirs, rest], -1).where(is_right, own)


def _broken(selection: Selection, way: int) -> torch.Tensor:
    values = selection.values.double().nan_to_num(torch.nan, FAR, -FAR)
    if way < 2:
        lean = torch.linspace(-1, 1, values.shape[-1], dtype=torch.float64, device=values.device) * (-1) ** way
    else:
        generator = torch.Generator(values.device).manual_seed(way)
        lean = 2 * torch.rand(values.shape, generator=generator, dtype=torch.float64, device=values.device) - 1
    hair = values.abs() * _HAIR + 1 / FAR if selection.values.is_floating_point() else 0.25
    return selection.order_of(values + (selection.slack + hair) * lean)


def _equal(a: torch.Tensor, b: torch.Tensor) -> bool:
    return torch.allclose(a.flatten().double(), b.flatten().double(), rtol=0, atol=0, equal_nan=True)
