"""Reads specs/ and works out the path of every record that its present content calls for."""

import os
import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from urllib.parse import quote

from kernelmill.errors import SpecError, UsageError
from kernelmill.execution.dependencies import Surroundings
from kernelmill.files import digest
from kernelmill.records.op import SelectRecord, SpecRecord, State
from kernelmill.records.version import stages_for
from kernelmill.spec.limits import SOURCE_BYTES, larger_than, read_up_to
from kernelmill.spec.loader import SPECS, load_spec
from kernelmill.spec.model import REFERENCE_FILE, Spec
from kernelmill.workspace.layout import Layout

OP_NAME = r"[A-Za-z0-9][A-Za-z0-9_.+-]*"
_LONGEST_FOLDER_NAME = 255


@dataclass(frozen=True)
class VersionPlan:
    name: str
    source: Path
    note: str
    content: str  # the file's hash
    records: dict[str, Path]  # by stage
    entry: str | None = None  # then `source` is no file, and only names the version

    def read(self) -> bytes:
        return _text_of(self.source, self.entry)


@dataclass(frozen=True)
class OpPlan:
    name: str
    snapshot: SpecRecord
    versions: list[VersionPlan]
    records: dict[str, Path]  # by stage: spec, baselines, select

    @property
    def spec(self) -> Spec:
        return self.snapshot.spec

    @property
    def all_records(self) -> list[Path]:
        return [*self.records.values(), *(path for version in self.versions for path in version.records.values())]

    @property
    def state(self) -> State:
        if not self.versions:
            return "start"
        if not all(path.exists() for path in self.all_records):
            return "evaluation"
        return SelectRecord.read(self.records["select"]).state


@dataclass(frozen=True)
class Plan:
    layout: Layout
    environment: Path
    ops: dict[str, OpPlan]
    broken: dict[str, str]  # why an op's spec was refused
    other_settings: dict[str, str] = field(default_factory=dict)  # in words, for ops planned with other settings

    @property
    def key(self) -> str:
        """Changes whenever the reports would say something else, given all their records."""
        notes = [version.note for op in self.ops.values() for version in op.versions]
        selections = [str(op.records["select"]) for op in self.ops.values()]
        return digest(str(self.environment), repr(self.broken), *notes, *selections)

    def comparison(self, op: str, night: str) -> Path:
        return self.layout.op_record(op, digest(str(self.ops[op].records["select"]), night), "compare")


def demand_workspace() -> None:
    if not SPECS.is_dir():
        raise UsageError(
            f"{Path.cwd()} has no specs/ folder: go to a workspace, or make one with `kernelmill init DIR`"
        )


def plan_workspace(device: str, environment_key: str) -> Plan:
    """The plan for the workspace that is the working directory."""
    demand_workspace()
    layout = Layout(device)
    ops, broken = {}, {}
    for folder in sorted(SPECS.iterdir()):
        if folder.is_dir() and not folder.name.startswith(("_", ".")):
            try:
                ops[folder.name] = plan_op(layout, environment_key, folder.name)
            except SpecError as error:
                broken[folder.name] = str(error)
    return Plan(layout, layout.environment(environment_key), ops, broken)


def plan_op(layout: Layout, environment_key: str, op: str) -> OpPlan:
    folder = SPECS / op
    if not re.fullmatch(OP_NAME, op):
        shown = os.fsencode(folder).decode(errors="replace")
        raise SpecError(f"{shown}: an op's name is made of ASCII letters, digits and _ . + -")
    spec = load_spec(folder)
    listed = {f"{known.version}.py": known for known in spec.versions}
    snapshot = SpecRecord(spec=spec.model_copy(update={"versions": []}), reference_source=_reference_source(folder))
    now, own = Surroundings(), layout.op_folder(op)
    op_key = now.current_key(own, digest(environment_key, snapshot.key), ["spec"])

    versions = []
    entries = {name: known.entry for name, known in listed.items() if known.entry}
    for source in version_files(folder, list(listed), entries):
        entry, note = entries.get(source.name), listed[source.name].note if source.name in listed else ""
        text = _text_of(source, entry)
        content = digest(text)
        folder_name, stages = _folder_name(source), stages_for(text)
        key = now.current_key(layout.version_folder(op, folder_name), digest(op_key, content), stages)
        records = {stage: layout.version_record(op, folder_name, key, stage) for stage in stages}
        versions.append(
            VersionPlan(source.stem, source.with_suffix("") if entry else source, note, content, records, entry)
        )

    baselines_key = now.current_key(own, op_key, ["baselines"], mark="b")
    field_key = digest(baselines_key, *(str(version.records["write"]) for version in versions))
    keys = {"spec": op_key, "baselines": baselines_key, "select": field_key}
    return OpPlan(op, snapshot, versions, {stage: layout.op_record(op, key, stage) for stage, key in keys.items()})


def version_files(folder: Path, listed: Sequence[str] = (), entries: Collection[str] = ()) -> list[Path]:
    """Those that the spec lists, in its order, then the others with v10 after v9."""
    found = {
        path.name: path
        for path in folder.glob("*.py")
        if path.is_file() and path.name != REFERENCE_FILE and not path.name.startswith(("_", "."))
    }
    found |= {name: folder / name for name in entries}
    dropped = sorted(
        found.keys() - set(listed), key=lambda name: (re.sub(r"\d+", lambda n: n[0].zfill(20), name), name)
    )
    return [found[name] for name in (*listed, *dropped) if name in found]


def read_source(path: Path) -> bytes:
    """A Python file. Of one that is past the limit, no more than shows that it is."""
    return read_up_to(path, SOURCE_BYTES)


def _text_of(source: Path, entry: str | None) -> bytes:
    """An entry is judged as a file that imports it."""
    if not entry:
        return _read(source)
    module, _, function = entry.partition(":")
    first, dot, rest = function.partition(".")
    lines = [f"from {module} import {first}", "", f"solve = {first}{dot}{rest}"]
    return "\n".join([f'"""{entry}"""', "", *lines, ""]).encode()


def _folder_name(source: Path) -> str:
    """Holds nothing that a shell or Snakemake would read as more than a name."""
    try:
        name = quote(source.stem, safe="")
    except UnicodeEncodeError:
        raise SpecError(
            f"{source.parent}: the name {os.fsencode(source.name)!r} is not UTF-8: rename the file"
        ) from None
    if len(name) > _LONGEST_FOLDER_NAME:
        raise SpecError(f"{source}: the name is too long to store results under: shorten it")
    return name


def _reference_source(folder: Path) -> str | None:
    path = folder / REFERENCE_FILE
    if not path.is_file():
        return None
    source = _read(path)
    if len(source) > SOURCE_BYTES:
        raise SpecError(f"{path}: {larger_than(SOURCE_BYTES)}: import the bulk of it from a package")
    try:
        return re.sub(r"\r\n?", "\n", source.decode("utf-8-sig"))
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise SpecError(f"{path}:{line}: not UTF-8 text: save the file as UTF-8") from None


def _read(path: Path) -> bytes:
    try:
        return read_source(path)
    except OSError as error:
        raise SpecError(f"{path}: cannot be read: {error.strerror}") from None
