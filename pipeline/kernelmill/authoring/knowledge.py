"""Reads knowledge/: its pages, the entries on errors and findings, the catalogue of torch ops, and the templates."""

import difflib
import functools
import re
from collections.abc import Iterable, Mapping
from typing import Any, get_args

import yaml

from kernelmill.authoring.derive.messages import Pattern
from kernelmill.authoring.first_version import indexing_kernel, remarks_on
from kernelmill.bundle import KNOWLEDGE, LIBRARY
from kernelmill.errors import UsageError
from kernelmill.model import Model
from kernelmill.spec.model import Spec
from kernelmill.templating import templates_in

PAGES = ("overview", "syntax", "tuning", "backward", "errors", "findings")
BACKWARD_PASS = "# The backward pass"  # the line at which it begins in a first version
PATTERNS: tuple[Pattern, ...] = get_args(Pattern)
EXAMPLES: dict[Pattern, str] = {"elementwise": "silu", "reduction": "vector_norm", "matmul": "mm", "fused": "normalize"}


class TorchOp(Model):
    signature: str
    formula: str
    traffic: str
    pattern: Pattern
    pitfalls: list[str]
    tips: list[str]
    aliases: list[str] = []
    # For an op that the library lacks:
    spec: dict[str, Any] | None = None
    code: dict[str, str] = {}  # what its template leaves open


@functools.cache
def catalogue() -> dict[str, TorchOp]:
    entries = yaml.safe_load((KNOWLEDGE / "torch_ops.yaml").read_text(encoding="utf-8"))
    return {name: TorchOp.model_validate(entry) for name, entry in entries.items()}


def known_as(name: str) -> str | None:
    """The catalogue's name for an op, which may be given as torch has it."""
    short = name.strip().lower().rpartition(".")[2]
    return next((known for known, entry in catalogue().items() if short in (known, *entry.aliases)), None)


def page(name: str) -> str:
    return (KNOWLEDGE / f"{name}.md").read_text(encoding="utf-8")


def error_entries() -> dict[str, str]:
    return _entries_of("errors")


def finding_entries() -> dict[str, str]:
    return _entries_of("findings")


def fix(topic: str) -> str:
    """The first paragraph of an entry on an error or a finding."""
    return " ".join((error_entries() | finding_entries())[topic].split("\n\n")[1].split())


def op_info(name: str) -> str:
    if not (known := known_as(name)):
        raise UsageError(f"the catalogue has no {name!r:.80}{_hint(name, catalogue())}")
    entry = catalogue()[known]
    lines = [f"# {known}", f"Signature: {entry.signature}", f"Formula: {entry.formula}", f"Traffic: {entry.traffic}"]
    lines += [f"Template: {entry.pattern}", "Pitfalls:", *(f"- {text}" for text in entry.pitfalls)]
    lines += ["Tips:", *(f"- {text}" for text in entry.tips)]
    if (LIBRARY / known).is_dir():
        lines.append(f"Worked versions: {LIBRARY / known}")
    return "\n".join(lines) + "\n"


def template(pattern: str) -> str:
    """Filled in for its example, so that it is a whole and right kernel."""
    if pattern not in PATTERNS:
        raise UsageError(f"there is no template {pattern!r:.80}: choose {', '.join(PATTERNS)}")
    entry = catalogue()[EXAMPLES[pattern]]
    return first_kernel(Spec.model_validate({"op": EXAMPLES[pattern], **(entry.spec or {})}), pattern, entry.code)


def first_kernel(spec: Spec, pattern: Pattern, code: dict[str, str]) -> str:
    """Without `code`, its formulas are left for the author. An op that indexes has a template of its own."""
    kind, forward = indexing_kernel(spec) or (pattern, _render(pattern, spec, code))
    return with_backward(forward, spec, kind, code) if spec.gradients else forward


def with_backward(forward: str, spec: Spec, pattern: str = "", code: Mapping[str, str] = {}) -> str:
    """Without a pattern, the backward kernels are left for the author."""
    if "import torch\n" not in forward:
        forward = forward.replace("import triton\n", "import torch\nimport triton\n", 1)
    backward = _render("backward", spec, code, pattern=pattern, gradients=spec.gradients, marker=BACKWARD_PASS)
    return forward.replace("def solve(", "def forward(") + backward


def _render(template: str, spec: Spec, code: Mapping[str, str], **more: Any) -> str:
    first = next(iter(spec.tensors.values())).shape
    rows = [name for name, tensor in spec.tensors.items() if tensor.shape == first]
    shared = [name for name, t in spec.tensors.items() if name not in rows and first and t.shape == first[-1:]]
    return (
        templates_in(KNOWLEDGE / "templates")
        .get_template(f"{template}.py.j2")
        .render(
            remarks=remarks_on(spec),
            op=spec.op,
            inputs=list(spec.inputs),
            tensors=list(spec.tensors),
            rows=rows,
            shared=shared,
            numbers=[name for name, given in spec.scalars.items() if any(type(v) is float for v in given.levels)],
            code=code,
            **more,
        )
    )


def without_backward(source: str) -> str:
    """Of a first version that has one."""
    forward, marker, _ = source.partition(BACKWARD_PASS)
    if marker and not re.search(r"\btorch\.\w", forward):
        forward = forward.replace("import torch\n", "")
    return forward.replace("def forward(", "def solve(").rstrip() + "\n" if marker else source


def explain(topic: str) -> str:
    """A page, an entry on an error or a finding, a template, or a torch op."""
    if topic in PAGES:
        return page(topic)
    if topic in PATTERNS:
        return (f"{op_info(topic)}\n" if topic in catalogue() else "") + template(topic)
    if entry := (error_entries() | finding_entries()).get(topic):
        return entry
    if known_as(topic):
        return op_info(topic)
    every = [name for names in topics().values() for name in names]
    raise UsageError(f"there is no topic {topic!r:.80}{_hint(topic, every)}")


def topics() -> dict[str, list[str]]:
    entries = {"errors": [*error_entries()], "findings": [*finding_entries()]}
    return {"pages": [*PAGES], "templates": [*PATTERNS], **entries, "ops": [*catalogue()]}


def topics_in_words() -> str:
    return "\n".join(f"{kind}: {', '.join(names)}" for kind, names in topics().items())


def _entries_of(name: str) -> dict[str, str]:
    return {part.partition("\n")[0]: f"## {part.strip()}\n" for part in re.split(r"(?m)^## ", page(name))[1:]}


def _hint(name: str, known: Iterable[str]) -> str:
    close = difflib.get_close_matches(name, list(known), n=3)
    return f"; did you mean {' or '.join(close)}?" if close else f"; for an op, start from {' or '.join(PATTERNS)}"
