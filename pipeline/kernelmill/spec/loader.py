"""Reads spec.yaml, and turns every refusal into `file:line: cause`."""

import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from pydantic import ValidationError
from pydantic_core import ErrorDetails

from kernelmill.errors import SpecError
from kernelmill.model import Model
from kernelmill.spec import limits
from kernelmill.spec.document import Document, Unreadable
from kernelmill.spec.inputs import Choice, Constant, FloatRange, Index, IntRange, Order, Range, TensorInput
from kernelmill.spec.model import REFERENCE_FILE, Axis, Inconsistent, Place, Spec, VersionNote
from kernelmill.spec.words import closest, fix_for_key

SPECS = Path("specs")
SPEC_FILE = "spec.yaml"
OTHER_SPEC_FILE = "spec.yml"

_MOST_FAULTS, _LONGEST_MESSAGE = 20, 400
_UNION_MEMBER = re.compile(r"<[a-z]+>|\[key\]")
_OPTIONAL = [key for key, field in Spec.model_fields.items() if not field.is_required()]


def spec_file(folder: Path) -> Path:
    """The op's spec; where it has none, the place for one."""
    other = folder / OTHER_SPEC_FILE
    return other if other.exists() and not (folder / SPEC_FILE).exists() else folder / SPEC_FILE


def spec_path(op: str) -> Path:
    return spec_file(SPECS / op)


def load_spec(folder: Path) -> Spec:
    """The spec in an op's folder. Raises SpecError with a line for each fault."""
    path = spec_file(folder)
    document = _read(path)
    content = _keys_of(document)
    try:
        spec = Spec.model_validate(content, context=limits.LIMITED)
    except ValidationError as error:
        faults = _explain_all(error.errors(include_url=False)[:_MOST_FAULTS])
    else:
        faults = list(_folder_faults(spec, folder))[:_MOST_FAULTS]
        if not faults:
            return spec
    lines = sorted({(document.line_of(place), message) for place, message in faults})
    raise SpecError("\n".join(_located(path, line, message) for line, message in lines))


def read_keys(path: Path) -> dict[str, Any]:
    """Of a file that need not be a whole spec. Raises SpecError if it cannot be read."""
    return _keys_of(_read(path))


def explain_refusal(error: ValidationError) -> str:
    """For a spec that is in no file."""
    return "; ".join(message for _, message in _explain_all(error.errors(include_url=False)[:_MOST_FAULTS]))


def _keys_of(document: Document) -> dict[str, Any]:
    return {key: value for key, value in document.content.items() if value is not None or key not in _OPTIONAL}


def _read(path: Path) -> Document:
    if not path.is_file():
        raise SpecError(f"{path}: {'not a file' if path.exists() else _why_missing(path.parent)}")
    if path.name == SPEC_FILE and path.with_name(OTHER_SPEC_FILE).exists():
        raise SpecError(f"{path}: there is a {OTHER_SPEC_FILE} too: keep one of them")
    try:
        data = limits.read_up_to(path, limits.SPEC_BYTES)
        if len(data) > limits.SPEC_BYTES:
            raise SpecError(f"{path}: {limits.larger_than(limits.SPEC_BYTES)} for a spec")
        return Document(data)
    except OSError as error:
        raise SpecError(f"{path}: cannot be read: {error.strerror}") from None
    except Unreadable as error:
        raise SpecError(_located(path, error.line, str(error))) from None


def _why_missing(folder: Path) -> str:
    if near := closest(SPEC_FILE, [path.name for path in folder.glob("*")]):
        return f'missing; if "{near}" is the spec, rename it'
    return "missing; every folder in specs/ is an op and needs one, unless its name begins with _ or ."


def _located(path: Path, line: int, message: str) -> str:
    """On one line, with invisible characters shown."""
    shown = "".join(char if char.isprintable() else ascii(char)[1:-1] for char in message[:_LONGEST_MESSAGE])
    return f"{path}:{line}: {shown}{'...' * (len(message) > _LONGEST_MESSAGE)}"


