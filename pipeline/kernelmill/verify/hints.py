"""Tells a kernel's author what a failure depends on, and which lines to look at. No verdict rests on this."""

import ast
import contextlib
import re
from collections.abc import Iterator
from typing import NamedTuple

from kernelmill.errors import KernelFault, KernelmillError
from kernelmill.spec.kernel import Kernel
from kernelmill.verify.cases.schedule import INT32_ELEMENTS
from kernelmill.verify.cases.sizes import cost, fits
from kernelmill.verify.harness import Harness
from kernelmill.verify.shrink import Finding

_REDUCTIONS = {"sum", "max", "min", "argmax", "argmin", "reduce", "cumsum", "dot"}
_VALUE_ADVICE: dict[str, tuple[str | None, str | None]] = {
    "large": ("look for an overflow", "precision"),
    "small": ("look for a term that only counts beside small values, such as eps", None),
    "shifted": ("look for cancellation, or padding that differs from the values", "masked-lanes"),
    "sunken": ("look for padding that takes part in a maximum, or a missing subtraction of it", "masked-lanes"),
    "tied": ("look at equal values and exact zeros", None),
    "masked": ("look for -inf minus -inf", "precision"),
}


class Hint(NamedTuple):
    text: str
    topic: str | None = None  # of `kernelmill explain`


def hints_for(harness: Harness, kernel: Kernel, finding: Finding) -> list[Hint]:
    if not finding.repeatable:
        return [Hint("It passes this case when just imported: the fault depends on earlier calls, or on chance.")]
    if finding.fault.symptom == "stream":
        return [
            Hint("A side stream has to wait for the caller's first, and the caller's for it afterwards.", "streams")
        ]
    hints = list(_from_fixes(kernel, finding))
    if cost(harness.spec, finding.case).elements > INT32_ELEMENTS:
        text = "Smaller cases pass, and this one has over 2^31 elements: compute offsets in int64."
        hints.append(Hint(text, "large-offsets"))
    return hints


def locate_stray_access(harness: Harness, kernel: Kernel, finding: Finding) -> str | None:
    """A GPU does not say which line touched the memory. The interpreter does, if the fault shows there too."""
    interpreter = Harness(harness.environment, harness.snapshot, "interpreter", harness.example)
    if fits(harness.spec, finding.case, interpreter.device.budget):
        try:
            with contextlib.suppress(KernelmillError), interpreter.kernel(kernel) as worker:
                interpreter.launch(worker, finding.case)
        except KernelFault as fault:
            if fault.symptom == "memory":
                return fault.failure.cause
    return None


def _from_fixes(kernel: Kernel, finding: Finding) -> Iterator[Hint]:
    case, failure, in_values = finding.case, finding.fault.failure, finding.fault.symptom == "values"
    for (part, name), fix in finding.fixes.items():
        if part == "layouts":
            lines = _lines(kernel, {"load"}, name)
            text = f"It passes when {name} is contiguous: follow its strides and offset where it is loaded{lines}."
            yield Hint(text, "strides")
        elif part == "ranges":
            advice, topic = _VALUE_ADVICE.get(case.ranges[name], (None, None))
            yield Hint(f"It passes when {name} has standard normal values" + (f": {advice}." if advice else "."), topic)
        elif part == "scalars":
            yield Hint(f"It passes with {name} = {fix!r}: check that {name} is used.")
        elif part == "dtype" and in_values:
            yield Hint(f"It passes in {fix}: check the dtype that it computes and sums in.", "precision")
        elif part == "dtype":
            yield Hint(f"It passes in {fix}.")
        elif part == "round" and failure.unwritten:
            yield Hint(
                f"It passes when {name} is {fix}: check that the grid and the loops reach the last, partial block."
            )
        elif part == "round" and case.axes[name] == 1 and failure.is_near_miss:
            text = f"Only the last digits differ, and it passes when {name} is {fix}: look for cancellation."
            yield Hint(text, "precision")
        elif part == "round":
            advice = (
                f"what masked lanes hold when they are reduced{_lines(kernel, _REDUCTIONS)}"
                if in_values
                else "the masks"
            )
            size = "whole blocks" if case.axes[name].bit_count() == 1 else "a power of two"
            yield Hint(f"It passes when {name} is {size} ({fix}): check {advice}.", "masked-lanes")
        elif fix > 2 and ("round", name) not in finding.fixes:
            yield Hint(f"It passes at {name} = {fix} and fails at {case.axes[name]}.")


def _lines(kernel: Kernel, functions: set[str], about: str = "") -> str:
    """Where the file calls any of the functions; narrowed to the calls that mention `about`, if there are some."""
    calls = [
        node
        for node in ast.walk(ast.parse(kernel.source))
        if isinstance(node, ast.Call) and isinstance(node.func, ast.Attribute) and node.func.attr in functions
    ]
    pattern = re.compile(rf"\b{about}(_\w+)?\b", re.IGNORECASE)
    calls = [call for call in calls if about and call.args and pattern.search(ast.unparse(call.args[0]))] or calls
    numbers = sorted({call.lineno for call in calls})
    return f" ({kernel.file}:{', '.join(map(str, numbers))})" if numbers else ""
