"""Tells a kernel's author what a failure depends on, and which lines to look at. No verdict rests on this."""

import ast
import contextlib
import math
import re
from collections.abc import Iterator

from kernelmill.errors import KernelFault, KernelmillError
from kernelmill.verify.cases.schedule import INT32_ELEMENTS
from kernelmill.verify.cases.sizes import cost, fits
from kernelmill.verify.harness import Harness, Kernel
from kernelmill.verify.shrink import Finding

_REDUCTIONS = {"sum", "max", "min", "argmax", "argmin", "reduce", "cumsum", "dot"}
_VALUE_ADVICE = {
    "large": "look for an overflow",
    "small": "look for a term that only counts beside small values, such as eps",
    "shifted": "look for cancellation, or padding that differs from the values",
    "sunken": "look for padding that takes part in a maximum, or a missing subtraction of it",
    "tied": "look at equal values and exact zeros",
    "masked": "look for -inf minus -inf",
}


def hints_for(harness: Harness, kernel: Kernel, finding: Finding) -> list[str]:
    if not finding.repeatable:
        return ["It passes this case when just imported: the fault depends on earlier calls, or on chance."]
    if finding.fault.symptom == "stream":
        return ["A side stream has to wait for the caller's first, and the caller's for it afterwards."]
    hints = list(_from_fixes(kernel, finding))
    if cost(harness.spec, finding.case).elements > INT32_ELEMENTS:
        hints.append("Smaller cases pass, and this one has over 2^31 elements: compute offsets in int64.")
    return hints


def locate_stray_access(harness: Harness, kernel: Kernel, finding: Finding) -> str | None:
    """A GPU does not say which line touched the memory. The interpreter does, if the fault shows there too."""
    interpreter = Harness(harness.environment, harness.snapshot, "interpreter")
    if fits(harness.spec, finding.case, interpreter.device.budget):
        try:
            with contextlib.suppress(KernelmillError), interpreter.kernel(kernel) as worker:
                interpreter.launch(worker, finding.case)
        except KernelFault as fault:
            if fault.symptom == "memory":
                return fault.reason.removeprefix(f"{harness.describe(finding.case)}: ")
    return None


def _from_fixes(kernel: Kernel, finding: Finding) -> Iterator[str]:
    case, in_values = finding.case, finding.fault.symptom == "values"
    for (part, name), fix in finding.fixes.items():
        if part == "layouts":
            lines = _lines(kernel, {"load"}, name)
            yield f"It passes when {name} is contiguous: follow its strides and offset where it is loaded{lines}."
        elif part == "ranges":
            advice = _VALUE_ADVICE.get(case.ranges[name])
            yield f"It passes when {name} has standard normal values" + (f": {advice}." if advice else ".")
        elif part == "scalars":
            yield f"It passes with {name} = {fix!r}: check that {name} is used."
        elif part == "dtype":
            yield f"It passes in {fix}" + (": check the dtype that it computes and sums in." if in_values else ".")
        elif part == "round" and in_values and "never written" in finding.fault.reason:
            yield f"It passes when {name} is {fix}: check that the grid and the loops reach the last, partial block."
        elif part == "round" and in_values and case.axes[name] == 1 and _only_last_digits(finding.fault.reason):
            yield f"Only the last digits differ, and it passes when {name} is {fix}: look for cancellation."
        elif part == "round":
            advice = (
                f"what masked lanes hold when they are reduced{_lines(kernel, _REDUCTIONS)}"
                if in_values
                else "the masks"
            )
            size = "whole blocks" if case.axes[name].bit_count() == 1 else "a power of two"
            yield f"It passes when {name} is {size} ({fix}): check {advice}."
        elif fix > 2 and ("round", name) not in finding.fixes:
            yield f"It passes at {name} = {fix} and fails at {case.axes[name]}."


def _only_last_digits(reason: str) -> bool:
    apart = re.search(r": (-?\d[\d.e+-]*) for (-?\d[\d.e+-]*)$", reason)
    return bool(apart and math.isclose(float(apart[1]), float(apart[2]), rel_tol=0.01))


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
