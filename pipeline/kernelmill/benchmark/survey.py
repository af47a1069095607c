"""Times the configs of one file at points drawn from an op's whole domain. Nothing is judged here."""

import contextlib
import itertools
import math
import random
from collections.abc import Iterator, Sequence

from kernelmill.benchmark.contenders import TimingWorker
from kernelmill.errors import KernelFault, MachineFault, SpecError
from kernelmill.execution.devices.base import Budget
from kernelmill.execution.worker.messages import Action, Reply
from kernelmill.records.survey import Point
from kernelmill.spec.case import ABSENT, Case
from kernelmill.spec.inputs import Choice
from kernelmill.spec.kernel import Kernel
from kernelmill.spec.model import Spec
from kernelmill.spec.words import BYTES_OF
from kernelmill.verify.cases.layouts import wherever_allowed
from kernelmill.verify.cases.sizes import cost, fits, is_row_wise, outer_axes
from kernelmill.verify.compile_ahead import compiling_configs, spare_cores
from kernelmill.verify.harness import Harness
from kernelmill.verify.memory import Staging

_MOST_ELEMENTS = 2**27  # beyond that only the traffic counts, and it grows in proportion
_VIEWS = ("transposed", "sliced", "permuted")  # as models make them
_SHORTEST_ROW = 16
_TRIES = 200
_SLOW_FLOAT32 = 16  # how many times as long an exact matmul takes


def survey(harness: Harness, kernel: Kernel, configs: Sequence[int], count: int) -> list[Point]:
    """The workloads, and `count` more points in the order of their drawing."""
    spec = harness.spec
    workloads = [case for case in spec.workload_cases if fits(spec, case, harness.budget)]
    cases = [*workloads, *itertools.islice(draw_points(spec, harness.budget, count * _TRIES), count)]
    # The largest comes first, so that the shared memory is made once.
    order = sorted(range(len(cases)), key=lambda at: -harness.blank_staging(cases[at]).size)
    entries: list[tuple[int | None, Case]] = [(config, cases[at]) for at in reversed(order) for config in configs[1:]]
    points = {}
    with contextlib.closing(TimingWorker(harness, kernel)) as timer:
        with compiling_configs(harness, kernel, entries, spare_cores() if harness.device.compiles else 0):
            able = {at: list(_ask(harness, timer, cases[at], configs, "warm")[1]) for at in order}
        with harness.device.lock.exclusive():
            for at in (at for at in order if configs[0] in able[at]):
                staging, replies = _ask(harness, timer, cases[at], able[at], "glance")
                slots = {name: given.slot for name, given in staging.arguments.items()} if staging else {}
                points[at] = Point(
                    case=cases[at],
                    strides={name: slot.strides for name, slot in slots.items() if slot and name in spec.tensors},
                    times={config: reply.glance for config, reply in replies.items() if reply.glance},
                    is_workload=at < len(workloads),
                )
    return [point for _, point in sorted(points.items()) if configs[0] in point.times]


def _ask(
    harness: Harness, timer: TimingWorker, case: Case, configs: Sequence[int], action: Action
) -> tuple[Staging | None, dict[int, Reply]]:
    """A config that fails gives no reply, so it will not be chosen for calls like this one."""
    try:
        staging, replies = harness.stage(case), {}
    except SpecError:
        return None, {}
    for config in configs:
        worker = timer.with_config(config)
        try:
            replies[config] = worker.ask(staging.request(action))
        except (KernelFault, MachineFault) as fault:
            if isinstance(fault, MachineFault) and "out of memory" not in str(fault):  # eager torch may need much
                raise
            print(f"config {config} at {harness.describe(case)}: {fault}")
            timer.end()
    return staging, replies


def draw_points(spec: Spec, budget: Budget, tries: int) -> Iterator[Case]:
    """Each is a workload with some of its sizes, and perhaps its dtype, scalars and layouts, drawn anew."""
    rng, costs = random.Random(0), [cost(spec, case) for case in spec.workload_cases]
    elements = min(_MOST_ELEMENTS, 2 * max(need.elements for need in costs), budget.elements)
    volume = min(max(need.volume for need in costs) * (1 + is_row_wise(spec)), budget.volume)
    seen = list(spec.workload_cases)
    for _ in range(tries):
        base = rng.choice(spec.workload_cases)
        changes = {
            "axes": {axis: size if rng.random() < 0.3 else _size(spec, axis, rng) for axis, size in base.axes.items()},
            "dtype": base.dtype if rng.random() < 0.6 else rng.choice(spec.dtypes),
            "batch": [_rounded(2 ** rng.uniform(0, 16), rng)] if spec.batched and rng.random() < 0.6 else base.batch,
            "scalars": {
                name: rng.choice(own.levels)
                if isinstance(own := spec.varying[name], Choice) and rng.random() < 0.5
                else v
                for name, v in base.scalars.items()
            },
            "ranges": {name: ABSENT for name, tensor in spec.tensors.items() if tensor.optional and rng.random() < 0.4},
            "layouts": _views(spec, rng) if rng.random() < 0.3 else {},
        }
        case = base.model_copy(update=changes)
        slower = _SLOW_FLOAT32 if BYTES_OF[case.dtype] > 2 and not is_row_wise(spec) else 1
        if case not in seen and fits(spec, case, Budget(elements, volume / slower, budget.rows)):
            seen.append(case)
            yield case


def _size(spec: Spec, axis: str, rng: random.Random) -> int:
    limits, top = spec.limits[axis], min(spec.largest(axis), _MOST_ELEMENTS)
    if limits.choice:
        return rng.choice(limits.choice)
    least = 1 if axis in outer_axes(spec) or rng.random() < 0.1 else min(_SHORTEST_ROW, top)
    size = _rounded(2 ** rng.uniform(math.log2(max(limits.min, least, 1)), math.log2(max(top, 1))), rng)
    return min(size + -size % limits.multiple_of, top)


def _rounded(size: float, rng: random.Random) -> int:
    """Models mostly have a small number times a power of two."""
    coarse = 2 ** max(int(math.log2(size)) - rng.choice([0, 1, 2]), 0)
    step = rng.choices([coarse, min(coarse, 16), 1], [6, 1, 3])[0]
    return max(round(size / step), 1) * step


def _views(spec: Spec, rng: random.Random) -> dict[str, str]:
    layout = rng.choice(_VIEWS)
    able = list(wherever_allowed(spec, layout))
    return dict.fromkeys(able if rng.random() < 0.5 else rng.sample(able, min(len(able), 1)), layout)
