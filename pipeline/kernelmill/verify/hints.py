"""Tells a kernel's author what a failure depends on, and which lines to look at. No verdict rests on this."""

import ast
import contextlib
import math
import re
from collections.abc import Iterator
from typing import NamedTuple

from kernelmill.errors import KernelFault, KernelmillError
from kernelmill.execution.worker.backward import UPSTREAM
from kernelmill.failures import Failure
from kernelmill.spec.case import ABSENT
from kernelmill.spec.kernel import Excerpt, Kernel
from kernelmill.verify.cases.schedule import INT32_ELEMENTS
from kernelmill.verify.cases.sizes import cost, fits
from kernelmill.verify.cases.values import INTEGER_RANGES, UNUSED_NAN
from kernelmill.verify.harness import Harness
from kernelmill.verify.shrink import Finding

_REDUCTIONS = {"sum", "max", "min", "argmax", "argmin", "reduce", "cumsum", "dot"}
_BLOCK = 64
_DROP_NAN = {"maximum", "minimum", "max", "min", "clamp", "where"}
_KEPT_ELSEWHERE = "It passes with one forward call at a time: keep all that the backward pass needs in ctx."
_RECOMPUTED = (
    "It passes without checkpointing: save tensors with ctx.save_for_backward, and read ctx.saved_tensors once."
)
_ABOUT_BACKWARD = {
    "frozen": "It passes when no input is frozen: look at what depends on ctx.needs_input_grad.",
    "unused": "It passes when the loss uses every output: look at what it does with an upstream gradient of None.",
    "twice": "Its first backward pass is right: do not change or free what the forward pass has saved.",
    **dict.fromkeys(("interleaved", "nested", "resized"), _KEPT_ELSEWHERE),
    **dict.fromkeys(("checkpoint", "reentrant"), _RECOMPUTED),
}


class Hint(NamedTuple):
    text: str
    topic: str | None = None  # of `kernelmill explain`


def hints_for(harness: Harness, kernel: Kernel, finding: Finding) -> list[Hint]:
    if finding.earlier:
        calls = harness.describe(finding.earlier[0]) if len(finding.earlier) == 1 else f"{len(finding.earlier)} others"
        lines = _lines(kernel, {"autotune"})
        advice = (
            f"check that the autotune key has each size that a config depends on{lines}"
            if lines
            else "look at what it keeps between calls"
        )
        text = f"It passes when just imported, and fails after a call with {calls}: {advice}."
        return [Hint(text, "autotune" if lines else None)]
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
    if fits(harness.spec, finding.case, interpreter.budget):
        try:
            with contextlib.suppress(KernelmillError), interpreter.kernel(kernel) as worker:
                interpreter.launch(worker, finding.case)
        except KernelFault as fault:
            if fault.symptom == "memory":
                return fault.failure.cause
    return None


def _from_fixes(kernel: Kernel, finding: Finding) -> Iterator[Hint]:
    case, failure, in_values = finding.case, finding.fault.failure, finding.fault.symptom == "values"
    # A fault that needs certain values also passes where there are too few values to have one of them.
    needs_values = any(part == "ranges" for part, _ in finding.fixes)
    least_telling = _BLOCK if needs_values else 3
    for (part, name), fix in finding.fixes.items():
        if part == "backward":
            assert case.backward
            yield Hint(_ABOUT_BACKWARD[case.backward.scenario if name == "scenario" else name], "gradients")
        elif (part, name) == ("layouts", UPSTREAM):
            yield Hint(
                "It passes when the upstream gradient is contiguous: follow its strides, or copy it.", "gradients"
            )
        elif part == "layouts" and failure.code == "refused":
            yield Hint(f"It passes when {name} is contiguous: copy it in the launcher, or state `layout: contiguous`.")
        elif part == "layouts":
            lines = _lines(kernel, {"load"}, name)
            text = f"It passes when {name} is contiguous: follow its strides and offset where it is loaded{lines}."
            yield Hint(text, "strides")
        elif part == "distinct":
            yield Hint(f"It passes when no index is twice in {name}: add with atomics, or state `unique: true`.")
        elif part == "ranges":
            advice, topic = _about_values(kernel, case.ranges[name], failure) or (None, None)
            fact = "is given" if case.ranges[name] == ABSENT else "has ordinary values"
            yield Hint(
                f"It passes when {'the ' * (name == UPSTREAM)}{name} {fact}" + (f": {advice}." if advice else "."),
                topic,
            )
        elif part == "scalars":
            yield Hint(f"It passes with {name} = {fix!r}.")
        elif part == "dtype" and (failure.is_near_miss or failure.factor or _is_lost(failure)):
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
        elif part == "round" and in_values and needs_values:
            continue  # more values may only dilute the one that it gets wrong
        elif part == "round":
            lines = _lines(kernel, _REDUCTIONS) if in_values else ""
            advice = f"what masked lanes hold when they are reduced{lines}" if lines else "the masks"
            size = "whole blocks" if case.axes[name].bit_count() == 1 else "a power of two"
            yield Hint(f"It passes when {name} is {size} ({fix}): check {advice}.", "masked-lanes")
        elif fix >= least_telling and ("round", name) not in finding.fixes:
            yield Hint(f"It passes at {name} = {fix} and fails at {case.axes[name]}.")


