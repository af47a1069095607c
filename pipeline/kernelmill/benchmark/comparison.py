"""Times kernels and baselines in turns on the same inputs, new for every call, and judges some of those calls."""

import contextlib
import functools
import itertools
import secrets
import time
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field

from kernelmill.benchmark import sampling
from kernelmill.benchmark.ceilings import work_of
from kernelmill.errors import KernelFault
from kernelmill.execution.devices.instruments import Round
from kernelmill.execution.worker.handle import Worker
from kernelmill.execution.worker.messages import Invoke, Pace
from kernelmill.records.measurement import Precision, Sensors, Timing, TimingWarning, Work
from kernelmill.spec.case import Case
from kernelmill.verify.drawn import DrawnCase
from kernelmill.verify.harness import Harness
from kernelmill.verify.oracle.traffic import least_bytes
from kernelmill.verify.validator import Validator

_FIRST_ROUND, _LARGEST_ROUND, _ROUND_S = 10, 40, 0.25
_TRIES_WHEN_BUSY = 3
_SUSPECT = 0.5  # of the floor
_THROTTLED = 0.8  # of the highest clock. A sound H200 at its power cap keeps 0.95


@dataclass(eq=False)
class Contender:
    """A version or a baseline. The comparison fills in all but its first five fields and `configs`."""

    name: str
    start: Callable[[], Worker]
    workloads: Collection[int]
    is_baseline: bool = False
    is_judged: bool = True
    timings: dict[int, Timing] = field(default_factory=dict)
    precision: Precision = field(default_factory=dict)
    objection: str | None = None  # to a baseline's values, which cost it no time
    fault: KernelFault | None = None  # what ended the comparison
    configs: Mapping[int, int] = field(default_factory=dict)  # by workload, a place in CONFIGS
    workload: int | None = None  # the one that it was last called on


@dataclass
class _Lane:
    """One contender on one workload. Calls are numbered, and each number has a secret seed."""

    contender: Contender
    worker: Worker
    pace: Pace
    rounds: list[Round] = field(default_factory=list)
    times: dict[int, float] = field(default_factory=dict)

    def samples_us(self, first_round: int) -> list[float]:
        """A round's first call follows another process's work, and only warms the GPU up."""
        return [us for found in self.rounds[first_round:] for us in found.samples_us[1:]]


