"""How figures and users' text appear in the reports."""

import re
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence

from kernelmill.benchmark import phrases
from kernelmill.benchmark.phrases import counted, micros, sizes
from kernelmill.records.environment import Platform
from kernelmill.records.measurement import CompiledKernel, Precision, Sensors, Timing
from kernelmill.records.night import Change, Night
from kernelmill.records.summary import Finding, OpSummary, TimeSummary, VersionSummary, WorkloadSummary
from kernelmill.records.targets import Build
from kernelmill.records.version import TuneRecord
from kernelmill.spec.inputs import FloatRange, IntRange, Scalar, TensorInput
from kernelmill.spec.model import Spec

HEADINGS = {
    "wrong": "Newly wrong",
    "slower": "Slower",
    "winner": "Changed winners",
    "faster": "Faster",
    "mended": "Fixed",
    "rejected": "New, and rejected",
}
_WARNINGS = {
    "busy": "busy GPU",
    "unsettled": "unsettled clock",
    "throttled": "throttled",
    "under_floor": "under half the floor",
}
_MOST_NAMED = 3
# Up to the sign that would make a line a heading, a quotation, a list, a rule or a link's definition.
_BLOCK_START = re.compile(r"^(?=#|>|[-+] |--|\[.*\]:)|^\d+(?=[.)](?: |$))")
FACTS = (
    "grid", "launches", "warps", "stages", "registers", "spilled (B)", "shared (B)", "occupancy", "loads (B)",
    "stores (B)", "tensor cores", "TMA", "compile (s)",
)  # fmt: skip


def text(value: object) -> str:
    """One line that Markdown shows as written, in a table's cell too."""
    line = " ".join(str(value).split()).replace("&", "&amp;").replace("<", "&lt;")
    line = re.sub(r"[\\`*|~$]|(?<![^\W_])_|_(?![^\W_])|\](?=\()", lambda found: "\\" + found[0], line)
    return _BLOCK_START.sub(r"\g<0>\\", line)


def fenced(content: str, language: str = "text") -> str:
    fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", content))])
    return f"{fence}{language}\n{content.rstrip()}\n{fence}"


def all_of(names: Sequence[str]) -> str:
    """As in "q, k and v"."""
    return " and ".join(filter(None, [", ".join(names[:-1]), *names[-1:]]))


def workload(entry: WorkloadSummary) -> str:
    return phrases.workload(entry.axes, entry.dtype, entry.layouts, entry.values)


def workloads(op: OpSummary) -> list[str]:
    return list(map(workload, op.workloads))


def signature(spec: Spec) -> str:
    """Such as `solve(x: [M, N], dim=-1), with M up to 8 and N up to 1024`."""
    parts = [_parameter(name, given) for name, given in spec.inputs.items()]
    limits = all_of([f"{axis} up to {spec.largest(axis)}" for axis in spec.limits])
    gradients = f", differentiable in {all_of(spec.gradients)}" * bool(spec.gradients)
    return f"solve({', '.join(parts)})" + (f", with {limits}" if limits else "") + gradients


def _parameter(name: str, given: TensorInput | Scalar) -> str:
    if isinstance(given, TensorInput):
        return f"{name}: {given.fixed_dtype or ''}[{', '.join(given.shape)}]" + " | None" * given.optional
    if isinstance(given, IntRange | FloatRange):
        return f"{name}={given.bounds[0]}..{given.bounds[1]}"
    return f"{name}={' | '.join(map(repr, given.levels))}"


def tuning_in_words(record: TuneRecord) -> str:
    tuning = record.tuning
    if record.untuned:
        return f"not tuned: {record.untuned}"
    skipped = len({entry.config for entry in tuning.skipped})
    tried = counted(len(tuning.configs), "config") + (f", {skipped} skipped" if skipped else "")
    if not record.searched:
        return f"{tried}; none can win without a GPU"
    won = f"the default is beaten on {len(tuning.winners)} of {counted(len(tuning.heats_us), 'workload')}"
    won += f", and on {len(tuning.backward.winners)} with the backward pass" if tuning.backward else ""
    return f"{tried}; {won}" + ("; from the saved search" if record.recalled else "")


def facts(kernel: CompiledKernel) -> dict[str, str]:
    """By the titles in FACTS."""

    def widths(kind: str) -> str:
        return ", ".join(map(str, sorted({access.bytes for access in kernel.accesses if access.kind == kind})))

    described = kernel.key is not None
    values = (
        " x ".join(map(str, kernel.grid)),
        kernel.launches if described else None,
        kernel.warps,
        kernel.stages,
        kernel.registers,
        kernel.spilled_bytes,
        kernel.shared_bytes,
        None if kernel.occupancy is None else f"{kernel.occupancy:.0%}",
        widths("load"),
        widths("store"),
        ", ".join(dict.fromkeys(product.instruction or "missed" for product in kernel.products if not product.by_hand)),
        ("yes" if kernel.tma else "no") if described else None,
        kernel.compile_s,
    )
    return {title: "-" if value in (None, "") else str(value) for title, value in zip(FACTS, values, strict=True)}


