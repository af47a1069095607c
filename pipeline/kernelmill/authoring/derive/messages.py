"""What is asked of the process that runs the user's code, and what it answers."""

from typing import Any, Literal

from kernelmill.model import Model
from kernelmill.spec.model import Spec

Pattern = Literal["elementwise", "reduction", "matmul", "fused"]


class FromExamples(Model):
    """A function, and scripts that set `args` and `kwargs`. With no script, common signatures are tried."""

    op: str
    names: list[str] = []  # dotted; the first that exists is the reference
    source: str | None = None  # or this defines `reference`
    examples: list[str] = []


class FromProblem(Model):
    op: str
    file: str
    source: str
    solution: str | None = None
    in_eval_mode: bool = False


class AsWorkload(Model):
    """Which of a spec's cases a script's inputs are."""

    spec: Spec
    example: str


class Request(Model):
    job: FromExamples | FromProblem | AsWorkload


class Derived(Model):
    spec: dict[str, Any]  # as it stands in spec.yaml
    reference: str | None = None
    kernel: str | None = None
    pattern: Pattern = "elementwise"
    examples: list[str] = []  # those that are its workloads
    notes: list[str] = []


class Answer(Model):
    derived: Derived | None = None
    refusal: str | None = None
