"""Brings what a capture has found into the workspace. It adds folders and workloads, and changes nothing else."""

import contextlib
import itertools
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from kernelmill.authoring import scaffold
from kernelmill.authoring.derive.client import derive
from kernelmill.authoring.derive.messages import FromExamples
from kernelmill.benchmark.phrases import counted
from kernelmill.bundle import LIBRARY
from kernelmill.capture.found import Tensor
from kernelmill.capture.ranking import Row
from kernelmill.capture.workloads import as_workload, case_of
from kernelmill.errors import SpecError, UsageError
from kernelmill.files import write_atomically
from kernelmill.spec.case import Case
from kernelmill.spec.editing import with_workloads
from kernelmill.spec.inputs import FloatRange, IntRange, TensorInput
from kernelmill.spec.loader import SPEC_FILE, SPECS, load_spec, spec_file
from kernelmill.spec.model import REFERENCE_FILE, Spec
from kernelmill.spec.writer import inline

COSTLY = 0.02  # of the whole, for a module to get a spec
_MOST_WORKLOADS = 4  # of an op, from one capture
_WEIGHT = 20  # of those together; one of the library's has 1


@dataclass
class Changes:
    added: list[str] = field(default_factory=list)  # from the library
    written: list[str] = field(default_factory=list)  # for a module
    workloads: dict[str, int] = field(default_factory=dict)  # the new ones, by op
    swapped: list[str] = field(default_factory=list)  # the ops that `apply` would put in
    not_swapped: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)


def known_ops() -> dict[str, Any]:
    """For the recorder. The workspace's come first, and hide the library's of the same name."""
    ops = {}
    for name in dict.fromkeys(folder.name for home in (SPECS, LIBRARY) for folder in sorted(home.glob("[!_.]*/"))):
        with contextlib.suppress(SpecError):
            spec, source = load_spec(folder := _folder_of(name)), folder / REFERENCE_FILE
            ops[name] = {
                "reference": spec.reference,
                "source": source.read_text(encoding="utf-8-sig", errors="replace") if source.exists() else "",
                "inputs": {own: _described(spec, own) for own in spec.inputs},
                "keywords": [own for own, given in spec.inputs.items() if given.keyword],
                "dtypes": spec.dtypes,
            }
    return ops


def adopt(rows: Sequence[Row]) -> Changes:
    changes, groups = Changes(), dict[tuple[str, str], list[Row]]()
    for row in rows:
        groups.setdefault((row.unit.kind, row.unit.name), []).append(row)
    for (kind, name), own in groups.items():
        try:
            if kind == "op":
                _adopt_op(name, own, changes)
            elif kind == "module" and sum(row.share for row in own) >= COSTLY:
                _adopt_module(name, own, changes)
        except (SpecError, UsageError) as why:
            changes.notes.append(f"{name} was left out: {why}")
    return changes


def _adopt_op(op: str, rows: Sequence[Row], changes: Changes) -> None:
    folder, shares = _folder_of(op), list[tuple[Case, float]]()
    spec, refusals = load_spec(folder), []
    for row in rows:
        try:
            case = case_of(spec, row.unit)
        except ValueError as why:
            refusals.append(f"{op} on {row.shapes} is outside its spec: {why}.")
        else:
            earlier = sum(share for other, share in shares if other == case)
            shares = [*(pair for pair in shares if pair[0] != case), (case, earlier + row.share)]
    changes.notes += refusals[:1]
    chosen = sorted(shares, key=lambda pair: -pair[1])[:_MOST_WORKLOADS]
    total = sum(share for _, share in chosen)
    new = [
        as_workload(case, float(f"{max(_WEIGHT * share / total, 0.1):.2g}"))
        for case, share in chosen
        if case not in spec.workload_cases
    ]
    path = spec_file(folder)
    edited = with_workloads(path.read_bytes(), new) if new else path.read_bytes()
    if edited is None:
        raise UsageError(f"add these to the workloads in {path} yourself: {', '.join(map(inline, new))}")
    if chosen and folder != SPECS / op:
        files = scaffold.files_in(folder) | {SPEC_FILE: edited.decode()}
        scaffold.write_folder(SPECS / op, scaffold.with_schema(files))
        changes.added.append(op)
    elif new:
        write_atomically(path.resolve(), edited)
    changes.workloads |= {op: len(new)} if new else {}
    if chosen:
        (changes.swapped if any(row.unit.is_swapped for row in rows) else changes.not_swapped).append(op)


