"""Launches small cases under compute-sanitizer while the judge is busy with the others.

Only a clean run counts. After any fault the cases are launched again in turn, where a refusal can be excused and
a call has more time.

A kernel that hangs under the tool holds the GPU until its time is up, and the judge may be waiting for the GPU in order
to end it. So this run begins only when the kernel has passed a case, and it has the plain time limit.
"""

import contextlib
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor

from kernelmill.errors import KernelFault, MachineFault, OutOfTime, RefusedCase
from kernelmill.spec.case import Case
from kernelmill.spec.kernel import Kernel
from kernelmill.verify.cases.sizes import cost
from kernelmill.verify.harness import Harness
from kernelmill.verify.memory import Exchange
from kernelmill.verify.oracle.reference import Inputs

_CASES, _ELEMENTS = 16, 2**18


def sample_to_sanitize(harness: Harness, cases: Sequence[Case]) -> list[Case]:
    small = [case for case in cases if cost(harness.spec, case).elements <= _ELEMENTS]
    return small[:: max(len(small) // _CASES, 1)]


@contextlib.contextmanager
def sanitizing_ahead(
    harness: Harness, kernel: Kernel, cases: Sequence[Case], may_begin: threading.Event
) -> Iterator[Callable[[], bool]]:
    """Yields a function that waits for the run and says whether it was clean."""
    worker, exchange = harness.kernel(kernel, "sanitize"), Exchange(harness.device, harness.spec)
    drawn: list[tuple[Case, Inputs]] = []

    def work() -> bool:
        try:
            worker.get_ready()
            may_begin.wait()
            with worker:
                for case, inputs in drawn:
                    with harness.device.lock.shared():
                        worker.ask(exchange.stage(inputs, case.layouts, []).request("launch", "exact"))
        except (KernelFault, MachineFault, OutOfTime):
            return False
        return len(drawn) == len(cases)

    def finish() -> bool:
        may_begin.set()
        return pending.result()

    with contextlib.ExitStack() as stack:
        stack.callback(_release, harness, exchange)
        stack.callback(worker.close)
        thread = stack.enter_context(ThreadPoolExecutor(1))
        stack.callback(may_begin.set)
        stack.callback(worker.kill)
        for case in cases:  # here, since only this thread may run the spec's code
            with contextlib.suppress(RefusedCase), harness.working(case):
                drawn.append((case, harness.reference.inputs(case)))
        pending = thread.submit(work)
        yield finish


def _release(harness: Harness, exchange: Exchange) -> None:
    with harness.device.lock.shared():
        exchange.release()
