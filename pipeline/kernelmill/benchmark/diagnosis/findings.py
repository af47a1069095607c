"""Puts the rules to each workload that has time to gain, and ranks what they find."""

from collections.abc import Iterator, Mapping

from kernelmill.benchmark.diagnosis import accesses, launches, matmuls, passes, programs
from kernelmill.benchmark.diagnosis.observation import Observation, Symptom
from kernelmill.records.summary import Finding

AT_THE_FLOOR = "at-the-floor"
MOST_FLAWS = 3

_LEAST_GAIN = 0.1
_NEAR, _NEAR_A_LAUNCH = 0.9, 0.65  # the floor over the time; a launch's floor is that of a kernel that does nothing
_NO_BOUND = 1.25  # a time so far under the floor shows that the floor is none
# These hold for any block sizes and warps. The others do not apply to an autotuned kernel, whose winner is not known.
_FOR_ANY_CONFIG = (matmuls.missed_tensor_cores,)
_FOR_THIS_CONFIG = (
    accesses.uncoalesced, accesses.narrow, matmuls.older_instruction, matmuls.small_tiles, programs.too_few,
    programs.last_wave, programs.alone,
)  # fmt: skip


def diagnose(observed: Mapping[int, Observation]) -> list[Finding]:
    """`observed` is by workload. The flaws come weightiest first, and after them the workloads that are done."""
    done = {index: seen for index, seen in observed.items() if _is_done(seen)}
    by_kind: dict[str, list[tuple[float, int, Symptom]]] = {}
    for index, seen in observed.items():
        symptoms = [] if index in done else sorted(_symptoms(seen), key=lambda symptom: symptom.gain)
        share = _share_of_floor(seen)
        for kind, symptom in {found.kind: found for found in symptoms if found.gain >= _LEAST_GAIN}.items():
            stake = seen.weight * symptom.gain * (1 - share if share and share < 1 else 1)
            by_kind.setdefault(kind, []).append((stake, index, symptom))
    findings = []
    for cases in sorted(by_kind.values(), key=lambda cases: -sum(stake for stake, _, _ in cases))[:MOST_FLAWS]:
        _, workloads, (worst, *_) = zip(*sorted(cases, key=lambda case: -case[0]), strict=True)
        findings.append(
            Finding(
                kind=worst.kind, topic=worst.kind, evidence=worst.evidence, line=worst.line, workloads=list(workloads)
            )
        )
    return [*findings, _stop(done, everywhere=len(done) == len(observed))] if done else findings


def _symptoms(seen: Observation) -> Iterator[Symptom]:
    yield from launches.launch_overhead(seen)
    for kernel in seen.kernels:
        if not kernel.autotuned:
            yield from programs.spills(seen, kernel)
    if not seen.is_small:
        yield from passes.extra_passes(seen)
        for kernel in seen.kernels:
            for rule in _FOR_ANY_CONFIG if kernel.autotuned else (*_FOR_ANY_CONFIG, *_FOR_THIS_CONFIG):
                yield from rule(seen, kernel)


def _share_of_floor(seen: Observation) -> float | None:
    return seen.work.floor_us / seen.timing.median_us if seen.timing and seen.work else None


def _is_done(seen: Observation) -> bool:
    share, near = _share_of_floor(seen), _NEAR_A_LAUNCH if seen.is_small else _NEAR
    if not (seen.timing and share and near <= share <= _NO_BOUND) or seen.timing.doubts:
        return False
    if seen.rival_us and seen.rival_us < near * seen.timing.median_us:
        return False
    # Float32's floor is the rate without the tensor cores.
    is_plain = any(list(matmuls.missed_tensor_cores(seen, kernel)) for kernel in seen.kernels)
    return not (is_plain and seen.work and seen.work.bound == "arithmetic")


def _stop(done: Mapping[int, Observation], *, everywhere: bool) -> Finding:
    workloads = sorted(done, key=lambda index: (done[index].is_small, _share_of_floor(done[index])))
    seen = done[workloads[0]]
    assert seen.timing and seen.work
    evidence = (
        f"It takes {seen.timing.median_us:.2f} us, and the {seen.work.bound} floor is {seen.work.floor_us:.2f}. "
        + ("Every workload is at its floor: stop." if everywhere else "There is little to gain there.")
    )
    return Finding(kind=AT_THE_FLOOR, topic=AT_THE_FLOOR, evidence=evidence, workloads=workloads)
