"""Finds two accesses of a launch that race. Each step narrows the search, and most launches end at the first."""

import functools
import itertools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from kernelmill.execution.devices.interpreter.accesses import Access
from kernelmill.execution.devices.interpreter.ordering import Ordering

_DENSE_CELLS = 2**23  # a longer span is not worth an array of its own
_MOST_EVENTS = 2**17  # that are looked at one by one, for each tensor


class Conflict(NamedTuple):
    address: int
    first: Access
    second: Access


class _Event(NamedTuple):
    """An access as one address saw it."""

    at: int  # in the log
    access: Access
    changes: bool
    left: int


def first_conflict(log: Sequence[Access], *, writes_may_collide: bool) -> Conflict | None:
    ordering = functools.cache(lambda: Ordering(log))
    for group in _overlapping(log):
        for address, history in _shared_histories(log, group):
            events = [event for event in history if not ordering().is_polling(event.at)]
            if not _is_harmless(events, writes_may_collide) and (pair := _unordered(events, ordering())):
                return Conflict(address, pair[0].access, pair[1].access)
    return None


def _overlapping(log: Sequence[Access]) -> Iterator[list[int]]:
    """Groups of accesses whose spans overlap, where there are several programs and a write."""
    lows, highs = np.array([each.low for each in log]), np.array([each.high for each in log])
    order = lows.argsort()
    starts = np.flatnonzero(lows[order][1:] >= np.maximum.accumulate(highs[order])[:-1]) + 1
    bounds, places = [0, *starts.tolist(), len(log)], order.tolist()
    for start, end in itertools.pairwise(bounds):
        if end - start > 1 and any(log[at].kind == "write" for at in places[start:end]):
            group = sorted(places[start:end])
            if any(log[at].program != log[group[0]].program for at in group):
                yield group


def _shared_histories(log: Sequence[Access], group: list[int]) -> Iterator[tuple[int, list[_Event]]]:
    """What happened at the addresses that several programs touch and a write changes; one of each that fared alike.

    A cell is as wide as the narrowest access, since a tensor may be read as bytes and written as words.
    """
    accesses = [log[at] for at in group]
    unit, low = min(each.width for each in accesses), min(each.low for each in accesses)
    addresses = np.concatenate([_cells(each, unit) for each in accesses])
    cells = (addresses - low) >> (unit.bit_length() - 1)
    if cells.max() > _DENSE_CELLS:
        cells = np.unique(cells, return_inverse=True)[1]
    sizes = [len(each.places) * each.width // unit for each in accesses]
    numbers: dict[tuple[int, ...], int] = {}
    programs = np.repeat(np.array([numbers.setdefault(each.program, len(numbers)) for each in accesses], "i4"), sizes)
    owners = np.empty(cells.max() + 1, np.int32)
    owners[cells] = programs
    foreign = owners[cells] != programs
    if not foreign.any():
        return

    before, after = (
        np.concatenate([_split(getattr(each, when), size, unit) for each, size in zip(accesses, sizes, strict=True)])
        for when in ("before", "after")
    )
    changes, writes = before != after, np.repeat([each.kind == "write" for each in accesses], sizes)
    is_shared, is_changed = np.zeros((2, len(owners)), bool)
    is_shared[cells[foreign]] = is_changed[cells[changes & writes]] = True
    lanes = np.flatnonzero((is_shared & is_changed)[cells])
    if not lanes.size:
        return

    lanes = lanes[cells[lanes].argsort(kind="stable")]
    members = np.repeat(np.arange(len(group)), sizes)[lanes]
    is_first = np.r_[True, np.diff(cells[lanes]) != 0]
    is_new = is_first | np.r_[True, np.diff(members) != 0]  # lanes of one access that share a cell count once
    lanes, members, starts = lanes[is_new], members[is_new], np.flatnonzero(is_first[is_new])
    weights = np.random.default_rng(0).integers(2**63, size=(len(group), 2), dtype=np.uint64)
    fates = np.add.reduceat(weights[members, changes[lanes].astype(int)], starts)
    ends, room = np.r_[starts[1:], len(lanes)], _MOST_EVENTS
    for chosen in np.sort(np.unique(fates, return_index=True)[1]):
        part = slice(starts[chosen], ends[chosen])
        seen = zip(members[part].tolist(), changes[lanes[part]].tolist(), after[lanes[part]].tolist(), strict=True)
        history = [_Event(group[member], accesses[member], *effect) for member, *effect in seen]
        yield int(addresses[lanes[part.start]]), history
        if (room := room - len(history)) < 0:
            return


def _cells(access: Access, unit: int) -> Any:
    places = access.places.view(np.int64)
    return places if access.width == unit else (places[:, None] + np.arange(0, access.width, unit)).ravel()


def _split(bits: Any, size: int, unit: int) -> Any:
    return np.zeros(size, f"u{unit}") if bits is None else bits.view(f"u{unit}")


def _is_harmless(events: list[_Event], writes_may_collide: bool) -> bool:
    """Whether the programs agree on the value, or any of theirs will do."""
    writes = [event for event in events if event.access.kind == "write"]
    last_values = {event.access.program: event.left for event in writes}
    if len(writes) == len(events):
        return writes_may_collide or len(set(last_values.values())) == 1
    return len({event.left for event in events if event.access.after is not None}) == 1 and all(
        event.access.program in last_values for event in events
    )


def _unordered(events: list[_Event], ordering: Ordering) -> tuple[_Event, _Event] | None:
    writers: list[_Event] = []  # the write that gave the present value, and those that stored it again
    users: list[_Event] = []  # the reads and updates since
    for event in events:
        kind = event.access.kind
        if kind in ("write", "update") and not event.changes:
            if kind == "write" and writers:
                writers.append(event)
            continue
        if writers and not any(ordering.is_ordered(writer.at, event.at) for writer in reversed(writers)):
            return writers[0], event
        if kind != "write":
            users.append(event)
        elif rival := next((user for user in users if not ordering.is_ordered(user.at, event.at)), None):
            return rival, event
        else:
            writers, users = [event], []
    return None
