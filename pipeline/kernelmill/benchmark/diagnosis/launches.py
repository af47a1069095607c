"""The rule on calls whose time goes into starting kernels."""

from collections.abc import Iterator

from kernelmill.benchmark.diagnosis.observation import LAUNCH_BYTES, Observation, Symptom, moved
from kernelmill.benchmark.phrases import amount

_LAUNCH_SHARE = 0.25


def launch_overhead(seen: Observation) -> Iterator[Symptom]:
    own = sum(kernel.launches for kernel in seen.kernels)
    launches = max(own, seen.counted_launches)
    if not own or launches == 1:
        return
    if seen.timing and seen.work and seen.work.launch_us:
        gain = min((launches - 1) * seen.work.launch_us / seen.timing.median_us, 1 - 1 / launches)
        cost = f"one takes at least {seen.work.launch_us:.2f} us of the call's {seen.timing.median_us:.2f}"
    elif seen.is_followed:
        gain = (launches - 1) * LAUNCH_BYTES / (seen.cost + launches * LAUNCH_BYTES)
        cost = f"its kernels move only {amount(moved(seen.transfers) // own)} in each"
    else:
        return
    if gain >= _LAUNCH_SHARE:
        kernel = max(reversed(seen.kernels), key=lambda kernel: kernel.launches)
        torch = f", {launches - own} of them torch's," if launches > own else ","
        evidence = f"A call makes {launches} launches{torch} and {cost}."
        yield Symptom("launch-overhead", evidence, kernel.launch_line or kernel.line, gain)