class Comparison:
    """`checks` is how many calls picked at random are judged on each workload, beside a version's fastest."""

    def __init__(self, harness: Harness, contenders: Sequence[Contender], checks: int = 1) -> None:
        self._harness, self._contenders, self._checks = harness, contenders, checks
        self._workers: dict[Contender, Worker] = {}
        self._numbers = itertools.count()
        self._seed_of = functools.cache(lambda _number: secrets.randbits(62))
        self._tries = _TRIES_WHEN_BUSY

    def run(self) -> None:
        """Raises the first KernelFault, which its contender then holds."""
        harness, cases = self._harness, self._harness.spec.workload_cases
        fields = {
            at: field for at in range(len(cases)) if (field := [c for c in self._contenders if at in c.workloads])
        }
        for contender in self._contenders:
            contender.timings, contender.objection, contender.fault, contender.workload = {}, None, None, None
        with contextlib.ExitStack() as stack:
            stack.callback(harness.release)
            # All that can be done without the device to oneself, which is then taken once and only to measure.
            self._side_by_side(self._contenders, functools.partial(self._start, stack))
            for index, field in fields.items():
                self._turn_to(index, field)
                self._warm(field, cases[index])
            works = {index: least_work(harness, cases[index]) for index in fields}
            with harness.device.lock.exclusive(), stack.pop_all():  # whoever comes next finds the memory free
                for index, field in fields.items():
                    self._turn_to(index, field)
                    self._time(field, index, works[index])
                for worker in self._workers.values():  # so that they end side by side
                    worker.kill()

    def _turn_to(self, index: int, field: list[Contender]) -> None:
        for contender in field:
            contender.workload, self._workers[contender].config = index, contender.configs.get(index)

    def _start(self, stack: contextlib.ExitStack, contender: Contender) -> None:
        self._workers[contender] = stack.enter_context(contender.start())

    def _warm(self, field: list[Contender], case: Case) -> None:
        def warm(request: Invoke, contender: Contender) -> None:
            with self._harness.naming(case):
                contender.precision = self._workers[contender].ask(request).precision

        for group in [[contender] for contender in field] if self._harness.spec.mutates else [field]:
            self._side_by_side(group, functools.partial(warm, self._harness.stage(case).request("warm")))

    def _time(self, field: list[Contender], index: int, work: Work) -> None:
        harness, case, lanes = self._harness, self._harness.spec.workload_cases[index], []
        rehearsal = harness.stage(case).request("rehearse")
        for contender in field:
            with _blaming(contender), harness.naming(case):
                pace = self._workers[contender].ask(rehearsal).pace
            assert pace
            lanes.append(_Lane(contender, self._workers[contender], pace))
        sensors, is_busy = self._undisturbed(lambda: self._sample(lanes, case, work.bytes))
        steady = _first_steady(lanes)
        for lane in lanes:
            timing = Timing(
                timer=harness.environment.timer,
                gpu=harness.device.identity,
                samples_us=lane.samples_us(steady or 0),
                host_us=lane.pace.host_us,
                extra_bytes=lane.pace.extra_bytes,
                clocks_mhz=[round(found.clock_mhz) for found in lane.rounds[steady or 0 :]],
                sensors=sensors,
            )
            warnings: dict[TimingWarning, bool] = {
                "busy": is_busy,
                "unsettled": steady is None,
                "throttled": _was_throttled(timing),
                "under_floor": timing.median_us < _SUSPECT * work.floor_us,
            }
            timing = timing.model_copy(update={"doubts": [name for name, holds in warnings.items() if holds]})
            lane.contender.timings[index] = timing
        self._judge(lanes, case)

    def _undisturbed(self, sample: Callable[[], Sensors]) -> tuple[Sensors, bool]:
        """Samples until no other program was seen on the device before or after. True if one stayed."""
        instruments = self._harness.device.instruments
        for tries_left in reversed(range(self._tries)):
            was_busy = instruments.seems_busy() and instruments.stays_busy()
            if not (was_busy and tries_left):
                sensors = sample()
                if not (was_busy or instruments.seems_busy()):
                    return sensors, False
        is_busy = was_busy or instruments.stays_busy()  # a crowded host can look like a busy device, try after try
        self._tries = 1 if is_busy else self._tries
        return sensors, is_busy

    def _sample(self, lanes: list[_Lane], case: Case, bytes_per_call: int) -> Sensors:
        harness, sensors = self._harness, Sensors()
        for lane in lanes:
            lane.rounds, lane.times = [], {}
        room = harness.budget.timed_bytes / max(bytes_per_call, harness.blank_staging(case).size) - 2
        most = max(int(min(_LARGEST_ROUND, room, _ROUND_S / max(lane.pace.wall_s for lane in lanes))), 1)
        deadline = time.monotonic() + sampling.SAMPLING_S * len(lanes)
        for turn in itertools.count():
            numbers = list(itertools.islice(self._numbers, 1 + min(_FIRST_ROUND * max(turn, 1), most)))
            series = harness.exchange.stage_series(
                {n: harness.reference.inputs(self._seeded(case, n)) for n in numbers}, case.layouts
            )
            for lane in lanes[:: (-1) ** turn]:  # forwards, then backwards: a drift of the clocks favours nobody
                with _blaming(lane.contender), harness.naming(case, "timed"):
                    found = lane.worker.time(series.model_copy(update={"keep": self._picks(lane)}))
                lane.rounds.append(found)
                lane.times.update(zip(numbers, found.samples_us, strict=True))
            sensors = sensors.worst_with(harness.device.instruments.sensors())
            if _is_enough(lanes, out_of_time=time.monotonic() > deadline):
                break
        return sensors

    def _picks(self, lane: _Lane) -> list[int]:
        """The calls to judge, as far as is known. The kernel learns of a pick only once the call is over."""
        if lane.contender.objection or not lane.contender.is_judged:  # a baseline's first objection is enough
            return []
        fastest = [] if lane.contender.is_baseline else sorted(lane.times, key=lane.times.__getitem__)[:1]
        return list({*fastest, *sorted(lane.times, key=self._seed_of)[: self._checks]})

    def _judge(self, lanes: list[_Lane], case: Case) -> None:
        """The random picks are the same for all, so they share those calls' oracles."""
        picks = {lane.contender: self._picks(lane) for lane in lanes}
        for number in sorted(set().union(*picks.values())):
            field = [contender for contender, numbers in picks.items() if number in numbers]
            drawn = DrawnCase(self._harness, self._seeded(case, number), shared=len(field) > 1)
            for contender in field:
                with _blaming(contender):
                    self._judge_call(contender, drawn, number)
            del drawn  # before the next one is made

    def _judge_call(self, contender: Contender, drawn: DrawnCase, number: int) -> None:
        try:
            Validator(self._harness, self._workers[contender]).judge_timed(drawn, number)
        except KernelFault as fault:
            if not (contender.is_baseline and fault.symptom == "values"):
                raise
            contender.objection = contender.objection or fault.reason

    def _seeded(self, case: Case, number: int) -> Case:
        return case.model_copy(update={"seed": self._seed_of(number)})

    def _side_by_side(self, contenders: Sequence[Contender], action: Callable[[Contender], None]) -> None:
        """Each is a process of its own, so they start and compile at once."""

        def act(contender: Contender) -> None:
            with _blaming(contender):
                action(contender)

        if self._harness.device.lock.is_held:  # other threads would wait for it for ever
            list(map(act, contenders))
        else:
            with ThreadPoolExecutor(len(contenders)) as threads:
                list(threads.map(act, contenders))


