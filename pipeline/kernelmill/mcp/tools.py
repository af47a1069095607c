"""The tools that move the work on an op along. Their docstrings are what an agent reads."""

from pathlib import Path
from typing import Any

from kernelmill.authoring import knowledge
from kernelmill.authoring.attempt import Attempt, try_kernel
from kernelmill.authoring.checking import check_of, failure_in_words
from kernelmill.authoring.derive.program import defines, tests_in
from kernelmill.authoring.patches import patched
from kernelmill.authoring.scaffold import read_text
from kernelmill.authoring.versions import add_version, folder_of
from kernelmill.authoring.workbench import Workbench
from kernelmill.errors import UsageError
from kernelmill.failures import Failure
from kernelmill.files import write_atomically
from kernelmill.mcp.context import FULL, Usage
from kernelmill.mcp.reading import Reading
from kernelmill.mcp.registry import tool
from kernelmill.mcp.specs import OpSpec
from kernelmill.records.conversation import Conversation, Tests
from kernelmill.records.op import SpecRecord
from kernelmill.records.summary import OpSummary
from kernelmill.report import wording
from kernelmill.spec.kernel import Kernel
from kernelmill.workspace.plan import read_source, version_files

_MOST_LISTED = 12  # versions in a status
_OWN_COUNTS = "warmup and rep are not used: the timer warms up, and then samples until the median is certain."
_GENERAL_TIPS = ["Mask every load and store.", "Compute in float32.", "Call .contiguous(), or follow the strides."]