def _adopt_module(name: str, rows: Sequence[Row], changes: Changes) -> None:
    first = rows[0].unit
    if not first.reference:
        changes.notes += [f"{name} got no spec: {first.why_no_reference}."] * bool(
            first.why_no_reference and not first.has_children
        )
        return
    op = re.sub(r"[^a-z0-9]+", "_", re.sub(r"(?<=[a-z0-9])(?=[A-Z])|(?<=[A-Z])(?=[A-Z][a-z])", "_", name).lower())
    if any(f"the module {name} " in _first_line(path) for path in SPECS.glob(f"*/{REFERENCE_FILE}")):
        return  # an earlier capture wrote it
    for reference in dict.fromkeys(row.unit.reference for row in rows):  # its instances may differ, as in eps
        alike = [row for row in rows if row.unit.reference == reference]
        if reference and (reference == first.reference or sum(row.share for row in alike) >= COSTLY):
            free = next(free for free in _names(op.strip("_") or "module") if not _folder_of(free).exists())
            examples = [_example(row.unit.inputs) for row in reversed(alike[:_MOST_WORKLOADS])]
            derived = derive(FromExamples(op=free, source=reference, examples=examples))
            scaffold.write_folder(SPECS / free, scaffold.with_schema(scaffold.files_of(derived)))
            changes.written.append(free)
    if first.has_children or len(first.tensors) > 1:
        changes.notes.append(
            f"`apply` will not replace {name}, which has {'children' if first.has_children else 'several inputs'}: "
            "call the exported op in its forward yourself."
        )


def in_words(changes: Changes) -> list[str]:
    lines = [f"Added from the library: {', '.join(changes.added)}."] * bool(changes.added)
    counts = ", ".join(f"{counted(count, 'workload')} to {op}" for op, count in changes.workloads.items())
    lines += [f"Added {counts}."] * bool(counts)
    lines += [f"Wrote {SPECS / op}, which has no kernel yet: put one in its v1.py." for op in changes.written]
    left = f"`apply` does not put in {', '.join(changes.not_swapped)}: the model would have to call the exported op."
    return (lines or ["The workspace is unchanged."]) + changes.notes + [left] * bool(changes.not_swapped)


def next_step(changes: Changes) -> str:
    """Ops that `apply` would not use are left out, since matmul and attention take longest to judge."""
    only = f" --config ops={','.join(changes.swapped)}" if changes.swapped and changes.not_swapped else ""
    return f"Next: kernelmill run{only} && kernelmill export build/winners{only}"


def _folder_of(op: str) -> Path:
    return SPECS / op if (SPECS / op).exists() else LIBRARY / op


def _names(name: str) -> Iterator[str]:
    return itertools.chain([name], (f"{name}_{number}" for number in itertools.count(2)))


def _first_line(path: Path) -> str:
    return path.read_text(errors="replace").partition("\n")[0] if path.is_file() else ""


def _described(spec: Spec, name: str) -> dict[str, Any]:
    given = spec.inputs[name]
    if isinstance(given, TensorInput):
        return {"shape": given.shape, "dtype": given.dtype, "mutated": name in spec.mutates}
    if isinstance(given, IntRange | FloatRange):
        return {"int" if isinstance(given, IntRange) else "float": given.bounds}
    return {"levels": given.levels}


def _example(inputs: Mapping[str, Tensor]) -> str:
    """The sizes of parameters are named after the first input's last dimensions that have them."""
    lines, by_size = [], dict[int, str]()
    letters = iter([*"NMBKDHLPQRSTUVW", *(f"N{number}" for number in range(1000))])

    def named(size: int, shares: bool) -> str:
        if size > 1 and not (shares and size in by_size):
            lines.append(f"{(name := next(letters))} = {size}")
            by_size.setdefault(size, name)
            return name
        return by_size.get(size, str(size))

    shapes: dict[tuple[int, ...], str] = {}
    for at, tensor in enumerate(inputs.values()):
        if tuple(tensor.shape) not in shapes:
            names = [named(size, shares=at > 0) for size in reversed(tensor.shape)]
            shapes[tuple(tensor.shape)] = f"[{', '.join(reversed(names))}]"
    made = [
        f"torch.randn({shapes[tuple(each.shape)]}, dtype=torch.{each.dtype}, requires_grad={each.is_trained})"
        if "float" in each.dtype
        else f"torch.randint(2, {shapes[tuple(each.shape)]}, dtype=torch.{each.dtype})"
        for each in inputs.values()
    ]
    return "\n".join([*lines, f"args = [{', '.join(made)}]"])
