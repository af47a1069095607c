"""The rule on data that a call moves more often than it has to."""

from collections.abc import Iterator
from dataclasses import dataclass

from kernelmill.benchmark.diagnosis.observation import Observation, Symptom, moved
from kernelmill.benchmark.phrases import amount, lines
from kernelmill.records.measurement import Transfer

_AGAIN = 1.5  # times a tensor's size
_EXTRA_SHARE = 0.15


@dataclass(frozen=True)
class _Excess:
    bytes: int
    evidence: str
    line: int | None


def extra_passes(seen: Observation) -> Iterator[Symptom]:
    if not seen.is_followed:
        return
    by_tensor: dict[int, list[Transfer]] = {}
    for transfer in seen.transfers:
        by_tensor.setdefault(transfer.tensor, []).append(transfer)
    rules = (_handed_on, _read_again) if seen.allows_torch else (_copied, _handed_on, _read_again)
    excesses = [found for own in by_tensor.values() for rule in rules for found in rule(own)]
    gain = min(sum(excess.bytes for excess in excesses) / seen.cost, 0.9)
    if gain >= _EXTRA_SHARE:
        worst = max(excesses, key=lambda excess: excess.bytes)
        ratio = seen.counted_ratio or 0
        count = f" The interpreter counted {ratio:.2f}x the minimum traffic." if ratio > 1 + _EXTRA_SHARE else ""
        yield Symptom("extra-passes", worst.evidence + count, worst.line, gain)


def _copied(own: list[Transfer]) -> Iterator[_Excess]:
    first = own[0]
    if first.origin == "new" and all(transfer.kind == "load" for transfer in own):
        size = min(moved(own), first.tensor_bytes)
        evidence = (
            f"{first.argument} ({amount(size)}) is no input, and no kernel writes it: torch copies, casts or fills "
            "it in a pass of its own."
        )
        yield _Excess(size, evidence, first.line)


def _handed_on(own: list[Transfer]) -> Iterator[_Excess]:
    stores = [transfer for transfer in own if transfer.kind != "load"]
    if own[0].origin == "input" or not stores:
        return
    written = max(stores, key=lambda transfer: transfer.bytes)
    if loads := [t for t in own if t.kind == "load" and t.sweep > written.sweep]:
        read, size = max(loads, key=lambda transfer: transfer.bytes), min(moved(loads), written.tensor_bytes)
        where = "by a later launch" if read.line == written.line else f"at {lines([read.line])}"
        evidence = (
            f"{written.argument} ({amount(size)}) is written at {lines([written.line])} only to be read back {where}."
        )
        yield _Excess(size + moved(loads), evidence, read.line)


def _read_again(own: list[Transfer]) -> Iterator[_Excess]:
    """What several programs share, as the tiles of a matmul do, is no pass: a cache serves it."""
    size, by_sweep = own[0].tensor_bytes, dict[int, list[Transfer]]()
    if own[0].origin != "input" and any(transfer.kind != "load" for transfer in own):
        return
    for transfer in own:
        if transfer.kind == "load" and transfer.bytes:
            by_sweep.setdefault(transfer.sweep, []).append(transfer)
    sweeps = [sweep for sweep in by_sweep.values() if moved(sweep) >= _EXTRA_SHARE * size]
    total = sum(map(moved, sweeps))
    if not sweeps or total < _AGAIN * size or any(sum(t.bytes for t in sweep) > _AGAIN * size for sweep in sweeps):
        return
    reads = [max(sweep, key=lambda transfer: transfer.bytes) for sweep in sweeps]
    places = [read.line for read in reads]
    if len(set(places)) < len(places):  # they share a helper
        places = [read.loop_line or read.line for read in reads]
    evidence = f"{reads[0].argument} ({amount(size)}) is read {round(total / size, 1):g} times, at {lines(places)}."
    yield _Excess(total - size, evidence, places[1])
