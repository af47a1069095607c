"""The tools for learning, which work in any state. Their docstrings are what an agent reads."""

from kernelmill.authoring import knowledge, lessons
from kernelmill.authoring.workbench import Workbench
from kernelmill.execution.host import find_gpus
from kernelmill.mcp.context import Usage
from kernelmill.mcp.registry import tool
from kernelmill.records.environment import EnvironmentRecord
from kernelmill.report import wording


class Reading:
    def __init__(self, bench: Workbench, usage: Usage) -> None:
        self._bench, self._usage = bench, usage

    @tool()
    def get_overview(self) -> str:
        """Explains the workflow, what a kernel may do, and the verdicts. Read this first."""
        self._usage.begin_again()
        return knowledge.page("overview")

    @tool()
    def get_triton_syntax(self) -> str:
        """Explains Triton's language and its limits, with examples."""
        return knowledge.page("syntax")

    @tool()
    def get_torch_op_info(self, op_name: str | None = None) -> str:
        """Gives a torch op's signature, formula, memory traffic, pitfalls and tips, and any notes saved for it.

        With no name, it lists the ops. It also takes "tuning", or the topic that a failure or a finding names.
        """
        if not op_name:
            return knowledge.topics_in_words()
        saved = lessons.lessons_of(self._bench, op_name)
        own = lessons.in_words(saved, whole=True) if saved else []
        if knowledge.known_as(op_name):
            return "\n".join([knowledge.op_info(op_name), *own])
        return "\n".join(own) or knowledge.explain(op_name)

    @tool()
    def get_kernel_template(self, pattern: str = "elementwise") -> str:
        """Gives a complete, correct kernel to start from. `pattern` is elementwise, reduction, matmul or fused."""
        return knowledge.template(pattern.strip().lower())

    @tool()
    def check_gpu_status(self) -> str:
        """Says which device kernels are judged on, and whether they can be timed."""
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

    @tool()
    def get_optimization_catalog(self) -> str:
        """Lists ways to make a kernel faster, and the changes that gave a measured gain in this workspace."""
        measured = [line for each in lessons.all_lessons(self._bench) for line in lessons.in_words(each)]
        more = "get_torch_op_info(op_name) has the diffs." if measured else "Nothing yet."
        saving = "After you finish an op, analyze_and_save_optimization(op_name) adds to this."
        return "\n".join([knowledge.page("tuning"), "## Measured in this workspace", "", *measured, f"{more} {saving}"])

    @tool(changes=True)
    def analyze_and_save_optimization(
        self,
        op_name: str,
        torch_equivalent: str = "",
        signature: str = "",
        description: str = "",
        input_shapes: str = "",
        output_shape: str = "",
        complexity: str = "",
        memory_pattern: str = "",
        triton_tips: str = "",
    ) -> str:
        """Saves each version that beat the earlier ones, with its measured gain and its diff, to help with later ops.

        The other arguments are your own notes, and are kept as they are.
        """
        notes = {name: text for name, text in locals().items() if name not in ("self", "op_name") and text}
        saved = lessons.save_lessons(self._bench, op_name, notes)
        steps = lessons.in_words(saved) or ["No version of it has beaten an earlier one yet: call this again then."]
        return "\n".join([f"Saved {self._bench.layout.lessons / op_name}.json.", *steps])
