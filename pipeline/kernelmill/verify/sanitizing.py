"""Launches small cases under compute-sanitizer while the judge is busy with the others.

Only a clean run counts. After any fault the cases are launched again in turn, where a refusal can be excused.
"""

import contextlib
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
def sanitizing_ahead(harness: Harness, kernel: Kernel, cases: Sequence[Case]) -> Iterator[Callable[[], bool]]:
    """Yields a function that waits for the run and says whether it was clean."""
    worker, exchange = harness.kernel(kernel, "sanitize"), Exchange(harness.device, harness.spec)
    drawn: list[tuple[Case, Inputs]] = []

    def work() -> bool:
        try:
            with worker:
                for case, inputs in drawn:
                    with harness.device.lock.shared():
                        worker.ask(exchange.stage(inputs, case.layouts, []).request("launch", "exact"))
        except (KernelFault, MachineFault, OutOfTime):
            return False
        return len(drawn) == len(cases)

    with contextlib.ExitStack() as stack:
        stack.callback(_release, harness, exchange)
        stack.callback(worker.close)
        thread = stack.enter_context(ThreadPoolExecutor(1))
        stack.callback(worker.kill)
        for case in cases:  # here, since only this thread may run the spec's code
            with contextlib.suppress(RefusedCase), harness.working(case):
                drawn.append((case, harness.reference.inputs(case)))
        yield thread.submit(work).result


def _release(harness: Harness, exchange: Exchange) -> None:
    with harness.device.lock.shared():
        exchange.release()
