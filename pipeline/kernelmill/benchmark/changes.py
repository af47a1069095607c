"""Holds an op's night against the one before it, and says what has changed."""

import operator
from collections.abc import Callable, Mapping

from kernelmill.benchmark.phrases import micros
from kernelmill.benchmark.ranking import Cost, scores
from kernelmill.records.night import Change, Circumstances, Figure, Mark, OpNight, VersionNight

Retime = Callable[[str, list[str]], Mapping[str, Figure]]  # a version and workloads -> new figures for them

_RETIMINGS = 2
_MOST_MARKS = 4
_UNNAMED = {  # circumstances whose values would tell a reader nothing
    "kernel": "the kernel",
    "imports": "code that it imports",
    "spec": "the spec",
    "tuning": "the tuned configs",
    "card": "another GPU",
    "environment": "the image's content, NumPy or kernelmill itself",
}


def direction(before: Figure, after: Figure, threshold: float) -> int:
    """1 for slower, -1 for faster, 0 unless the intervals lie apart and the medians differ by over `threshold`."""
    if after.busy or before.timer != after.timer:
        return 0
    ratios = [after.value / before.value]
    if before.card != after.card or before.throttled or after.throttled:  # a slow GPU is so for eager torch too
        if not (before.eager and after.eager):
            return 0
        ratios.append(ratios[0] * before.eager / after.eager)
    if after.low > before.high and min(ratios) > 1 + threshold:
        return 1
    if after.high < before.low and max(ratios) < 1 / (1 + threshold):
        return -1
    return 0


def compare(
    last: OpNight | None, tonight: OpNight, weights: Mapping[str, float], threshold: float, retime: Retime
) -> OpNight:
    """`tonight` with its marks, its changes and the winner that stands."""
    versions, changes = {}, []
    for name, version in tonight.versions.items():
        before = last.versions.get(name) if last else None
        if last and (change := _verdict_change(name, before, version, last.night)):
            changes.append(change)
        marks = dict(before.marks) if before else {}  # they outlast a night on which the version fails
        figures, moved = _confirmed(name, version.figures, marks, threshold, retime)
        for workload, figure in figures.items():
            if figure.busy:
                continue
            new = Mark(night=tonight.night, figure=figure, circumstances=version.circumstances)
            if workload in moved:
                changes.append(_cost_change(name, workload, _mark_for(figure, marks[workload]), new))
            if workload in moved or workload not in marks:
                marks[workload] = [new]
            elif _place(_mark_for(figure, marks[workload]).figure) != _place(figure):
                oldest, *others = *marks[workload], new
                marks[workload] = [oldest, *others[1 - _MOST_MARKS :]]
        versions[name] = version.model_copy(update={"figures": figures, "marks": marks})
    tonight = tonight.model_copy(update={"versions": versions})
    winner = _standing_winner(last.winner if last else None, tonight, weights, threshold)
    if last and winner != last.winner:
        changes.append(_winner_change(last, winner, tonight))
    return tonight.model_copy(update={"winner": winner, "changes": changes})


def _mark_for(figure: Figure, marks: list[Mark]) -> Mark:
    """The oldest of those whose timer, GPU and throttling are most like the figure's."""
    return min(marks, key=lambda mark: list(map(operator.ne, _place(mark.figure), _place(figure))))


def _place(figure: Figure) -> tuple[str, str | None, bool]:
    return figure.timer, figure.card, figure.throttled


def _confirmed(
    name: str, figures: Mapping[str, Figure], marks: Mapping[str, list[Mark]], threshold: float, retime: Retime
) -> tuple[dict[str, Figure], list[str]]:
    """The figures as last measured, and the workloads that moved the same way each time."""
    latest = dict(figures)

    def way_of(workload: str) -> int:
        return direction(_mark_for(latest[workload], marks[workload]).figure, latest[workload], threshold)

    ways = {at: way_of(at) for at in figures if at in marks}
    suspects = [at for at, way in ways.items() if way]
    for _ in range(_RETIMINGS):
        if suspects:
            latest |= retime(name, suspects)
            suspects = [at for at in suspects if way_of(at) == ways[at]]
    return latest, suspects


def _verdict_change(name: str, before: VersionNight | None, after: VersionNight, since: str) -> Change | None:
    passes, told = after.verdict == "passed", f"{after.verdict}. {after.reason}"
    if not before:
        return None if passes else Change(kind="rejected", version=name, what=told)
    if passes == (before.verdict == "passed"):
        return None
    return Change(
        kind="mended" if passes else "wrong",
        version=name,
        what=f"passes; its verdict was {before.verdict}" if passes else told,
        since=since,
        causes=_causes(before.circumstances, after.circumstances),
    )


def _cost_change(name: str, workload: str, mark: Mark, new: Mark) -> Change:
    before, after, gpu = mark.figure.value, new.figure.value, new.figure.card
    costs = f"{micros(before)} -> {micros(after)} us" if gpu else f"{before:.2f}x -> {after:.2f}x the minimum traffic"
    # A time has a GPU of its own: it may have been taken again on another than the verdict's.
    causes = _causes(mark.circumstances | {"card": mark.figure.card or ""}, new.circumstances | {"card": gpu or ""})
    return Change(
        kind="slower" if after > before else "faster",
        version=name,
        what=f"{workload}: {costs} ({after / before - 1:+.0%})",
        since=mark.night,
        causes=causes,
    )


def _standing_winner(
    holder: str | None, tonight: OpNight, weights: Mapping[str, float], threshold: float
) -> str | None:
    """Versions that are about as fast take turns at winning, which is no news."""
    rival = tonight.winner
    if not (holder and rival and holder in tonight.versions and tonight.versions[holder].figures):
        return rival
    costs = {
        name: {index: _cost(figures[at]) for index, at in enumerate(weights) if at in figures}
        for name in (holder, rival)
        for figures in [tonight.versions[name].figures]
    }
    score = scores(costs, list(weights.values()))
    return rival if score[holder].value > score[rival].value * (1 + threshold) else holder


def _cost(figure: Figure) -> Cost:
    return Cost(figure.value, figure.low, figure.high)


def _winner_change(last: OpNight, winner: str | None, tonight: OpNight) -> Change:
    causes = []
    for name in filter(None, (last.winner, winner)):
        before, after = last.versions.get(name), tonight.versions.get(name)
        if before and after:
            found = _causes(before.circumstances, after.circumstances)
            causes += [f"{name}'s kernel" if cause == "the kernel" else cause for cause in found]
        else:
            causes.append(f"{name} is {'new' if after else 'gone'}")
    what = f"the best is {winner or 'none'}; it was {last.winner or 'none'}"
    return Change(kind="winner", version=winner, what=what, since=last.night, causes=list(dict.fromkeys(causes)))


def _causes(before: Circumstances, after: Circumstances) -> list[str]:
    differ = [name for name in after | before if before.get(name) != after.get(name)]
    if set(differ) - _UNNAMED.keys():  # the environment's key holds those too
        differ = [name for name in differ if name != "environment"]
    return [_UNNAMED.get(name) or f"{name} {before.get(name, 'none')} -> {after.get(name, 'none')}" for name in differ]