class Tools(Reading):
    """For one call, which leaves the new state in `conversation`."""

    def __init__(self, bench: Workbench, conversation: Conversation, usage: Usage) -> None:
        super().__init__(bench, usage)
        self.conversation = conversation
        self.failure: Failure | None = None  # of the kernel that this call has rejected

    @tool()
    def get_current_status(self) -> str:
        """Shows the state (start, write, evaluation or end), each version's verdict, and what to call next."""
        if not (op := self._summary()):
            return f"{self.standing()}\nOps in the workspace: {', '.join(self._bench.plan().ops) or 'none'}."
        lines = [
            f"{name}: {wording.verdict(entry) if entry.verdict else 'not judged yet'}"
            + f"; {wording.kinds(entry.findings)}" * bool(entry.findings)
            for name, entry in op.versions.items()
        ]
        return "\n".join([self.standing(), self._about_the_spec(), *lines[-_MOST_LISTED:]])

    @tool()
    def list_ops(self) -> str:
        """Lists the workspace's ops, each with its state, its verdicts and its best version."""
        plan, lines = self._bench.plan(), []
        for name in sorted([*plan.ops, *plan.broken]):
            op, mark = self._bench.summary(name), " (chosen)" * (name == self.conversation.op)
            standing = op.error or (f"The best is {wording.best(op)}." if op.best else f"It {op.missing}.")
            lines.append(f"{name}{mark}: {op.state}; {wording.verdicts(op)}. {standing}")
        return self._reply(*lines or ["The workspace has no op."])

    @tool(changes=True, interrupts=True)
    def reset_session(self) -> str:
        """Stops a running call, and returns to the state `start`. No kernel or result is deleted."""
        self._update(op=None, state="start", version=None, example=None)
        return self._reply("No op is chosen. Every kernel and record is still there.")

    @tool(changes=True, interrupts=True)
    def reset_all_states(self) -> str:
        """Does what reset_session does, and forgets every op's test code. Specs made from that code are kept."""
        self._update(tests={})
        return self.reset_session()

    @tool(changes=True, interrupts=True)
    def clear_all_states(self) -> str:
        """Does what reset_all_states does, and stops this server from changing the specs that it has made."""
        self._update(derivations={})
        return self.reset_all_states()

    @tool()
    def check_context_usage(self) -> str:
        """Estimates how many tokens this server's calls and replies have used.

        Above 70% of the budget, it writes docs/summarization.md, from which a new conversation can continue.
        """
        usage, name = self._usage, self.conversation.op
        reply = f"About {usage.tokens} of {usage.budget} tokens ({usage.share:.0%}) have gone into these calls."
        if usage.share <= FULL:
            return reply
        path = usage.hand_over(self.standing(), name, self._summary(), self._spec.signature if name else None)
        return f"{reply}\nWrote {path}. Start a new conversation, and have it read that file."

    @tool(changes=True)
    def set_kernel_name(self, name: str) -> str:
        """Chooses the op to work on, such as rms_norm. The ASCII name is that of a new or existing folder in specs/."""
        folder = folder_of(name)
        if name != self.conversation.op or self.conversation.state == "write":
            latest = [path.stem for path in version_files(folder)][-1:]
            state = "end" if self._bench.summary(name).state == "end" else "write"
            self._update(op=name, state=state, version=next(iter(latest), None), example=None)
        return f"The op is {name}. {self._about_the_spec()}\n{self.standing()}"

    @tool("write", "evaluation", changes=True)
    def write_test_code(self, test_code: str) -> str:
        """Sets the op's reference and inputs, so that later calls need no reference_code or test_input_code.

        `test_code` defines the torch function `reference`. For the inputs, it sets `args` and optionally `kwargs`, or
        defines functions without parameters that each return the inputs of one call. Its assertions are not run:
        kernelmill generates its own test cases from those inputs.
        """
        reference, examples = tests_in(test_code)
        derivations = self.conversation.derivations
        if self._spec.is_someone_elses(derivations.get(self._op)):
            tests = Tests(reference_code=reference, example=next(reversed(examples), None))
            self._update(tests=self.conversation.tests | {self._op: tests})
            return self._reply("The op's spec stays as it is. Each version will be tried with your code as well.")
        found = self._spec.derive(reference, examples)
        self._update(derivations=derivations | {self._op: found.derivation}, example=None)
        return self._reply(str(found.news))

    @tool("write", changes=True)
    def write_kernel_code(self, code: str | None = None, path: str | None = None, patch: str | None = None) -> str:
        """Saves the next version: a complete Python file whose `solve(*inputs)` launches Triton kernels.

        Give its `code`, the `path` of a file, or a `patch`. A patch is a unified diff against the latest version, or
        against `path`. The tools that run a kernel take `path` and `patch` too.
        """
        if (code, path, patch) == (None, None, None):
            raise UsageError("give the kernel's code, the path of its file, or a patch")
        file, known = self._save(code, path, patch), knowledge.known_as(self._op)
        self._update(state="evaluation")
        entry = knowledge.catalogue()[known] if known else None
        tips = [*entry.pitfalls, *entry.tips] if entry else _GENERAL_TIPS
        return f"Saved as {file}.\nTips: {' '.join(tips)}\n{self.standing()}"

    @tool("write", "evaluation", changes=True)
    def run_triton_kernel(
        self,
        code: str | None = None,
        test_input_code: str | None = None,
        entry_function: str = "solve",
        path: str | None = None,
        patch: str | None = None,
    ) -> str:
        """Compiles a kernel and calls it once, at a small size, without judging the result. This step is optional.

        `code` is saved as a new version. Without it, the latest version runs. `test_input_code` sets `args` and
        optionally `kwargs`. `entry_function` names a function to use as the version's `solve`.
        """
        file = self._save(code, path, patch, entry_function)
        lines, trial = list[str](), None
        if test_input_code and not self._spec.exists:
            trial = self._spec.for_running(test_input_code)
            self._update(example=test_input_code)
        else:
            lines, trial = self._arrange(test_input_code, None)
        if trial:
            entry, call = self._try(trial, file, only_run=True).summary, "your inputs, scaled down"
        else:
            self._bench.judge(self._op, file.stem, until="run")
            version = self._bench.results(self._op).versions[file.stem]
            entry, call = version.summary, str(getattr(version.records.get("run"), "call", None))
        has_failed = entry.verdict not in (None, "passed") and entry.stage in ("write", "run")
        self._update(state="write" if has_failed else "evaluation")
        self.failure = entry.failure if has_failed else None
        outcome = (
            failure_in_words(entry, file, _read_more) if has_failed else f"ran on {call}. Its result was not judged."
        )
        return self._reply(f"{self._op} {file.stem}: {outcome}", *lines)

    @tool("write", "evaluation", changes=True)
    def validate_correctness(
        self,
        kernel_code: str | None = None,
        reference_code: str | None = None,
        test_input_code: str | None = None,
        rtol: float | None = None,
        atol: float | None = None,
        path: str | None = None,
        patch: str | None = None,
    ) -> str:
        """Judges a kernel on about 100 cases of many sizes, layouts and values. If it passes, times and ranks it too.

        The reply says why the kernel failed, or what slows it down. `kernel_code` is saved as a new version. Without
        it, the latest version is judged.

        If the op has no spec yet, give these once:
        - `reference_code`, such as "def reference(x, slope): return torch.where(x > 0, x, slope * x)"
        - `test_input_code` at the size to be timed, such as "args = [torch.randn(4096, 1024), 0.1]". It may also set
          `kwargs`. A tensor with `requires_grad=True` has its gradient judged: see get_torch_op_info("backward").

        Integer inputs are generated as indices, unique slots, lengths or offsets, depending on how the reference uses
        them. To have an ignored value such as -100 tested, include it in your inputs. In later calls, new inputs add a
        size or a dtype, and a new reference replaces the old one. You can also edit specs/<op>/spec.yaml to add
        `optional: true`, `layout: rows` or `{float: [lo, hi]}`.

        `rtol` and `atol` are ignored, because each case gets its own tolerance, calibrated against float64.
        """
        ignored = ["rtol and atol are not used: each case has a tolerance calibrated against float64."]
        file = self._save(kernel_code or None, path, patch)
        return self._evaluate(file, test_input_code, reference_code, ignored * ((rtol, atol) != (None, None)))

    @tool("write", "evaluation", changes=True)
    def measure_kernel_time(
        self,
        kernel_code: str | None = None,
        test_input_code: str | None = None,
        warmup: int | None = None,
        rep: int | None = None,
        path: str | None = None,
        patch: str | None = None,
    ) -> str:
        """Times a kernel on each workload. It must first pass the checks of validate_correctness, which this runs."""
        file = self._save(kernel_code or None, path, patch)
        return self._evaluate(file, test_input_code, None, [_OWN_COUNTS] * ((warmup, rep) != (None, None)))

    @tool("write", "evaluation", changes=True)
    def benchmark_kernel(
        self,
        kernel_code: str | None = None,
        test_input_code: str | None = None,
        reference_code: str | None = None,
        warmup: int | None = None,
        rep: int | None = None,
        path: str | None = None,
        patch: str | None = None,
    ) -> str:
        """Times a kernel against eager torch and torch.compile, after judging it as validate_correctness does."""
        file = self._save(kernel_code or None, path, patch)
        return self._evaluate(file, test_input_code, reference_code, [_OWN_COUNTS] * ((warmup, rep) != (None, None)))

    @tool("evaluation", "end", changes=True)
    def force_transition_to_write(self) -> str:
        """Returns to the state `write`, so that you can add another version. Nothing is lost."""
        self._update(state="write")
        return self.standing()

    @tool("end")
    def get_best_kernel(self) -> str:
        """Returns the best version's file name, measurements and code."""
        results = self._bench.results(self._op)
        assert results.selection and results.selection.best
        check, log = check_of(results, results.selection.best), self._bench.layout.op_log(self._op)
        code = wording.fenced(results.versions[check.version].source, "python")
        return f"The best is {check.file}. {check.in_words(_read_more)}\nLog: {log}\n{code}"

    def standing(self) -> str:
        state, op = self.conversation.state, self._summary()
        if not op:
            return "State: start. Next: set_kernel_name(name)."
        if state == "end":
            return "State: end. Next: get_best_kernel(), or force_transition_to_write() to try another version."
        if state == "evaluation":
            needs = (
                "" if self._spec.exists or knowledge.known_as(self._op) else "reference_code=..., test_input_code=..."
            )
            return f"State: evaluation. Next: validate_correctness({needs}), or force_transition_to_write()."
        if op.state == "end":
            return (
                f"State: write. Next: write_kernel_code(code). The best so far is {op.best}; "
                f'to settle for it, call set_kernel_name("{self._op}").'
            )
        missing = f" {self._op} {op.missing}." if op.state == "write" else ""
        return f"State: write.{missing} Next: write_kernel_code(code)."

    @property
    def _op(self) -> str:
        assert self.conversation.op
        return self.conversation.op

    @property
    def _spec(self) -> OpSpec:
        return OpSpec(self._bench, self._op)

    def _summary(self) -> OpSummary | None:
        return self._bench.summary(self._op) if self.conversation.op else None

    def _update(self, **changes: Any) -> None:
        self.conversation = self.conversation.model_copy(update=changes)

    def _reply(self, *lines: str) -> str:
        return "\n".join([*lines, self.standing()])

    def _about_the_spec(self) -> str:
        if self._spec.exists:
            signature = self._spec.signature
            return (
                f"A version defines {signature}." if signature else f"Fix this: {self._bench.summary(self._op).error}"
            )
        own = "validate_correctness makes one from its reference_code and test_input_code."
        if known := knowledge.known_as(self._op):
            signature = knowledge.catalogue()[known].signature
            return f"It has no spec yet. The catalogue's will be used, with the arguments of {signature}; or {own}"
        return f"It has no spec yet: {own}"

    def _save(self, code: str | None, path: str | None, patch: str | None, entry: str = "solve") -> Path:
        """With none of the three, the version that was last worked on."""
        if code is not None and path:
            raise UsageError("give the code or a path, not both")
        code = read_text(Path(path).expanduser()) if path else code
        if code is not None and not code.strip():
            raise UsageError("the code is empty: give a whole Python file that defines `solve`")
        present = {file.stem: file for file in version_files(folder_of(self._op))}
        if code is None and not present:
            raise UsageError(f"{self._op} has no version yet: call write_kernel_code(code)")
        file = present.get(self.conversation.version or "") or next(reversed(present.values()), Path())
        if patch:
            code = patched(read_text(file) if code is None else code, patch)
        if entry != "solve":
            text, line = read_text(file) if code is None else code, f"\n\n\nsolve = {entry}\n"
            if not (entry.isidentifier() and defines(text, "the kernel", entry)):
                raise UsageError(f"entry_function is {entry!r:.80}, which the kernel does not define")
            if code is None and not defines(text, "the kernel", "solve"):  # it could not have run without that line
                write_atomically(file, text.rstrip() + line)
            elif not text.endswith(line):
                code = text.rstrip() + line
        file = file if code is None else add_version(self._op, code.encode(errors="replace"))
        self._update(version=file.stem)
        return file

    def _arrange(self, example: str | None, reference: str | None) -> tuple[list[str], SpecRecord | None]:
        derivations = self.conversation.derivations
        example = example or (self.conversation.example if reference else None)
        found = self._spec.arrange(derivations.get(self._op), example, reference)
        if found.derivation:
            self._update(derivations=derivations | {self._op: found.derivation}, example=None)
        return list(filter(None, [found.news])), found.trial

    def _try(self, snapshot: SpecRecord, file: Path, *, only_run: bool = False) -> Attempt:
        bench = self._bench
        return try_kernel(bench.engine, bench.op_for(snapshot), Kernel(file.name, read_source(file)), only_run=only_run)

    def _evaluate(self, file: Path, example: str | None, reference: str | None, notes: list[str]) -> str:
        if not (example or reference) and (tests := self.conversation.tests.get(self._op)):
            example, reference = tests.example, tests.reference_code
        lines, trial = self._arrange(example, reference)
        has_passed = True
        if trial:
            tried = self._try(trial, file)
            entry, has_passed = tried.summary, tried.summary.verdict == "passed"
            self.failure = entry.failure
            if not has_passed and example:
                self._spec.adopt_failure(file.stem, tried.failed_cases)
            figures = "; ".join(figure.in_words for figure in tried.figures)
            outcome = f"passed. {figures}" if has_passed else f"{entry.verdict}. {entry.reason}"
            lines.append(f"With your code in place of the spec's, which stays as it is: {outcome}")
        self._bench.judge(self._op)
        check = check_of(self._bench.results(self._op), file.stem)
        self.failure = check.failure or self.failure
        self._update(state="end" if has_passed and check.verdict == "passed" and check.state == "end" else "write")
        return self._reply(check.in_words(_read_more), *lines, *notes)


def _read_more(topic: str) -> str:
    return f'get_torch_op_info("{topic}")'
