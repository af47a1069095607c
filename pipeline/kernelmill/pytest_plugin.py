"""Lets pytest repeat a failure of `kernelmill.check`, and lists what passing checks did not cover.

It imports nothing else of kernelmill, so tests that do not use it pay nothing.
"""

import os
import sys
from collections.abc import Generator

import pytest

SEED = "_KERNELMILL_SEED"  # the variable that takes the option to kernelmill.api, and to xdist's workers

_NOTE = "kernelmill"


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.getgroup("kernelmill").addoption(
        "--kernelmill-seed",
        type=int,
        metavar="N",
        help="draw the cases of every check from this seed, as a failure prints it",
    )


def pytest_configure(config: pytest.Config) -> None:
    if (seed := config.getoption("--kernelmill-seed")) is not None:
        patch = pytest.MonkeyPatch()
        patch.setitem(os.environ, SEED, str(seed))
        config.add_cleanup(patch.undo)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call(item: pytest.Item) -> Generator[None, None, None]:
    """A report's properties reach the summary from xdist's workers too."""
    try:
        return (yield)
    finally:
        while unreported := getattr(sys.modules.get("kernelmill.api"), "unreported", None):
            item.user_properties.append((_NOTE, unreported.popleft()))


def pytest_terminal_summary(terminalreporter: pytest.TerminalReporter) -> None:
    reports = terminalreporter.getreports("passed")
    notes = [(report.nodeid, note) for report in reports for name, note in report.user_properties if name == _NOTE]
    if notes:
        terminalreporter.section("kernelmill: passed, but not everything was covered")
    for test, note in notes:
        terminalreporter.line(f"{test}\n{note}")
