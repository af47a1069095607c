"""Rules on how a kernel's loads and stores meet the memory."""

from collections.abc import Iterator

from kernelmill.benchmark.diagnosis.observation import Observation, Symptom, cost_of, moved
from kernelmill.benchmark.phrases import counted, lines
from kernelmill.records.measurement import SECTOR_BYTES, CompiledKernel, Transfer

_MAIN_SHARE = 0.1
_SPARSE = 2  # bytes fetched for each that is used
_WIDE_ENOUGH, _WIDEST = 8, 16  # bytes for each thread and instruction


def uncoalesced(seen: Observation, kernel: CompiledKernel) -> Iterator[Symptom]:
    if sparse := {transfer: share for transfer, share in _main_transfers(kernel).items() if _is_sparse(transfer)}:
        worst = max(sparse, key=lambda transfer: transfer.fetched_bytes)
        waste = worst.fetched_bytes / worst.bytes
        evidence = (
            f"The {worst.kind} of {worst.argument} uses {SECTOR_BYTES / waste:.0f} bytes of each {SECTOR_BYTES}-byte "
            f"sector that it touches, so it moves {waste:.1f} times what it needs.{_likewise(worst, list(sparse))}"
        )
        yield Symptom("uncoalesced", evidence, worst.line, seen.gain(cost_of(kernel) * sum(sparse.values()), waste))


def narrow(seen: Observation, kernel: CompiledKernel) -> Iterator[Symptom]:
    shares = _main_transfers(kernel)
    widths = {t: width for t in shares if not _is_sparse(t) and 0 < (width := _width(kernel, t)) < _WIDE_ENOUGH}
    if not widths or not kernel.warps:
        return
    worst = max(widths, key=lambda transfer: (transfer.bytes / widths[transfer], transfer.kind == "load"))
    threads, width = kernel.warps * seen.chip.warp_size, widths[worst]
    if worst.block * worst.element_bytes <= width * threads:
        cause = f"its block of {worst.block} is too small for {threads} threads"
    else:
        cause = "the compiler cannot prove that its addresses and its mask run in aligned groups"
    evidence = (
        f"The {worst.kind} of {worst.argument} moves {counted(width, 'byte')} at a time in each thread, of a possible "
        f"{_WIDEST}: {cause}.{_likewise(worst, list(widths))}"
    )
    part = cost_of(kernel) * sum(shares[transfer] for transfer in widths)
    yield Symptom("narrow-access", evidence, worst.line, seen.gain(part, 1.3 if width >= 4 else 2))


def _main_transfers(kernel: CompiledKernel) -> dict[Transfer, float]:
    """With their shares of all. A row's one result is none of them, nor a weight that stays in the cache."""
    asked, distinct = sum(transfer.bytes for transfer in kernel.transfers), moved(kernel.transfers)
    alike: dict[tuple[int, str, int | None], list[Transfer]] = {}  # an unrolled loop has several on a line
    for transfer in kernel.transfers:
        if transfer.bytes and transfer.kind != "atomic" and not transfer.tma:
            alike.setdefault((transfer.tensor, transfer.kind, transfer.line), []).append(transfer)
    shares = {}
    for group in alike.values():
        used, fetched = sum(t.bytes for t in group), sum(t.fetched_bytes for t in group)
        if used >= _MAIN_SHARE * asked and moved(group) >= _MAIN_SHARE * distinct:
            largest = max(group, key=lambda transfer: transfer.bytes)
            shares[largest.model_copy(update={"bytes": used, "fetched_bytes": fetched})] = used / asked
    return shares


def _is_sparse(transfer: Transfer) -> bool:
    return transfer.fetched_bytes >= _SPARSE * transfer.bytes


def _width(kernel: CompiledKernel, transfer: Transfer) -> int:
    """The widest on its line, which may hold others too; 0 if none is known."""
    return max((a.bytes for a in kernel.accesses if (a.kind, a.line) == (transfer.kind, transfer.line)), default=0)


def _likewise(named: Transfer, transfers: list[Transfer]) -> str:
    others = [transfer.line for transfer in transfers if transfer.line != named.line]
    return f" Likewise at {lines(others)}." if others else ""
