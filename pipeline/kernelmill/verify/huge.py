"""Cases too large for the oracle to take at once, and the device's memory that they need."""

import contextlib
import gc
import math
import traceback
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from kernelmill.errors import KernelFault, OutOfTime
from kernelmill.spec.case import Backward, Case
from kernelmill.spec.kernel import Kernel
from kernelmill.verify.cases.schedule import INT32_ELEMENTS, other_paths
from kernelmill.verify.cases.sizes import cost, resized
from kernelmill.verify.harness import Harness
from kernelmill.verify.oracle.chunks import usable_batch_axes

_GAPS = 1.25  # how much more room a huge case may take for the gaps between its rows


@dataclass(frozen=True)
class Chunked:
    judged: Case
    batch_axes: list[str]  # along which the oracle takes it apart
    only_launched: list[Case]  # on its other paths, and with a gradient that is a sum over the chunks


def in_chunks(harness: Harness, case: Case) -> Chunked | None:
    """None if it cannot be judged so."""
    spec, budget = harness.spec, harness.budget
    batch_axes = [
        axis
        for axis in usable_batch_axes(spec, harness.separable_axes(case))
        if cost(spec, resized(case, {axis: spec.limits[axis].multiple_of})).elements <= budget.elements
    ]  # one row can be too large by itself
    if not batch_axes or harness.reference.has_check or _chunked_bytes(harness, case) > budget.chunked_bytes:
        return None
    summed = [name for name in spec.gradients if not set(batch_axes) & set(spec.tensors[name].names)]
    judged = case.model_copy(update={"backward": Backward(frozen=summed)}) if case.backward else case
    others = other_paths(spec, case) if cost(spec, case).elements > INT32_ELEMENTS else ()
    room = _GAPS * harness.blank_staging(case).size
    return Chunked(
        judged, batch_axes, [each for each in others if each != judged and harness.blank_staging(each).size < room]
    )


def try_far_ends(harness: Harness, kernel: Kernel, cases: Sequence[Case]) -> list[str]:
    """Has the interpreter look for offsets that wrap in cases that could not be judged. Returns what it checked."""
    checks, interpreter = list[str](), harness.for_far_ends() if harness.device.has_clock else harness
    for case in (case for case in cases if cost(harness.spec, case).elements > INT32_ELEMENTS):
        try:
            with interpreter.kernel(kernel, "far_end") as worker:
                for variant in other_paths(harness.spec, case):
                    try:
                        interpreter.try_far_end(worker, variant)
                    except OutOfTime:
                        worker.reload()
                    else:
                        checks.append(f"the last offsets of {harness.describe(variant)}")
        except KernelFault as fault:
            if fault.symptom == "memory" or interpreter is harness:  # a kernel for a GPU need not run there
                raise
    return checks


@contextlib.contextmanager
def releasing(harness: Harness) -> Iterator[None]:
    """The next job to take its turn at the device's memory must find it free."""
    try:
        yield
    except BaseException as error:
        link: BaseException | None = error
        while link:  # its frames hold the inputs
            traceback.clear_frames(link.__traceback__)
            link = link.__context__
        raise
    finally:
        gc.collect()
        harness.exchange.release()
        harness.device.release_memory()


def _chunked_bytes(harness: Harness, case: Case) -> float:
    """Two copies of each input, four of an output like the largest input, and that one drawn in float32.

    A backward pass adds an upstream gradient as an input, and each input's gradient as an output.
    """
    sizes = [math.prod(shape) * harness.dtype_of(n, case).itemsize for n, shape in harness.spec.shapes(case).items()]
    forward = 2 * sum(sizes) + 4 * max(sizes) + 4 * cost(harness.spec, case).elements
    return forward + (2 * max(sizes) + 4 * sum(sizes) if case.backward else 0)
