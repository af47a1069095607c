"""Fills Triton's cache on idle cores, so that the kernel being judged need not compile each case's variant in turn.

The helpers touch no GPU and have no say in the verdict: whatever fails in them is found again, or is no fault.
"""

import contextlib
import os
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor

import psutil

from kernelmill.errors import KernelFault, MachineFault, OutOfTime
from kernelmill.execution.cuda_cpp import is_cuda_cpp
from kernelmill.execution.worker.handle import Worker
from kernelmill.spec.case import Case
from kernelmill.spec.kernel import Kernel
from kernelmill.verify.harness import Harness

_FEW_HELPERS, _MOST_HELPERS = 2, 8
_GLANCE_S = 0.05


def spare_cores() -> int:
    """Of those that this process may use, less one for the judge and one for its worker."""
    busy = psutil.cpu_percent(_GLANCE_S, percpu=True)
    idle = sum(1 - busy[core] / 100 for core in os.sched_getaffinity(0) if core < len(busy))
    return min(max(round(idle) - 2, 0), _MOST_HELPERS)


def compiling_ahead(
    harness: Harness, kernel: Kernel, cases: Sequence[Case], helpers: int
) -> contextlib.AbstractContextManager[None]:
    """A few helpers would only keep step with the judge and compile what it does, so they begin at the other end."""
    in_order = cases if helpers > _FEW_HELPERS else cases[::-1]
    return compiling_configs(harness, kernel, [(kernel.config, case) for case in in_order], helpers)


@contextlib.contextmanager
def compiling_configs(
    harness: Harness, kernel: Kernel, entries: Sequence[tuple[int | None, Case]], helpers: int
) -> Iterator[None]:
    """The helpers take the configs with their cases in order, until there are none left or the block ends."""
    waiting = iter(list(entries))

    def work(helper: Worker) -> None:
        with contextlib.suppress(KernelFault, MachineFault, OutOfTime), helper:
            for helper.config, case in waiting:
                try:
                    harness.compile(helper, case)
                except KernelFault:
                    helper.reload()  # raises if it is dead or stuck; else that config alone does not compile

    with ThreadPoolExecutor(_MOST_HELPERS) as threads, contextlib.ExitStack() as started:
        for _ in range(0 if is_cuda_cpp(kernel.source) else helpers):  # nothing would keep that from launching
            helper = harness.kernel(kernel, "compile")
            started.callback(helper.kill)
            threads.submit(work, helper)
        yield
