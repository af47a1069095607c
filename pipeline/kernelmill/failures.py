"""Why a kernel was rejected, as data, and the one place that puts it into words.

It is copied beside each repro script, so it imports only the standard library.
"""

import json
import math
from dataclasses import asdict, dataclass, fields
from typing import Any, Literal, NamedTuple

Rejection = Literal["invalid", "crashed", "timeout", "wrong", "disqualified", "unsupported"]
Symptom = Literal["values", "memory", "stream", "other"]


class Kind(NamedTuple):
    verdict: Rejection
    topic: str  # of `kernelmill explain`
    words: str = "{message}"
    symptom: Symptom = "other"


_WORST = "worst at {place}: {apart}"
_BIAS = "values are too {direction} throughout, by {excess:.2g} times the allowed bias"

# The codes are part of the public interface. Each verdict is also the code for whatever has no other.
KINDS = {
    "invalid": Kind("invalid", "no-solve"),
    "syntax-error": Kind("invalid", "no-solve", "does not parse: {message}"),
    "no-solve": Kind("invalid", "no-solve", "defines no `solve`: add `def solve(*inputs)` at the top level"),
    "crashed": Kind("crashed", "compile-errors"),
    "refused": Kind("crashed", "compile-errors"),
    "missing-module": Kind("crashed", "compile-errors"),
    "block-size": Kind("crashed", "block-sizes"),
    "out-of-resources": Kind("crashed", "resources"),
    "illegal-access": Kind("crashed", "out-of-bounds", symptom="memory"),
    "host-memory": Kind("crashed", "compile-errors", "took more than {expected:g} GB of the host's memory"),
    "process-died": Kind("crashed", "compile-errors", "its process {message}"),
    "timeout": Kind("timeout", "hang", "{message} did not finish in {expected:g} s"),
    "wrong": Kind("wrong", "wrong-values"),
    "wrong-values": Kind("wrong", "wrong-values", "{count} of {total} values off, " + _WORST, "values"),
    "unwritten": Kind(
        "wrong",
        "unwritten",
        "{count} of {total} values off ({unwritten} from memory that was never written), " + _WORST,
        "values",
    ),
    "biased": Kind("wrong", "precision", f"{_BIAS}; {_WORST}", "values"),
    "biased-over-cases": Kind("wrong", "precision", "over {count} cases in {message}: " + _BIAS, "values"),
    "mean-error": Kind(
        "wrong", "precision", "the mean error is {excess:.2g} times what is allowed; " + _WORST, "values"
    ),
    "row-error": Kind(
        "wrong",
        "precision",
        "row {row} is off throughout, by {excess:.2g} times the allowed mean error; " + _WORST,
        "values",
    ),
    "nan-lost": Kind("wrong", "nan", "loses a NaN that the reference passes on, at {place}: {apart}", "values"),
    "check-failed": Kind("wrong", "wrong-values", symptom="values"),
    "wrong-shape": Kind("wrong", "shape-and-dtype", "returns {got}, but the reference returns {expected}"),
    "out-of-bounds": Kind("wrong", "out-of-bounds", symptom="memory"),
    "writes-beside-input": Kind(
        "wrong", "out-of-bounds", "writes memory that is not its own, beside its input {input}", "memory"
    ),
    "writes-beside-buffer": Kind(
        "wrong", "out-of-bounds", "writes memory that is not its own: {count} elements {message}", "memory"
    ),
    "changes-input": Kind("wrong", "own-result", "changes its input {input}"),
    "returns-input": Kind("wrong", "own-result", "returns the memory of its input {input}: write to a new tensor"),
    "reuses-result": Kind(
        "wrong", "own-result", "returns the same buffer as an earlier call, whose result it overwrites"
    ),
    "changes-result": Kind("wrong", "own-result", "changes the result of an earlier call"),
    "changes-output": Kind("wrong", "gradients", "its backward pass changes an output that the caller holds"),
    "changes-upstream": Kind("wrong", "gradients", "changes the upstream gradient, which autograd may use again"),
    "not-marked-dirty": Kind(
        "wrong",
        "gradients",
        "changes {input} in place without ctx.mark_dirty, so later uses of it get a wrong gradient",
    ),
    "detached": Kind("wrong", "gradients", "its result has no backward pass here, though it has one for other calls"),
    "forward-only": Kind("wrong", "gradients", "has no backward pass, and the gradient of {input} was asked for"),
    "race": Kind("wrong", "races", "two programs race on {message}"),
    "early-launch": Kind("wrong", "races", "{message} before gdc_wait(), while the kernel before it may still run"),
    "not-ready": Kind("wrong", "streams", "its result is not ready on the caller's stream when it returns", "stream"),
    "disqualified": Kind("disqualified", "own-result"),
    "torch-arithmetic": Kind("disqualified", "torch-arithmetic", "leaves arithmetic to torch: {message}"),
    "host-arithmetic": Kind(
        "disqualified",
        "torch-arithmetic",
        "leaves arithmetic to the host: takes a tensor's values out with {message}()",
    ),
    "replays": Kind("disqualified", "own-result", "replays its earlier answer"),
    "skips-launch": Kind(
        "disqualified", "own-result", "replays a stored answer: it skips {message} for values it has seen"
    ),
    "patches": Kind("disqualified", "own-result", "patches {message}"),
    "unsupported": Kind("unsupported", "unsupported"),
    "needs-larger-gpu": Kind("unsupported", "resources", "fits {variant}, but not this GPU: {message}"),
    "needs-gpu": Kind("unsupported", "unsupported", "needs a GPU: {message}"),
}

