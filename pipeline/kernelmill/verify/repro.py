"""Writes repro.py, which shows a failure with nothing but torch and Triton."""

import io
import json
import os
import re
from pathlib import Path
from typing import Any

import jinja2
import torch

from kernelmill.bundle import PACKAGE
from kernelmill.execution.devices.storage import dtype_name
from kernelmill.execution.process.imports import FOLDERS
from kernelmill.records.version import SNAPSHOT
from kernelmill.spec.model import REFERENCE_FILE
from kernelmill.verify.cases.sizes import cost
from kernelmill.verify.drawn import DrawnCase
from kernelmill.verify.harness import Harness
from kernelmill.verify.memory import lay_out
from kernelmill.verify.shrink import Finding

SCRIPT = "repro.py"

_STORED_ELEMENTS = 2**20  # a larger case is drawn afresh, and held against torch's own result
_INTERPRETER = [
    f"execution/devices/interpreter/{name}"
    for name in (
        "accesses", "conflicts", "custom_ops", "language", "masks", "memory", "numerics", "ordering", "races",
        "stand_in", "waits",
    )
]  # fmt: skip
_BRIDGES = (
    *_INTERPRETER,
    *(f"execution/devices/{name}" for name in ("patching", "storage", "tuning")),
    "failures",
    "verify/tolerance/compare",
)


def repro_files(harness: Harness, finding: Finding, *, interpret: bool) -> dict[str, bytes]:
    """They go beside the kernel's snapshot. `interpret` makes the script use the interpreter even beside a GPU."""
    files = {}
    spec, case = harness.spec, finding.case
    is_stored = cost(spec, case).elements <= _STORED_ELEMENTS
    if is_stored:
        first = DrawnCase(harness, case)
        drawn_cases = [first, first.next(), first.next()] if finding.fault.in_repeat else [first]
        stored = io.BytesIO()
        with harness.working(case):
            torch.save([_stored(harness, drawn) for drawn in drawn_cases], stored)
            arguments = lay_out(spec, first.inputs, case.layouts, []).arguments
        files["repro.pt"] = stored.getvalue()
    else:
        arguments = harness.blank_staging(case).arguments
    if harness.snapshot.reference_source and (harness.reference.has_check or not is_stored):
        files[REFERENCE_FILE] = harness.snapshot.reference_source.encode()
    for bridge in _BRIDGES:
        source = (PACKAGE / f"{bridge}.py").read_bytes()
        files[f"bridges/{Path(bridge).name}.py"] = re.sub(
            rb"from kernelmill(\.\w+)*\.(?=\w+ import)", b"from bridges.", source
        )

    template = jinja2.Template(
        Path(__file__).with_name("repro.py.j2").read_text(), trim_blocks=True, keep_trailing_newline=True
    )
    script = template.render(
        spec=spec,
        reason=finding.fault.reason,
        kernel=SNAPSHOT,
        arguments=arguments,
        interpret=interpret,
        is_stored=is_stored,
        has_check=harness.reference.has_check,
        in_memory=finding.fault.symptom == "memory",
        is_late=finding.fault.symptom == "stream",
        calls=200 if not finding.repeatable else 1,
        repr=repr,
        folders=json.loads(os.environ.get(FOLDERS, "[]")),
    )
    return files | {SCRIPT: script.encode()}


def _stored(harness: Harness, drawn: DrawnCase) -> dict[str, Any]:
    inputs = {name: value.cpu() if torch.is_tensor(value) else value for name, value in drawn.inputs.items()}
    forms = [(dtype_name(tensor.dtype), list(tensor.shape)) for tensor in drawn.outline.outputs]
    parts = [] if harness.reference.has_check else list(drawn.expectations(harness.reference.returned(drawn.inputs)))
    expectations = parts[0][2] if len(parts) == 1 else []
    return {"inputs": inputs, "forms": forms, "expected": [vars(part) for part in expectations]}
