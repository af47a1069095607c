import contextlib
import fcntl
import os
import shutil

import pytest
import torch

from export.made_up import PLATFORM, make_up, selected
from kernelmill.export.destination import write_package
from kernelmill.export.package import Package
from kernelmill.verify.cases.layouts import DENSE, place
from kernelmill.verify.cases.schedule import small_case
from kernelmill.workspace.plan import plan_workspace
from library.harnesses import SPECS, harness_of


@pytest.fixture(scope="session")
def library(tmp_path_factory):
    """A folder with the library as `winners`, from records that are made up, and a call of each op in calls.pt."""
    base = tmp_path_factory.getbasetemp()
    root = (base.parent if "PYTEST_XDIST_WORKER" in os.environ else base) / "library"  # parallel workers share it
    with root.with_suffix(".lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not (root / "calls.pt").exists():
            export_library(root)
    return root


def export_library(root):
    shutil.copytree(SPECS, root / "specs", dirs_exist_ok=True)
    with contextlib.chdir(root):
        plan, calls = plan_workspace("card", "key"), {}
        for op in plan.ops:
            harness = harness_of(op)
            case = small_case(harness.spec, harness.device.budget).model_copy(
                update={"dtype": harness.spec.workload_cases[0].dtype}
            )
            inputs = harness.reference.inputs(case)
            for name, tensor in harness.spec.tensors.items():  # conv2d wants its channels last
                strides = place(tensor, list(inputs[name].shape), DENSE).strides
                inputs[name] = inputs[name].new_empty_strided(inputs[name].shape, strides).copy_(inputs[name])
            wanted = harness.reference.returned(inputs)[: -len(harness.spec.mutates) or None]
            calls[op] = inputs, tuple(wanted) if wanted[1:] else wanted[0]
            make_up(plan, op, returns=len(wanted))
        write_package(root, Package("winners", selected(plan), PLATFORM).files())
    torch.save(calls, root / "calls.pt")
