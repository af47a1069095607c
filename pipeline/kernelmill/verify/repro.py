"""Writes repro.py, which shows a failure with nothing but torch and Triton."""

import io
import json
import os
import re
from pathlib import Path
from typing import Any, NamedTuple

import jinja2
import torch

from kernelmill.bundle import PACKAGE
from kernelmill.execution.devices.storage import dtype_name
from kernelmill.execution.process.imports import FOLDERS
from kernelmill.execution.worker.backward import OTHER, UPSTREAM
from kernelmill.execution.worker.messages import Argument
from kernelmill.records.version import SNAPSHOT
from kernelmill.spec.case import Case
from kernelmill.spec.model import REFERENCE_FILE
from kernelmill.verify.cases.sizes import cost
from kernelmill.verify.drawn import DrawnCase
from kernelmill.verify.evidence import Evidence, evidence_of
from kernelmill.verify.harness import Harness
from kernelmill.verify.memory import lay_out
from kernelmill.verify.oracle.reference import Inputs, tensors_of
from kernelmill.verify.oracle.upstream import upstream_drawing
from kernelmill.verify.shrink import Finding

SCRIPT = "repro.py"

_STORED_ELEMENTS, _EARLIER_ELEMENTS = 2**21, 2**14
_ROUNDS = 200  # for a failure that depends on chance
_INTERPRETER = [
    f"execution/devices/interpreter/{name}"
    for name in (
        "accesses", "conflicts", "custom_ops", "gpu_only", "language", "masks", "memory", "numerics", "ordering",
        "overlap", "races", "stand_in", "waits",
    )
]  # fmt: skip
_BRIDGES = (
    *_INTERPRETER,
    *(f"execution/devices/{name}" for name in ("patching", "storage", "tuning")),
    "errors",
    "execution/worker/allocations",
    "execution/worker/backward",
    "failures",
    "verify/cases/values",
    "verify/tolerance/compare",
)


def repro_files(harness: Harness, finding: Finding, *, interpret: bool) -> dict[str, bytes]:
    """They go beside the kernel's snapshot. `interpret` makes the script use the interpreter even beside a GPU."""
    earlier = [_unjudged(harness, case, _EARLIER_ELEMENTS) for case in finding.earlier]
    calls = _failing(harness, finding)
    torch.save(
        {"earlier": [call.stored for call in earlier], "calls": [call.stored for call in calls]}, stored := io.BytesIO()
    )
    files = {"repro.pt": stored.getvalue()}
    redraws = any(call.stored["drawings"] for call in (*earlier, *calls))
    if harness.snapshot.reference_source and (harness.reference.has_check or redraws):
        files[REFERENCE_FILE] = harness.snapshot.reference_source.encode()
    for bridge in _BRIDGES:
        source = (PACKAGE / f"{bridge}.py").read_bytes()
        files[f"bridges/{Path(bridge).name}.py"] = re.sub(
            rb"from kernelmill(\.\w+)*\.(?=\w+ import)", b"from bridges.", source
        )

    fault = finding.fault
    is_by_chance = not (finding.repeatable or finding.earlier) or fault.failure.circumstance == "loaded"
    template = jinja2.Template(
        Path(__file__).with_name("repro.py.j2").read_text(), trim_blocks=True, keep_trailing_newline=True
    )
    script = template.render(
        spec=harness.spec,
        reason=fault.reason,
        kernel=SNAPSHOT,
        earlier=[call.arguments for call in earlier],
        arguments=calls[0].arguments,
        interpret=interpret,
        redraws=redraws,
        has_reference=REFERENCE_FILE in files,
        drawn_on=harness.device.torch_device,
        has_check=harness.reference.has_check,
        in_memory=fault.symptom == "memory",
        is_late=fault.symptom == "stream",
        rounds=_ROUNDS if is_by_chance else 1,
        repr=repr,
        folders=json.loads(os.environ.get(FOLDERS, "[]")),
    )
    return files | {SCRIPT: script.encode()}


class _Call(NamedTuple):
    arguments: dict[str, Argument]
    stored: dict[str, Any]


def _failing(harness: Harness, finding: Finding) -> list[_Call]:
    """The case's calls up to the one that failed."""
    with harness.working(case := finding.case):
        evidence = finding.fault.evidence()
    if cost(harness.spec, case).elements > _STORED_ELEMENTS:
        call = _unjudged(harness, evidence.case if evidence else case, _STORED_ELEMENTS)
        return [_Call(call.arguments, call.stored | _answers([evidence] if evidence else []))]
    drawn = [DrawnCase(harness, case)]
    if finding.fault.in_repeat:
        drawn += [again := drawn[0].next(), again, again.next()]
    return [_judged(harness, each, evidence if evidence and evidence.case == each.case else None) for each in drawn]


def _judged(harness: Harness, drawn: DrawnCase, rejected: Evidence | None) -> _Call:
    """An answer may break ties as torch does, or as the rejected one did where that was right."""
    outline, answers = drawn.outline, [Evidence(drawn.case, drawn.outline.outputs, drawn.outline.container, [])]
    with harness.working(drawn.case):
        if not harness.reference.has_check:
            answers = [rejected] if rejected else []
            if drawn.has_ties or not rejected:
                answers.append(evidence_of(drawn, harness.reference.returned(drawn.inputs)))
        call = _call(harness, drawn.case, drawn.inputs, _STORED_ELEMENTS)
    facts = {"has_ties": drawn.has_ties, "writes_may_collide": outline.writes_may_collide}
    return _Call(call.arguments, call.stored | _answers(answers) | facts)


def _unjudged(harness: Harness, case: Case, most: int) -> _Call:
    with harness.working(case):
        return _call(harness, case, harness.reference.inputs(case), most)


def _call(harness: Harness, case: Case, inputs: Inputs, most: int) -> _Call:
    """A tensor of over `most` elements is not stored: the script draws it again, just as the judge did."""
    tensors = tensors_of(inputs)
    large = [name for name, tensor in tensors.items() if tensor.numel() > most and not name.startswith(OTHER)]
    values = {name: tensor.to("cpu", copy=True) for name, tensor in tensors.items() if name not in large}
    drawings = {
        name: vars(
            upstream_drawing(case, name, tensors[name])
            if name.startswith(UPSTREAM)
            else harness.reference.drawing(name, case)
        )
        for name in large
    }
    stored = {"values": values, "drawings": drawings, "sizes": case.sizes, "dtype": case.dtype, "seed": case.seed}
    scalars = {name: value for name, value in inputs.items() if name not in tensors}
    return _Call(lay_out(harness.spec, inputs, case.layouts, []).arguments, stored | {"scalars": scalars})


def _answers(accepted: list[Evidence]) -> dict[str, Any]:
    forms = [
        (each.container, [(dtype_name(form.dtype), list(form.shape)) for form in each.forms]) for each in accepted[:1]
    ]
    return {"form": next(iter(forms), None), "answers": [each.parts for each in accepted]}
