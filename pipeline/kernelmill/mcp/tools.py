"""The tools. Their docstrings are what an agent reads."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

from kernelmill.authoring import knowledge
from kernelmill.authoring.checking import check_of, failure_in_words
from kernelmill.authoring.trial import Trial, try_kernel
from kernelmill.authoring.versions import add_version, folder_of
from kernelmill.authoring.workbench import Workbench
from kernelmill.errors import UsageError
from kernelmill.execution.host import find_gpus
from kernelmill.failures import Failure
from kernelmill.mcp.context import FULL, Usage
from kernelmill.mcp.specs import OpSpec
from kernelmill.records.conversation import Conversation
from kernelmill.records.environment import EnvironmentRecord
from kernelmill.records.op import SpecRecord, State
from kernelmill.records.summary import OpSummary
from kernelmill.report import wording
from kernelmill.spec.kernel import Kernel
from kernelmill.workspace.plan import read_source, version_files

Method = TypeVar("Method", bound=Callable[..., str])

_MOST_LISTED = 12  # versions in a status
_GENERAL_TIPS = ["Mask every load and store.", "Compute in float32.", "Call .contiguous(), or follow the strides."]


@dataclass(frozen=True)
class Tool:
    states: tuple[State, ...]  # none: any
    changes: bool  # the state or the workspace, so only one such runs at a time


TOOLS: dict[str, Tool] = {}


def tool(*states: State, changes: bool = False) -> Callable[[Method], Method]:
    def register(method: Method) -> Method:
        TOOLS[method.__name__] = Tool(states, changes)
        return method

    return register


class Tools:
    """For one call, which leaves the new state in `conversation`."""

    def __init__(self, bench: Workbench, conversation: Conversation, usage: Usage) -> None:
        self._bench, self.conversation, self._usage = bench, conversation, usage
        self.failure: Failure | None = None  # of the kernel that this call has rejected

    @tool()
    def get_current_status(self) -> str:
        """The state (start, write, evaluation or end), the op's versions with their verdicts, and what to call next."""
        if not (op := self._summary()):
            return f"{self.standing()}\nOps in the workspace: {', '.join(self._bench.plan().ops) or 'none'}."
        lines = [
            f"{name}: {wording.verdict(entry) if entry.verdict else 'not judged yet'}"
            + f"; {wording.kinds(entry.findings)}" * bool(entry.findings)
            for name, entry in op.versions.items()
        ]
        return "\n".join([self.standing(), self._about_the_spec(), *lines[-_MOST_LISTED:]])

    @tool()
    def check_context_usage(self) -> str:
        """Estimates the tokens that these calls have taken. Past 70% of the budget, writes docs/summarization.md."""
        usage, name = self._usage, self.conversation.op
        reply = f"About {usage.tokens} of {usage.budget} tokens ({usage.share:.0%}) have gone into these calls."
        if usage.share <= FULL:
            return reply
        path = usage.hand_over(self.standing(), name, self._summary(), self._spec.signature if name else None)
        return f"{reply}\nWrote {path}. Start a new conversation, and have it read that file."

    @tool()
    def get_overview(self) -> str:
        """How the work goes, what a kernel may do, and the verdicts. Read this first."""
        self._usage.begin_again()
        return knowledge.page("overview")

    @tool()
    def get_triton_syntax(self) -> str:
        """Triton's language and its limits, with examples."""
        return knowledge.page("syntax")

    @tool()
    def get_torch_op_info(self, op_name: str = "") -> str:
        """A torch op's signature, formula, traffic, pitfalls and tips; with no name, a list.

        Also takes "tuning", or the topic that a failure or a finding names.
        """
        if not op_name:
            return knowledge.topics_in_words()
        return knowledge.op_info(op_name) if knowledge.known_as(op_name) else knowledge.explain(op_name)

    @tool()
    def get_kernel_template(self, pattern: str = "elementwise") -> str:
        """A whole, right kernel to start from. `pattern` is elementwise, reduction, matmul or fused."""
        return knowledge.template(pattern.strip().lower())

    @tool()
    def check_gpu_status(self) -> str:
        """Which device kernels are judged on, and whether they can be timed."""
        settings, gpus = self._bench.settings, list(find_gpus().values())
        if settings.kind != "cuda":
            return (
                "No GPU is in use. Kernels are judged under Triton's interpreter and compiled for sm_90. Nothing is "
                "timed: versions are ranked by the bytes that they move. Code may still say device='cuda'."
            )
        found = f"{len(gpus)} x {gpus[0].name}, {gpus[0].memory_mib} MiB each" if gpus else settings.device
        probed = EnvironmentRecord.read_if_present(self._bench.layout.environment(settings.key))
        return f"{found}. " + (
            f"{wording.platform(probed.platform)}; timed by {probed.timer}." if probed else "Not used yet."
        )

    @tool(changes=True)
    def set_kernel_name(self, name: str) -> str:
        """Chooses the op to work on: a folder in specs/, which need not exist. The name is ASCII, such as rms_norm."""
        folder = folder_of(name)
        if name != self.conversation.op or self.conversation.state == "write":
            latest = [path.stem for path in version_files(folder)][-1:]
            state = "end" if self._bench.summary(name).state == "end" else "write"
            self._update(op=name, state=state, version=next(iter(latest), None), example=None)
        return f"The op is {name}. {self._about_the_spec()}\n{self.standing()}"

    @tool("write", changes=True)
    def write_kernel_code(self, code: str) -> str:
        """Saves the next version: a whole Python file that defines `solve(*inputs)`, which launches Triton kernels."""
        file, known = self._save(code), knowledge.known_as(self._op)
        self._update(state="evaluation")
        entry = knowledge.catalogue()[known] if known else None
        tips = [*entry.pitfalls, *entry.tips] if entry else _GENERAL_TIPS
        return f"Saved as {file}.\nTips: {' '.join(tips)}\n{self.standing()}"

    @tool("write", "evaluation", changes=True)
    def run_triton_kernel(self, code: str | None = None, test_input_code: str | None = None) -> str:
        """Compiles a kernel and calls it once, at a small size, without judging the result. This step is optional.

        `code` is saved as a version; the default is the latest. `test_input_code` sets `args` and perhaps `kwargs`.
        """
        file = self._save(code)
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
    ) -> str:
        """Judges a kernel on about 70 cases of many sizes, layouts and values; times, ranks and diagnoses a pass.

        `kernel_code` is saved as a version; the default is the latest. An op with no spec needs, once,
        `reference_code`, such as "def reference(x, slope): return torch.where(x > 0, x, slope * x)", and
        `test_input_code` at the size to be timed, such as "args = [torch.randn(4096, 1024), 0.1]"; it may set `kwargs`.
        With `requires_grad=True` on a tensor, its gradient is judged too: read the topic `backward`.
        Integer inputs become indices, unique slots, lengths or offsets, as the reference uses them; put an ignored
        value such as -100 among them to have it drawn. The spec is a file, where you can add `optional: true`,
        `layout: rows` or `{float: [lo, hi]}`. Other inputs later add a size or a dtype, and another reference
        replaces the first. `rtol` and `atol` are not used: each case's tolerance is calibrated against float64.
        """
        ignored = ["rtol and atol are not used: each case has a tolerance calibrated against float64."]
        return self._evaluate(kernel_code, test_input_code, reference_code, ignored * ((rtol, atol) != (None, None)))

    @tool("write", "evaluation", changes=True)
    def measure_kernel_time(self, kernel_code: str | None = None, test_input_code: str | None = None) -> str:
        """A kernel's time on each workload. It is judged first, as by validate_correctness. Both are optional."""
        return self._evaluate(kernel_code, test_input_code, None, [])

    @tool("write", "evaluation", changes=True)
    def benchmark_kernel(
        self, kernel_code: str | None = None, test_input_code: str | None = None, reference_code: str | None = None
    ) -> str:
        """A kernel's times against eager torch and torch.compile. It is judged first, as by validate_correctness."""
        return self._evaluate(kernel_code, test_input_code, reference_code, [])

    @tool("evaluation", "end", changes=True)
    def force_transition_to_write(self) -> str:
        """Goes back to the state write, to add another version. Nothing is lost."""
        self._update(state="write")
        return self.standing()

    @tool("end")
    def get_best_kernel(self) -> str:
        """The best version: its file, its figures and its code."""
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

    def _save(self, code: str | None) -> Path:
        """Without code, the version that was last worked on."""
        if code is not None and not code.strip():
            raise UsageError("the code is empty: give a whole Python file that defines `solve`")
        present = {path.stem: path for path in version_files(folder_of(self._op))}
        if code is None and not present:
            raise UsageError(f"{self._op} has no version yet: call write_kernel_code(code)")
        latest = present.get(self.conversation.version or "") or next(reversed(present.values()), Path())
        file = latest if code is None else add_version(self._op, code.encode(errors="replace"))
        self._update(version=file.stem)
        return file

    def _arrange(self, example: str | None, reference: str | None) -> tuple[list[str], SpecRecord | None]:
        derivations = self.conversation.derivations
        example = example or (self.conversation.example if reference else None)
        found = self._spec.arrange(derivations.get(self._op), example, reference)
        if found.derivation:
            self._update(derivations=derivations | {self._op: found.derivation}, example=None)
        return list(filter(None, [found.news])), found.trial

    def _try(self, snapshot: SpecRecord, file: Path, *, only_run: bool = False) -> Trial:
        bench = self._bench
        return try_kernel(bench.engine, bench.op_for(snapshot), Kernel(file.name, read_source(file)), only_run=only_run)

    def _evaluate(self, code: str | None, example: str | None, reference: str | None, notes: list[str]) -> str:
        file = self._save(code or None)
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
