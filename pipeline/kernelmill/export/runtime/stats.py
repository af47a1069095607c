"""Counts the calls that kernels and torch have served."""

Counts = dict[str, list[int]]  # each number lies in a list, which the code for a known signature can hold

_by_op: dict[str, Counts] = {}


def counts_of(op: str) -> Counts:
    return _by_op.setdefault(op, {"kernel": [0], "torch": [0]})


def stats(*, reset: bool = False) -> dict[str, dict[str, int]]:
    """For each op, the calls that ran a kernel and those that ran torch. Compiled and replayed graphs add nothing."""
    found = {op: {kind: count[0] for kind, count in counts.items()} for op, counts in _by_op.items()}
    for count in (count for counts in _by_op.values() for count in counts.values() if reset):
        count[0] = 0
    return found
