"""The process in which the user's code runs: `child.py REQUEST ANSWER`."""

import os
import resource
import sys
import warnings
from pathlib import Path

import torch

from kernelmill.authoring.derive.examples import as_workload, from_examples
from kernelmill.authoring.derive.kernelbench import from_problem
from kernelmill.authoring.derive.messages import Answer, AsWorkload, Derived, FromProblem, Request
from kernelmill.errors import KernelmillError
from kernelmill.execution.process.tree import confine, die_with_parent

_MOST_BYTES = 12 * 2**30


def _derive(request: Request) -> Derived:
    job = request.job
    if isinstance(job, AsWorkload):
        return as_workload(job)
    return from_problem(job) if isinstance(job, FromProblem) else from_examples(job)


if __name__ == "__main__":
    die_with_parent()
    confine()
    if resource.getrlimit(resource.RLIMIT_DATA)[0] == resource.RLIM_INFINITY:
        resource.setrlimit(resource.RLIMIT_DATA, (_MOST_BYTES, _MOST_BYTES))
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    torch.set_grad_enabled(False)
    try:
        answer = Answer(derived=_derive(Request.model_validate_json(Path(sys.argv[1]).read_bytes())))
    except KernelmillError as error:
        answer = Answer(refusal=str(error))
    Path(sys.argv[2]).write_text(answer.model_dump_json())
    os._exit(0)  # the code may have left threads
