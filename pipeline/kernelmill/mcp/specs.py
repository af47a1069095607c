"""What becomes of a call's `test_input_code` and `reference_code`.

They make the spec of an op that has none, and later widen it. A spec that someone else wrote is never changed: the
version is tried on them apart, and nothing of that is stored but the cases that it fails.
"""

from collections.abc import Sequence
from dataclasses import dataclass

from kernelmill.authoring import knowledge
from kernelmill.authoring.derive.client import derive
from kernelmill.authoring.derive.messages import AsWorkload, FromExamples
from kernelmill.authoring.derive.program import defines
from kernelmill.authoring.scaffold import files_of, from_catalogue, with_schema, write_spec
from kernelmill.authoring.versions import folder_of
from kernelmill.authoring.workbench import Workbench
from kernelmill.benchmark import phrases
from kernelmill.errors import UsageError
from kernelmill.files import digest_files
from kernelmill.records.conversation import Derivation
from kernelmill.records.op import SpecRecord
from kernelmill.report import wording
from kernelmill.spec.case import Case
from kernelmill.spec.loader import SPEC_FILE, spec_file
from kernelmill.spec.model import REFERENCE_FILE, Spec
from kernelmill.workspace.kept_cases import keep_cases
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
    trial: SpecRecord | None = None


class OpSpec:
    def __init__(self, bench: Workbench, op: str) -> None:
        self._bench, self._op, self._progress = bench, op, bench.progress
        self._folder = folder_of(op)

    @property
    def exists(self) -> bool:
        return spec_file(self._folder).exists()

    @property
    def signature(self) -> str | None:
        if self.exists and not self._bench.summary(self._op).error:
            return wording.signature(self._bench.plan_of(self._op).spec)
        return None

    def is_someone_elses(self, known: Derivation | None) -> bool:
        """Raises UsageError if it is only half there."""
        if not self.exists and (self._folder / REFERENCE_FILE).exists():
            raise UsageError(f"{self._folder} has a {REFERENCE_FILE} but no {SPEC_FILE}: write that, or move it away")
        return self.exists and not (known and known.digest == self._digest())

    def derive(self, source: str | None, examples: list[str]) -> Arrangement:
        """Replaces the spec. The last example decides the signature."""
        derived = derive(FromExamples(op=self._op, source=source, examples=examples), self._progress)
        written = self._write(files_of(derived), "your code", source, derived.examples)
        return Arrangement(written.derivation, " ".join([str(written.news), *derived.notes]))

    def arrange(self, known: Derivation | None, example: str | None, reference: str | None) -> Arrangement:
        """Afterwards the op has a spec."""
        old = None if self.is_someone_elses(known) or not self.exists else known
        if (reference and (old or not self.exists)) or (example and old and old.reference_code):
            examples = list(dict.fromkeys([*(old.examples if old else []), *filter(None, [example])]))
            source = reference or (old.reference_code if old else None)
            if old and (source, examples) == (old.reference_code, old.examples):
                return Arrangement(old)
            return self.derive(source, sorted(examples, key=lambda code: code == example))
        if self.exists:
            return Arrangement(known, trial=self._trial(example, reference))
        if not knowledge.known_as(self._op):
            raise UsageError(
                f"{self._op} has no spec yet: call validate_correctness with reference_code and test_input_code. "
                "Only a kernel that is judged is timed"
            )
        written = self._write(
            from_catalogue(self._op, gradients="requires_grad" in (example or ""))[0], "the catalogue", None, []
        )
        return Arrangement(written.derivation, written.news, self._trial(example, None))

    def for_running(self, example: str) -> SpecRecord:
        """A spec with those inputs, and a reference that means nothing."""
        derived = derive(FromExamples(op=self._op, source=_ANY_REFERENCE, examples=[example]), self._progress)
        return SpecRecord(spec=Spec.model_validate(derived.spec), reference_source=derived.reference)

    def adopt_failure(self, version: str, cases: Sequence[Case]) -> None:
        """A case from a trial of other inputs is one of the spec's too, so the version has to face it there."""
        with take_turn(self._op):
            keep_cases(self._bench.layout.kept_cases(self._op), version, cases)
            if (own := self._bench.results(self._op).versions[version]).summary.verdict == "passed":
                own.plan.records["validate"].unlink()

    def _digest(self) -> str:
        return digest_files(path for path in (spec_file(self._folder), self._folder / REFERENCE_FILE) if path.exists())

    def _write(self, files: Files, origin: str, source: str | None, examples: list[str]) -> Arrangement:
        write_spec(self._folder, with_schema(files))
        snapshot = self._bench.plan_of(self._op).snapshot
        timed = "; ".join(phrases.workload_in_words(case) for case in snapshot.spec.workload_cases)
        news = (
            f"Wrote {spec_file(self._folder)} from {origin}: {wording.signature(snapshot.spec)}, "
            f"in {', '.join(snapshot.spec.dtypes)}. It is ranked at {timed}."
        )
        return Arrangement(Derivation(reference_code=source, examples=examples, digest=self._digest()), news)

    def _trial(self, example: str | None, reference: str | None) -> SpecRecord | None:
        snapshot = self._bench.plan_of(self._op).snapshot
        spec, source = snapshot.spec, snapshot.reference_source or ""
        content = spec.model_dump(mode="json", by_alias=True, exclude_defaults=True, exclude={"baselines"})
        if example:
            content |= derive(AsWorkload(spec=spec, example=example), self._progress).spec
        if reference:
            if not defines(reference, "reference_code", "reference"):
                raise UsageError("reference_code does not define `reference`")
            content.pop("reference", None)
            source = f"{source}\nimport torch\nglobals().pop('oracle', None)\n{reference}"
        elif (tried := Spec.model_validate(content)).workload_cases[0] in spec.workload_cases and set(
            tried.gradients
        ) <= set(spec.gradients):
            return None
        return SpecRecord(spec=Spec.model_validate(content), reference_source=source or None)