def finding(found: Finding, names: Sequence[str]) -> str:
    """`names` are those of all the op's workloads."""
    first, *others = found.workloads
    line = f" at line {found.line}" if found.line else ""
    more = f" and {counted(len(others), 'more workload')}" if others else ""
    return f"{found.kind}{line}, on {names[first]}{more}: {found.evidence}"


def kinds(findings: Iterable[Finding]) -> str:
    return ", ".join(found.kind + (f" (line {found.line})" if found.line else "") for found in findings)


def build(found: Build | None) -> str:
    if not found:
        return "-"
    if found.outcome == "builds":
        spills = f", {found.spilled_bytes} B spilled" if found.spilled_bytes else ""
        return f"builds: {found.registers} registers{spills}, {found.shared_bytes} B shared"
    return f"not tried: {found.reason}" if found.outcome == "not tried" else found.outcome


def caveats(time: Timing | TimeSummary) -> str:
    """What has to stand beside a figure wherever it is shown."""
    words = [*(["events"] if time.timer == "events" else []), *(_WARNINGS[warning] for warning in time.doubts)]
    return f" ({', '.join(words)})" if words else ""


def median(time: TimeSummary | None) -> str:
    return micros(time.median_us) + caveats(time) if time else "-"


def memory(size: int | None) -> str:
    return "-" if size is None else f"{size / 1e6:.1f} MB" if size >= 10**5 else f"{size} B"


def gpu_state(timings: Iterable[Timing]) -> str:
    clocks, sensors = list[int](), Sensors()
    for timing in timings:
        clocks += timing.clocks_mhz
        sensors = sensors.worst_with(timing.sensors)
    parts = [
        clocks and f"{min(clocks)} to {max(clocks)} MHz",
        sensors.memory_mhz and f"memory at {sensors.memory_mhz} MHz",
        sensors.power_w and f"up to {sensors.power_w} W",
        sensors.temperature_c and f"up to {sensors.temperature_c} °C",
        sensors.throttling and f"throttled by {' and '.join(sensors.throttling)}",
    ]
    return ", ".join(str(part) for part in parts if part)


def by_precision(baselines: Mapping[str, Precision]) -> dict[str, list[str]]:
    names: dict[str, list[str]] = {}
    for name, flags in baselines.items():
        names.setdefault(sizes(flags), []).append(name)
    return names


def ties(names: list[str]) -> str:
    if not names:
        return ""
    return f", tied with {', '.join(names) if len(names) <= _MOST_NAMED else f'{len(names)} others'}"


def factor(ratio: float | None) -> str:
    return "-" if ratio is None else f"{ratio:.2f}x"


def rate(entry: WorkloadSummary, us: float) -> str:
    if entry.bound == "arithmetic" and entry.flops:
        return f"{entry.flops / us / 1e6:.0f} TFLOP/s"
    return f"{entry.bytes / us / 1e3:.0f} GB/s" if entry.bytes else "-"


def share_of_floor(entry: WorkloadSummary, us: float) -> str:
    return f"{entry.floor_us / us:.0%}" if entry.floor_us else "-"


def verdict(version: VersionSummary) -> str:
    return (version.verdict or "pending") + " (forward only)" * (version.forward_only and version.verdict == "passed")


def verdicts(op: OpSummary) -> str:
    counts = Counter(map(verdict, op.versions.values()))
    return ", ".join(f"{count} {words}" for words, count in counts.items()) or "-"


def best(op: OpSummary) -> str:
    ranked = f" (on {len(op.workloads) - len(op.unranked)} of {len(op.workloads)} workloads)" * bool(op.unranked)
    return f"{op.best}{' (provisional)' * (op.basis == 'traffic')}{ranked}{ties(op.tied)}" if op.best else "-"


def unranked(op: OpSummary) -> str:
    left_out = "; ".join(map(workload, op.unranked))
    return f"The ranking does not cover {left_out}: this GPU has too little memory for it." * bool(left_out)


def noise_note(op: OpSummary) -> str:
    """What has to stand beside its speed-ups."""
    return " (noisy times)" if op.best_has_doubts else ""


def platform(found: Platform) -> str:
    gpu = f" ({found.capability}, driver {found.driver or 'unknown'}, CUDA {found.cuda})" if found.capability else ""
    place = f"in the container {found.container}" if found.container else "on the host"
    return f"{found.name}{gpu} · torch {found.torch} · Triton {found.triton} · Python {found.python} · {place}"


def changes_of(night: Night, kind: str) -> list[tuple[str, Change]]:
    return [(op, entry) for op, entries in night.changes.items() for entry in entries if entry.kind == kind]


def change(op: str, entry: Change) -> str:
    subject = op if entry.kind == "winner" else f"{op} {entry.version}"
    causes = ", ".join(entry.causes) or ("only the seed" if entry.kind in ("wrong", "mended") else "nothing known")
    return f"{subject}: {entry.what.removesuffix('.')}." + (
        f" Changed since {entry.since}: {causes}." if entry.since else ""
    )


def scratch(tensors: Sequence[str]) -> str:
    listed = ", ".join(tensors[:3]) + (" and others" if tensors[3:] else "")
    return (
        f"It keeps scratch state between calls ({listed}). Calls on two streams would share that state, "
        "so an exported op runs them one at a time."
    )
