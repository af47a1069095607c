"""Figures in words."""

from collections.abc import Iterable, Mapping

from kernelmill.spec.case import Case


def counted(number: int, noun: str) -> str:
    return f"{number} {noun}{'s' * (number != 1)}"


def amount(size: int) -> str:
    return f"{size / 1e6:.1f} MB" if size >= 10**6 else f"{size / 1e3:.1f} kB"


def lines(numbers: Iterable[int | None]) -> str:
    """Such as `lines 3, 5 and 8`."""
    *rest, last = sorted({number for number in numbers if number}) or [0]
    return f"lines {', '.join(map(str, rest))} and {last}" if rest else f"line {last}" if last else "an unknown line"


def micros(us: float | None) -> str:
    return "-" if us is None else f"{us:.2f}" if us < 10 else f"{us:.1f}"


def sizes(axes: Mapping[str, object]) -> str:
    return " ".join(f"{name}={value}" for name, value in axes.items())


def workload(axes: Mapping[str, object], dtype: str, *by_input: Mapping[str, str]) -> str:
    """`by_input` are its layouts and values."""
    traits = "".join(f", {name} {trait}" for each in by_input for name, trait in each.items())
    return f"{sizes(axes)} {dtype}".strip() + traits


def workload_in_words(case: Case) -> str:
    return workload(case.sizes, case.dtype, case.layouts, case.ranges) + ", with backward" * bool(case.backward)
