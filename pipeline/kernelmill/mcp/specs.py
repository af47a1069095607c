"""What becomes of a call's `test_input_code` and `reference_code`.

They make the spec of an op that has none, and later widen it. A spec that someone else wrote is never changed: the
version is tried on them apart, in a workspace of its own.
"""

import fcntl
import shutil
from dataclasses import dataclass
from pathlib import Path

from kernelmill.authoring import knowledge
from kernelmill.authoring.derive.client import derive
from kernelmill.authoring.derive.messages import AsWorkload, FromExamples
from kernelmill.authoring.derive.program import defines
from kernelmill.authoring.scaffold import files_of, from_catalogue, with_schema, write_spec
from kernelmill.authoring.versions import folder_of
from kernelmill.authoring.workbench import Progress, Workbench
from kernelmill.errors import UsageError
from kernelmill.files import digest_files
from kernelmill.records.conversation import Derivation
from kernelmill.records.summary import OpSummary, Summary
from kernelmill.records.version import KeptCase
from kernelmill.report import wording
from kernelmill.spec.loader import SPEC_FILE, spec_file
from kernelmill.spec.model import REFERENCE_FILE, Spec
from kernelmill.spec.writer import as_yaml
from kernelmill.workflow.focus import Focus
from kernelmill.workspace.turn import take_turn

Files = dict[str, str]

_ANY_REFERENCE = """
def reference(*args, **kwargs):
    return next(value for value in (*args, *kwargs.values()) if torch.is_tensor(value)).clone()
"""


@dataclass(frozen=True)
class Arrangement:
    derivation: Derivation | None
    news: str | None = None  # what was done to the spec
    trial: Files | None = None


class OpSpec:
    def __init__(self, bench: Workbench, op: str, progress: Progress) -> None:
        self._bench, self._op, self._progress = bench, op, progress
        self._folder = folder_of(op)

    @property
    def exists(self) -> bool:
        return spec_file(self._folder).exists()

    @property
    def signature(self) -> str | None:
        if self.exists and not self._bench.summary(self._op).error:
            return wording.signature(self._bench.results(self._op).plan.spec)
        return None

    def arrange(self, known: Derivation | None, example: str | None, reference: str | None) -> Arrangement:
        """Afterwards the op has a spec."""
        if not self.exists and (self._folder / REFERENCE_FILE).exists():
            raise UsageError(f"{self._folder} has a {REFERENCE_FILE} but no {SPEC_FILE}: write that, or move it away")
        old = known if self.exists and known and known.digest == self._digest() else None
        if (reference and (old or not self.exists)) or (example and old and old.reference_code):
            examples = list(dict.fromkeys([*(old.examples if old else []), *filter(None, [example])]))
            source = reference or (old.reference_code if old else None)
            if old and (source, examples) == (old.reference_code, old.examples):
                return Arrangement(old)
            examples.sort(key=lambda code: code == example)
            derived = derive(FromExamples(op=self._op, source=source, examples=examples), self._progress)
            written = self._write(files_of(derived), "your code", source, derived.examples)
            return Arrangement(written.derivation, " ".join([str(written.news), *derived.notes]))
        if self.exists:
            return Arrangement(known, trial=self._trial(example, reference))
        if not knowledge.known_as(self._op):
            raise UsageError(
                f"{self._op} has no spec yet: call validate_correctness with reference_code and test_input_code. "
                "Only a kernel that is judged is timed"
            )
        written = self._write(from_catalogue(self._op)[0], "the catalogue", None, [])
        return Arrangement(written.derivation, written.news, self._trial(example, None))

    def for_running(self, example: str) -> Files:
        """A spec with those inputs, and a reference that means nothing."""
        return files_of(derive(FromExamples(op=self._op, source=_ANY_REFERENCE, examples=[example]), self._progress))

    def try_apart(self, files: Files, kernel: Path, focus: Focus) -> OpSummary:
        root = self._bench.layout.trials
        root.mkdir(parents=True, exist_ok=True)
        with (root / "lock").open("a") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)  # another server may share the workspace
            shutil.rmtree(root / self._folder.parent, ignore_errors=True)
            (root / self._bench.layout.shown).unlink(missing_ok=True)
            write_spec(root / self._folder, files)
            shutil.copyfile(kernel, root / self._folder / kernel.name)
            bench = self._bench.elsewhere(root)
            bench.run(focus, self._progress)
            return Summary.read(root / bench.layout.summary_json).ops[self._op]

    def adopt_failure(self, version: str) -> None:
        """A case from a trial of other inputs is one of the spec's too, so the version has to face it there."""
        layout = self._bench.layout
        with take_turn():
            for path in (layout.trials / layout.kept_cases(self._op)).glob("*.json"):
                if (kept := KeptCase.read(path)).version == version:
                    kept.keep_in(layout.kept_cases(self._op))
            results = self._bench.results(self._op)
            if results.versions[version].summary.verdict == "passed":
                results.versions[version].plan.records["validate"].unlink()

    def _digest(self) -> str:
        return digest_files(path for path in (spec_file(self._folder), self._folder / REFERENCE_FILE) if path.exists())

    def _write(self, files: Files, origin: str, source: str | None, examples: list[str]) -> Arrangement:
        write_spec(self._folder, with_schema(files))
        snapshot = self._bench.results(self._op).plan.snapshot
        timed = "; ".join(f"{wording.sizes(case.sizes)} {case.dtype}" for case in snapshot.spec.workload_cases)
        news = (
            f"Wrote {spec_file(self._folder)} from {origin}: {wording.signature(snapshot.spec)}, "
            f"in {', '.join(snapshot.spec.dtypes)}. It is ranked at {timed}."
        )
        return Arrangement(Derivation(reference_code=source, examples=examples, digest=self._digest()), news)

    def _trial(self, example: str | None, reference: str | None) -> Files | None:
        snapshot = self._bench.results(self._op).plan.snapshot
        spec, source = snapshot.spec, snapshot.reference_source or ""
        content = spec.model_dump(mode="json", by_alias=True, exclude_defaults=True, exclude={"baselines"})
        if example:
            content |= derive(AsWorkload(spec=spec, example=example), self._progress).spec
        if reference:
            if not defines(reference, "reference_code", "reference"):
                raise UsageError("reference_code does not define `reference`")
            content.pop("reference", None)
            source = f"{source}\nimport torch\nglobals().pop('oracle', None)\n{reference}"
        elif Spec.model_validate(content).workload_cases[0] in spec.workload_cases:
            return None
        return {SPEC_FILE: as_yaml(content), **({REFERENCE_FILE: source} if source else {})}
