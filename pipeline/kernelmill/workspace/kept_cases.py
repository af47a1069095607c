"""Cases that some version of an op has failed. They are tried first, so a rare fault cannot pass on a retry."""

from collections.abc import Iterable
from pathlib import Path

from kernelmill.records.version import KeptCase
from kernelmill.spec.case import Case


def keep_cases(folder: Path, version: str, cases: Iterable[Case]) -> None:
    for case in cases:
        KeptCase(version=version, case=case).keep_in(folder)


def kept_cases(folder: Path, version: str) -> list[Case]:
    """The version's own failures, then the latest of the others'."""
    kept = [KeptCase.read(path) for path in folder.glob("*.json")]
    kept.sort(key=lambda entry: (entry.version == version, entry.created), reverse=True)
    return list({entry.case.model_dump_json(): entry.case for entry in kept}.values())
