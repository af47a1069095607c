"""Makes workspaces and ops."""

import re
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from kernelmill.authoring import knowledge
from kernelmill.authoring.derive.client import derive
from kernelmill.authoring.derive.messages import Derived, FromExamples, FromProblem
from kernelmill.authoring.derive.program import defines
from kernelmill.authoring.first_version import indexing_kernel
from kernelmill.authoring.versions import add_version, folder_of
from kernelmill.bundle import EXAMPLE_OP, KNOWLEDGE, LIBRARY, SLURM_PROFILE
from kernelmill.errors import UsageError
from kernelmill.files import write_atomically
from kernelmill.model import Model
from kernelmill.spec.limits import SOURCE_BYTES, larger_than
from kernelmill.spec.loader import SPEC_FILE, SPECS, read_keys, spec_file
from kernelmill.spec.model import REFERENCE_FILE, Spec
from kernelmill.spec.schema import SCHEMA_COMMENT, SCHEMA_FILE, is_edited, schema_text
from kernelmill.spec.writer import as_yaml
from kernelmill.workspace.plan import demand_workspace, read_source

AGENTS = "AGENTS.md"
_IGNORED = ("/results/", ".snakemake/", ".triton/", "/.cache/", "/.config/")  # in a container it is the home folder
_TORCH_MODULES = ("torch.nn.functional", "torch", "torch.special", "torch.linalg")


class Made(Model):
    op: str
    files: list[Path]
    kernel: Path | None = None
    notes: list[str] = []


def init(directory: Path) -> None:
    """The example comes last and whole, so a failed attempt can be repeated."""
    example = directory / SPECS / EXAMPLE_OP.name
    if example.exists():
        raise UsageError(f"{example} exists, so this is a workspace already: use `kernelmill run` there")
    files = with_schema(files_in(EXAMPLE_OP), directory)
    furnish(directory)
    write_folder(example, files)


def furnish(directory: Path) -> None:
    """Adds AGENTS.md and the lines of .gitignore that are missing."""
    if not (directory / AGENTS).exists():
        write_atomically(directory / AGENTS, read_text(KNOWLEDGE / AGENTS))
    ignore = (directory / ".gitignore").resolve()
    present = ignore.read_bytes() if ignore.exists() else b""
    added = [pattern + b"\n" for pattern in map(str.encode, _IGNORED) if pattern not in present.splitlines()]
    if added:
        write_atomically(ignore, b"".join([present, b"\n" if present and not present.endswith(b"\n") else b"", *added]))


def add_slurm_profile(directory: Path) -> Path:
    profile = directory / "profiles" / SLURM_PROFILE.name
    if profile.exists():
        raise UsageError(f"{profile} exists: move it away to get a new copy")
    write_folder(profile, files_in(SLURM_PROFILE))
    return profile


def new_op(name: str, reference: str | None = None, example: str | None = None, *, gradients: bool = False) -> Made:
    """`reference` is a dotted name or a file that defines `reference`; left out, `name` says what it is."""
    demand_workspace()
    if "." in name and not reference:
        name, reference = name.rpartition(".")[2], name
    _demand_vacancy(name)
    if not reference and not example and knowledge.known_as(name):
        files, kernel = from_catalogue(name, gradients=gradients)
        return _make(
            name, files, kernel, ["Put the gradients' formulas in v1.py where it says TODO."] * ("TODO" in kernel)
        )
    source = read_text(Path(reference)) if reference and reference.endswith(".py") else None
    names = [reference] if reference else [f"{module}.{name}" for module in _TORCH_MODULES]
    derived = derive(FromExamples(op=name, names=names, source=source, examples=[example] if example else []))
    forward_only = {key: value for key, value in derived.spec.items() if key != "gradients"}
    derived = derived.model_copy(update={"spec": _with_gradients(derived.spec) if gradients else forward_only})
    spec = Spec.model_validate(derived.spec)
    pattern, kernel = (indexing_kernel(spec) or [derived.pattern])[0], knowledge.first_kernel(spec, derived.pattern, {})
    notes = [*derived.notes, f"v1.py is the {pattern} template: put the op's formula where it says TODO."]
    return _make(name, files_of(derived), kernel, notes)


def import_problem(problem: Path, solution: Path | None, name: str | None, *, in_eval_mode: bool) -> Made:
    """Imported again, a problem leaves its spec as it is and only adds the solution."""
    demand_workspace()
    name = name or re.sub(r"[^a-z0-9]+", "_", problem.stem.lower()).strip("_") or "problem"
    folder, source = folder_of(name), read_text(problem)
    solved = read_text(solution) if solution else source if defines(source, problem.name, "ModelNew") else None
    if solution and solved is not None and not defines(solved, solution.name, "ModelNew"):
        raise UsageError(f"{solution} does not define `ModelNew`")
    derived = derive(FromProblem(op=name, file=problem.name, source=source, solution=solved, in_eval_mode=in_eval_mode))
    present = folder / REFERENCE_FILE
    if derived.kernel and present.is_file() and read_text(present) == derived.reference:
        kernel = add_version(name, derived.kernel.encode())
        return Made(op=name, files=[kernel], kernel=kernel)
    _demand_vacancy(name)
    return _make(name, files_of(derived), derived.kernel, derived.notes)


