"""Imports a version and calls it once, on a small case, under a trace. `validate` will say whether it was right."""

import contextlib
from pathlib import Path

from kernelmill.errors import KernelFault, OutOfTime
from kernelmill.files import write_atomically
from kernelmill.judge.cases import small_case
from kernelmill.judge.rig import Rig, Subject
from kernelmill.records.version import RunRecord, WriteRecord
from kernelmill.spec.case import Case
from kernelmill.stages.job import Job
from kernelmill.stages.verdicts import Facts, decide, subject_of
from kernelmill.workspace.cuda_cpp import is_cuda_cpp, needs_of
from kernelmill.workspace.layout import TRACE


def run_version(job: Job) -> tuple[RunRecord, str]:
    written = WriteRecord.read(job.after[0])

    def work(rig: Rig, facts: Facts) -> None:
        subject = subject_of(written.version, job.output)
        if is_cuda_cpp(subject.source) and not rig.device.compiles:
            raise KernelFault("unsupported", "needs a GPU: CUDA C++ cannot be interpreted")
        for lack in filter(None, map(rig.device.lacks, needs_of(subject.source, written.requires))):
            raise KernelFault("unsupported", lack)
        case, path = small_case(rig.spec, rig.device.budget), job.output.with_name(TRACE)
        facts["call"] = rig.describe(case)
        if rig.device.compiles:
            # The fault may be the tracer's, so only a plain call counts. Held alone, the GPU is on a second try.
            traced = (
                {"untraced": "its first call did not finish"}
                if rig.device.lock.is_held
                else _trace(rig, subject, case, path)
            )
            if "untraced" in traced:
                _launch(rig, subject, case)
        else:
            _launch(rig, subject, case)
            traced = _trace(rig, subject, case, path)
            if "untraced" in traced:  # what the compiler refuses would not have run on a GPU
                with rig.kernel(subject, "compile") as compiler:
                    rig.compile(compiler, case)
        facts.update(traced)

    record = decide(job, written, RunRecord, work)
    return record, record.in_words


def _launch(rig: Rig, subject: Subject, case: Case) -> None:
    try:
        with rig.kernel(subject) as candidate, contextlib.suppress(OutOfTime):
            rig.launch(candidate, case)
    except KernelFault as fault:
        if fault.verdict != "wrong":  # a stray access, which `validate` will find again and explain
            raise


def _trace(rig: Rig, subject: Subject, case: Case, path: Path) -> Facts:
    """Of a launch; without a GPU, of the compile. Raises only for a timeout on a GPU, which is tried again anyway."""
    try:
        with rig.kernel(subject, "launch" if rig.device.compiles else "compile", traced=True) as candidate:
            if rig.device.compiles:
                rig.launch(candidate, case)
            else:
                rig.compile(candidate, case)
            trace = candidate.finish_trace()
    except KernelFault as fault:
        if fault.verdict == "timeout" and rig.device.compiles:
            raise
        return {"untraced": fault.reason}
    if trace:
        write_atomically(path, trace)
    return {"trace": str(path) if trace else None}
