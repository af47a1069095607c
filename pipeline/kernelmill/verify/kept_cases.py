"""Cases that some version of an op has failed. They are tried first, so a rare fault cannot pass on a retry."""

from pathlib import Path

from kernelmill.records.version import KeptCase
from kernelmill.spec.case import Case
from kernelmill.spec.model import Spec
from kernelmill.verify.cases.layouts import layouts_of
from kernelmill.verify.cases.values import ranges_of

_MOST_REPLAYED = 32


def keep(folder: Path, version: str, case: Case) -> None:
    KeptCase(version=version, case=case).keep_in(folder)


def replayed(folder: Path, version: str, spec: Spec) -> list[Case]:
    """The version's own failures, then the latest of the others', as far as the spec still allows them."""
    kept = [KeptCase.read(path) for path in folder.glob("*.json")]
    kept.sort(key=lambda entry: (entry.version == version, entry.created), reverse=True)
    cases = {entry.case.model_dump_json(): entry.case for entry in kept if _still_allowed(entry.case, spec)}
    return list(cases.values())[:_MOST_REPLAYED]


def _still_allowed(case: Case, spec: Spec) -> bool:
    if case.axes.keys() != spec.limits.keys() or case.scalars.keys() != spec.varying.keys():
        return False
    return (
        (spec.batched or not case.batch)
        and all(name in spec.tensors and at in ranges_of(spec.tensors[name]) for name, at in case.ranges.items())
        and all(name in spec.tensors and at in layouts_of(spec, name) for name, at in case.layouts.items())
        and not spec.objection(case)
        and all(size <= spec.largest(axis) for axis, size in case.axes.items())
    )
