"""Each op's last version on a sample of its cases. The whole library takes too long here: scripts/run judges it."""

import pytest

from kernelmill.execution.devices.base import Budget
from kernelmill.spec.kernel import Kernel
from kernelmill.verify.cases.backward import with_backward
from kernelmill.verify.cases.schedule import schedule
from kernelmill.verify.drawn import DrawnCase
from kernelmill.verify.validation import Validation
from kernelmill.verify.validator import Validator
from kernelmill.workspace.plan import version_files
from library.harnesses import SPECS, harness_of

INTERPRETED = [path for path in sorted(SPECS.glob("*/v*.py")) if "import gluon" not in path.read_text()]
VERSIONS = list({path.parent: f"{path.parent.name}/{path.stem}" for path in INTERPRETED}.values())
SAMPLE = Budget(elements=2**16 + 2**10, volume=2**19, rows=8)  # long enough for the rows that leave the chip


@pytest.mark.parametrize("version", VERSIONS)
def test_a_version_is_right_on_a_sample_and_compiles(version):
    op, name = version.split("/")
    harness, kernel = harness_of(op), Kernel(f"{name}.py", (SPECS / f"{version}.py").read_bytes())
    plan = schedule(harness.spec, SAMPLE, seed=VERSIONS.index(version))
    with harness.kernel(kernel) as worker:
        cases = [*plan.generated[::-6], plan.workloads[0]]
        passed_calls = [Validator(harness, worker).judge(DrawnCase(harness, case)) for case in cases]
    assert sum(not passed.zeros_would_pass for passed in passed_calls) >= 5
    with harness.kernel(kernel, "compile") as compiler:
        assert harness.compile(compiler, harness.spec.workload_cases[0])


@pytest.mark.parametrize("version", [name for name in VERSIONS if "def backward" in (SPECS / f"{name}.py").read_text()])
def test_its_backward_pass_is_too(version):
    op, name = version.split("/")
    harness, kernel = harness_of(op).with_backward(), Kernel(f"{name}.py", (SPECS / f"{version}.py").read_bytes())
    plan = with_backward(schedule(harness.spec, SAMPLE, seed=1), harness.spec, SAMPLE, [0], seed=1)
    with harness.kernel(kernel) as worker:
        cases = [*plan.generated[-1::-15], *plan.special[:2], plan.workloads[0]]
        assert not all(Validator(harness, worker).judge(DrawnCase(harness, case)).zeros_would_pass for case in cases)
    with harness.kernel(kernel, "compile") as compiler:
        assert harness.compile(compiler, harness.spec.workload_cases[0])


def test_every_op_has_three_versions_and_lists_them():
    for folder in SPECS.iterdir():
        listed = [version.file for version in harness_of(folder.name).spec.versions]
        assert listed == [path.name for path in version_files(folder, listed)] and len(listed) >= 3


def test_a_validation_ends_while_it_holds_the_device_alone_as_in_a_second_try():
    harness, kernel = harness_of("vector_add"), Kernel("v1.py", (SPECS / "vector_add/v1.py").read_bytes())
    with harness.device.lock.exclusive():
        assert "compiled for sm_90" in Validation(harness, kernel, seed=0).run().checks[0]