def _about_values(kernel: Kernel, within: str, failure: Failure) -> Hint | None:
    """What to look for, if the wrong value is of the kind that this range brings about."""
    got, expected = failure.got, failure.expected
    is_nan = isinstance(got, float) and math.isnan(got)
    if failure.code == "nan-lost" and (lines := _lines(kernel, _DROP_NAN)):
        return Hint(f"a maximum, a minimum or a comparison drops a NaN{lines}", "nan")
    if within == UNUSED_NAN and is_nan:
        return Hint("a NaN times 0 is still NaN, so mask the load or use tl.where", "nan")
    if within in ("marked", "all-marked"):
        return Hint("look at what it does with the values of `also`")
    if within == "masked" and is_nan:
        return Hint("look for -inf minus -inf", "precision")
    if within in ("zeros", "all-zero", "tied", "peaks") and _is_lost(failure):
        return Hint("look for a division by zero, or 0 * log 0", "nan")
    if within in ("large", "tails", "shifted", "mixed") and _is_lost(failure):
        return Hint("look for an overflow", "precision")
    if within == "sunken" and (lines := _lines(kernel, _REDUCTIONS)):
        return Hint(
            f"look for padding that takes part in a maximum, or a missing subtraction of it{lines}", "masked-lanes"
        )
    if within == "shifted" and failure.is_near_miss:
        return Hint("look for cancellation", "precision")
    if within in ("large", "tails") and failure.is_near_miss:
        return Hint("only the last digits differ, as they do if `1 - 0.999` is computed in float32", "precision")
    if type(got) is type(expected) is int and within in INTEGER_RANGES and abs(got - expected) * 2**20 < abs(expected):
        return Hint("float32 holds integers only up to 2^24, so stay in integers", "precision")
    if within in ("peaks", "tied") and type(got) is type(expected) is int and min(got, expected) >= 0:
        return Hint("if this is an index, look at the order in which it takes equal values")
    return None


def _is_lost(failure: Failure) -> bool:
    """Whether it gave NaN or an infinity, and not from memory that it never wrote."""
    return isinstance(failure.got, float) and not math.isfinite(failure.got) and not failure.unwritten


def _lines(kernel: Kernel, functions: set[str], about: str = "") -> str:
    """Where the code calls any of the functions; narrowed to the calls that mention `about`, if there are some."""
    calls = [
        (file, first + node.lineno - 1, node)
        for file, first, text in kernel.excerpts or [Excerpt(kernel.file, 1, kernel.source)]
        for node in _nodes_of(text)
        if isinstance(node, ast.Call) and isinstance(node.func, ast.Attribute) and node.func.attr in functions
    ]
    pattern = re.compile(rf"\b{about}(_\w+)?\b", re.IGNORECASE)
    calls = [call for call in calls if about and call[2].args and pattern.search(ast.unparse(call[2].args[0]))] or calls
    files = {file: sorted({line for other, line, _ in calls if other == file}) for file, _, _ in calls}
    places = [f"{file}:{', '.join(map(str, lines))}" for file, lines in sorted(files.items())]
    return f" ({'; '.join(places)})" if places else ""


def _nodes_of(text: str | bytes) -> Iterator[ast.AST]:
    with contextlib.suppress(SyntaxError):  # an excerpt of a file that has been edited since its import
        yield from ast.walk(ast.parse(text))