def _folder_faults(spec: Spec, folder: Path) -> Iterator[tuple[Place, str]]:
    if spec.op != folder.name:
        yield ("op",), f'op is "{spec.op}", but the folder is named "{folder.name}": make them agree'
    for index, version in enumerate(spec.versions):
        if version.entry and (folder / f"{version.name}.py").exists():
            yield (
                ("versions", index),
                f'the entry "{version.name}" has the name of the file {version.name}.py: rename one',
            )
    if not (folder / REFERENCE_FILE).is_file():
        if spec.reference.startswith(f"{REFERENCE_FILE}:"):
            yield ("reference",), f"no reference: give a dotted name, or define it in {folder / REFERENCE_FILE}"
        for name, function in spec.baselines.items():
            if function.startswith(f"{REFERENCE_FILE}:"):
                yield ("baselines", name), f'baseline "{name}" needs {folder / REFERENCE_FILE}, which is missing'


def _explain_all(errors: Sequence[ErrorDetails]) -> list[tuple[Place, str]]:
    """A misspelt key is one fault, although it also leaves the right one missing."""
    unknown = [_place(details) for details in errors if details["type"] == "extra_forbidden"]
    misspelt = {place[:-1] for place in unknown if closest(str(place[-1]), _keys_in(place[:-1]))}
    return [
        _explain(details) for details in errors if details["type"] != "missing" or _place(details)[:-1] not in misspelt
    ]


def _explain(details: ErrorDetails) -> tuple[Place, str]:
    cause = details.get("ctx", {}).get("error")
    if isinstance(cause, Inconsistent):
        return cause.place, str(cause)
    place, given = _place(details), details["input"]
    within = f" in {_path(place[:-1])}" if len(place) > 1 else ""
    if details["type"] == "extra_forbidden":
        return place, f'unknown key "{place[-1]}"{within}{_fix(place, given)}'
    if details["type"] == "missing":
        return place, f"{_path(place)} is missing" if isinstance(
            place[-1], int
        ) else f'"{place[-1]}" is missing{within}'
    if cause:
        return place, f"{_path(place)}: {cause}"
    wanted = re.sub(r"^Input | or instance of \w+| after validation.*", "", details["msg"])
    brackets = ": put it in [brackets]" if details["type"] == "list_type" and isinstance(given, str | int) else ""
    found = "nothing" if given is None else f"{given!r:.80}"
    return place, f"{_path(place)}: {wanted[0].lower()}{wanted[1:]}, not {found}{brackets}"


def _fix(place: Place, given: Any) -> str:
    key, known = str(place[-1]), _keys_in(place[:-1])
    if place[0] == "versions" and given == "" and not closest(key, known):
        return "; put a note that holds a comma in quotes"
    if place[0] == "inputs" and len(place) == 3 and key in (*Index.model_fields, *Range.model_fields):
        return "; it belongs in values, as in values: {index: N, unique: true}"
    if key in known and place[-2] == "values":
        return '; give "index" or "range", not both' if key == "range" else '; it goes with "index", not with "range"'
    if key in known:
        return "; it belongs to another kind of input"
    if key in Spec.model_fields and not closest(key, known):
        return "; it belongs at the top level, with no indentation"
    return fix_for_key(key, known) or f"; the keys here are {', '.join(known)}"


def _keys_in(place: Place) -> list[str]:
    models: list[type[Model]]
    match place:
        case ("inputs", _):
            models = [TensorInput, Choice, IntRange, FloatRange, Constant]
        case ("inputs", _, part):
            models = [Index, Range] if part == "values" else [Order]
        case (part, _):
            models = [Axis if part == "axes" else VersionNote]
        case _:
            models = [Spec]
    return list({field.alias or name: None for model in models for name, field in model.model_fields.items()})


def _place(details: ErrorDetails) -> Place:
    """Pydantic's location also names the member of each union that it entered."""
    steps = details["loc"]
    written = len(steps) - 1 if details["type"] == "extra_forbidden" else None
    return tuple(step for at, step in enumerate(steps) if at == written or not _UNION_MEMBER.fullmatch(str(step)))


def _path(place: Place) -> str:
    return "".join(f" item {step + 1}" if isinstance(step, int) else f".{step}" for step in place).lstrip(".")