def least_work(harness: Harness, case: Case) -> Work:
    assert harness.environment.ceilings
    with harness.working(case):
        inputs = harness.reference.inputs(case)
        outline = harness.reference.outline(case, inputs)
        moved = least_bytes(harness.reference, inputs, outline)
    arithmetic = "tf32" if case.dtype == "float32" and harness.spec.precision == "tf32" else case.dtype
    work = work_of(moved, outline.flops, arithmetic, harness.environment.ceilings)
    return work.model_copy(update={"result_bytes": sum(tensor.nbytes for tensor in outline.outputs)})


@contextlib.contextmanager
def _blaming(contender: Contender) -> Iterator[None]:
    try:
        yield
    except KernelFault as fault:
        contender.fault = fault
        raise


def _was_throttled(timing: Timing) -> bool:
    """A clock that the GPU's owner has locked is low too, but the driver then names no cause."""
    sensors = timing.sensors
    return bool(sensors.throttling) and min(timing.clocks_mhz) < _THROTTLED * (sensors.highest_mhz or 0)


def _first_steady(lanes: list[_Lane]) -> int | None:
    return sampling.first_steady(
        list(zip(*([found.clock_mhz for found in lane.rounds] for lane in lanes), strict=True))
    )


def _is_enough(lanes: list[_Lane], *, out_of_time: bool) -> bool:
    steady = _first_steady(lanes)
    samples = [lane.samples_us(steady or 0) for lane in lanes]
    if len(samples[0]) < sampling.FEWEST_SAMPLES:
        return False
    is_known = steady is not None and all(map(sampling.is_tight, samples))
    return is_known or out_of_time or len(samples[0]) >= sampling.MOST_SAMPLES