def from_catalogue(op: str, *, gradients: bool = False) -> tuple[dict[str, str], str]:
    """The files of a known op's spec, and a first kernel."""
    known = knowledge.known_as(op)
    assert known
    entry = knowledge.catalogue()[known]
    if entry.spec:
        content = {"op": op, **entry.spec}
        content = _with_gradients(content) if gradients else content
        return {SPEC_FILE: as_yaml(content)}, knowledge.first_kernel(Spec(**content), entry.pattern, entry.code)
    files = {
        path.name: read_text(path) for path in (LIBRARY / known).iterdir() if path.name in (SPEC_FILE, REFERENCE_FILE)
    }
    text = files[SPEC_FILE].partition("\nversions:")[0].replace(f"op: {known}\n", as_yaml({"op": op}), 1)
    kernel = read_text(LIBRARY / known / "v1.py")
    if not gradients:
        text, kernel = re.sub(r"\ngradients:.*", "", text), knowledge.without_backward(kernel)
    elif knowledge.BACKWARD_PASS not in kernel:
        content = _with_gradients(read_keys(LIBRARY / known / SPEC_FILE))
        text += f"\ngradients: [{', '.join(content['gradients'])}]"
        kernel = knowledge.with_backward(kernel, Spec.model_validate(content))
    return files | {SPEC_FILE: f"{text}\n"}, kernel


def _with_gradients(content: Mapping[str, Any]) -> dict[str, Any]:
    """Of every input that can have one, unless it names some."""
    spec = Spec.model_validate(content)
    if not (names := spec.gradients or [name for name in spec.tensors if not spec.objection_to_gradient(name)]):
        raise UsageError(f"--gradients: no input of {spec.op} is a float of 16 bits or more in each of its dtypes")
    return {**content, "gradients": names}


def files_of(derived: Derived) -> dict[str, str]:
    return {SPEC_FILE: as_yaml(derived.spec), **({REFERENCE_FILE: derived.reference} if derived.reference else {})}


def write_spec(folder: Path, files: Mapping[str, str]) -> None:
    """Replaces the one that is there."""
    if REFERENCE_FILE not in files:
        (folder / REFERENCE_FILE).unlink(missing_ok=True)
    for name, text in sorted(files.items()):
        write_atomically(spec_file(folder) if name == SPEC_FILE else folder / name, text)


def with_schema(files: Mapping[str, str], workspace: Path = Path()) -> dict[str, str]:
    """Updates the workspace's schema unless it has been edited, and returns the files with a comment that names it."""
    if not is_edited(workspace / SCHEMA_FILE):
        write_atomically(workspace / SCHEMA_FILE, schema_text())
    return {**files, SPEC_FILE: SCHEMA_COMMENT + files[SPEC_FILE].removeprefix(SCHEMA_COMMENT)}


def _demand_vacancy(op: str) -> None:
    if (folder := folder_of(op)).exists():
        raise UsageError(f"{folder} exists: add your kernel to it, or choose another name")


def _make(op: str, files: Mapping[str, str], kernel: str | None, notes: Sequence[str]) -> Made:
    folder, files = folder_of(op), {**with_schema(files), **({"v1.py": kernel} if kernel else {})}
    write_folder(folder, files)
    if is_edited(Path(SCHEMA_FILE)):
        notes = [*notes, f"{SCHEMA_FILE} has been edited, so it stays as it is. Delete it to get the current schema."]
    made = [folder / name for name in files]
    return Made(op=op, files=made, kernel=made[-1] if kernel else None, notes=list(notes))


def write_folder(folder: Path, files: Mapping[str, str]) -> None:
    """It appears whole or not at all, so a run beside this never sees half an op."""
    folder.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".", dir=folder.parent) as scratch:
        for name, text in files.items():
            write_atomically(Path(scratch, folder.name, name), text)
        Path(scratch, folder.name).rename(folder)


def files_in(folder: Path) -> dict[str, str]:
    return {path.name: read_text(path) for path in folder.iterdir() if path.is_file()}


def read_text(path: Path) -> str:
    try:
        if len(source := read_source(path)) > SOURCE_BYTES:
            raise UsageError(f"{path} {larger_than(SOURCE_BYTES)}")
        return re.sub(r"\r\n?", "\n", source.decode("utf-8-sig"))
    except UnicodeDecodeError as error:
        raise UsageError(f"{path} is not UTF-8 text ({error.reason} at byte {error.start}): save it as UTF-8") from None
    except OSError as error:
        raise UsageError(f"{path} cannot be read: {error.strerror}") from None
