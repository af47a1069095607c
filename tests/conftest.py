import contextlib
import os

import psutil
import pytest

from kernelmill.execution.host import find_gpu
from kernelmill.execution.process.supervisor import SERVER
from support import INTERPRETER, Workspace

# They take minutes each, so parallel workers begin with them and end together.
LONGEST = [
    "test_container",
    "test_install",
    "test_verdicts",
    "test_workflow",
    "test_slurm",
    "test_survival",
    "test_timed",
    "test_nightly",
    "mcp_tools/",
    "test_kernels",
    "test_knowledge",
    "test_tune",
    "test_derive",
    "test_staleness",
    "test_check",
    "test_turnaround",
    "test_own_code",
    "test_checkout",
]


def pytest_addoption(parser):
    parser.addoption("--slow", action="store_true", help="also run the tests that are marked slow")


def pytest_configure():
    """The workers inherit these. They share fork servers, since starting one takes as long as judging a kernel."""
    os.environ.setdefault("KERNELMILL_TESTS", str(os.getpid()))
    os.environ["KERNELMILL_IDLE_S"] = "900"
    os.environ.setdefault("OMP_NUM_THREADS", "1")  # with every core busy, torch's threads only wait for each other


def pytest_unconfigure():
    for process in psutil.process_iter():
        with contextlib.suppress(psutil.Error):
            if SERVER in process.cmdline() and process.environ().get("KERNELMILL_TESTS") == str(os.getpid()):
                process.kill()


def pytest_collection_modifyitems(config, items):
    items.sort(key=lambda item: next((at for at, part in enumerate(LONGEST) if part in str(item.path)), len(LONGEST)))
    lacking = {"gpu": find_gpu() is None and "needs a GPU", "slow": not config.getoption("slow") and "needs --slow"}
    for item in items:
        for marker, reason in lacking.items():
            if reason and item.get_closest_marker(marker):
                item.add_marker(pytest.mark.skip(reason=reason))


@pytest.fixture(scope="session", autouse=True)
def own_locks(tmp_path_factory):
    """A test that hangs the interpreter on purpose should not hold up the others. A GPU's lock stays the host's."""
    with pytest.MonkeyPatch.context() as patch:
        if find_gpu() is None:
            patch.setenv("KERNELMILL_LOCK_DIR", str(tmp_path_factory.mktemp("locks")))
        yield


@pytest.fixture
def workspace(tmp_path):
    return Workspace(tmp_path / "Zoë's workspace", INTERPRETER)