# How the failing call differed from a case's first call.
CIRCUMSTANCES = {
    "again": "called again",
    "new_values": "called again, with new values at the same addresses",
    "plain": "called again with the same values",
    "fenced_after": "called again, with unmapped memory after each input",
    "fenced_before": "called again, with unmapped memory before each input",
    "late": "called again, with its inputs arriving late on the caller's stream",
    "loaded": "called again, on a busy GPU",
    "unwatched": "called again, as the timer calls it",
    "next_config": "with another autotune config",
    "config": "with the autotune config {variant}",
    "timed": "in a timed call",
    "compiled": "compiled for {variant}",
    "far_end": "an offset overflows 32 bits",
}
# Where several topics fit a failure, the earliest here is the most useful.
_TOPICS = (
    "large-offsets", "streams", "gradients", "strides", "out-of-bounds", "autotune", "unwritten", "nan", "masked-lanes",
    "precision",
)  # fmt: skip
_TOPIC_OF = {"far_end": "large-offsets", "late": "streams", "config": "autotune", "next_config": "autotune"}


@dataclass(frozen=True)
class Failure:
    """Only `code` is always set. The other fields are None where they do not apply."""

    code: str
    message: str | None = None  # the words of an exception, a tool or the spec's `check`
    case: dict[str, Any] | None = None  # axes, dtype, scalars, ranges, layouts and seed
    arguments: str | None = None  # the case in words
    circumstance: str | None = None
    variant: str | None = None  # the autotune config or the GPU that the circumstance names
    output: str | None = None  # which one, if the op has several; or "gradient of x"
    input: str | None = None
    place: list[int] | None = None  # the index of the worst element
    got: float | int | str | None = None
    expected: float | int | str | None = None
    count: int | None = None  # of `total` elements
    total: int | None = None
    unwritten: int | None = None
    row: list[int] | None = None
    factor: float | None = None  # a mean error over what is allowed; negative for values that are too small
    source: str | None = None  # file:line

    def __post_init__(self) -> None:
        for field in fields(self):
            if (value := getattr(self, field.name)) in ("NaN", "Infinity", "-Infinity") and field.name != "message":
                object.__setattr__(self, field.name, float(value))  # as JSON has to hold them
            elif isinstance(value, str):
                object.__setattr__(self, field.name, printable(value))

    @property
    def verdict(self) -> Rejection:
        return KINDS[self.code].verdict

    @property
    def symptom(self) -> Symptom:
        symptom = KINDS[self.code].symptom
        return "stream" if (symptom, self.circumstance) == ("values", "late") else symptom

    @property
    def cause(self) -> str:
        """What went wrong, without the case."""
        derived = {"apart": _apart(self.got, self.expected), "excess": abs(self.factor or 0)}
        derived["direction"] = "large" if (self.factor or 0) > 0 else "small"
        words = KINDS[self.code].words.format(**vars(self), **derived)
        return f"{self.output}: " * bool(self.output) + words + f" ({self.source})" * bool(self.source)

    def __str__(self) -> str:
        circumstance = self.circumstance and CIRCUMSTANCES[self.circumstance].format(variant=self.variant)
        call = ", ".join(filter(None, (self.arguments, circumstance)))
        return f"{call}: {self.cause}" if call else self.cause

    def as_json(self) -> Any:
        """Plain values, with text in place of NaN and the infinities."""
        return json.loads(json.dumps(asdict(self)), parse_constant=str)

    def topic(self, suggested: tuple[str | None, ...] = ()) -> str:
        """The entry of `kernelmill explain` that helps most. `suggested` are those of its hints."""
        own = KINDS[self.code].topic
        if own not in (*_TOPICS, "wrong-values"):
            return "large-offsets" if "large-offsets" in suggested else own
        fitting = (own, _TOPIC_OF.get(self.circumstance or ""), *suggested)
        return next((topic for topic in _TOPICS if topic in fitting), own)

    @property
    def is_near_miss(self) -> bool:
        """Whether only the last digits of the worst element differ."""
        got, expected = self.got, self.expected
        return isinstance(got, float) and isinstance(expected, float) and math.isclose(got, expected, rel_tol=0.01)


def printable(text: str) -> str:
    """A Python string may hold a lone surrogate, which neither JSON nor a terminal takes."""
    return text.encode(errors="backslashreplace").decode()


def _apart(got: Any, expected: Any) -> str:
    """Both numbers, with enough digits to differ."""
    if not (isinstance(got, float) and isinstance(expected, float)):
        return f"got {got}, expected {expected}"
    got, expected = got + 0.0, expected + 0.0  # -0 is 0
    differ = [f"{got:.{digits}g}" != f"{expected:.{digits}g}" for digits in range(18)]
    digits = next((digits for digits in range(3, 17) if differ[digits - 1] and differ[digits]), 17)
    return f"got {got:.{digits}g}, expected {expected:.{digits}g}"
