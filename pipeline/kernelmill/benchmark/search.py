"""The search over a version's CONFIGS: screening, a final against the default, and a full validation of each winner."""

import contextlib
import functools
import secrets
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace

from kernelmill.benchmark.comparison import Comparison, Contender
from kernelmill.benchmark.contenders import version_contender
from kernelmill.benchmark.ranking import cost_of
from kernelmill.benchmark.screening import Screening
from kernelmill.errors import KernelFault, OutOfTime
from kernelmill.records.tuning import Config, SkippedConfig, Tuning, Winner
from kernelmill.spec.case import Case
from kernelmill.spec.inputs import DType
from kernelmill.spec.kernel import Kernel
from kernelmill.verify.cases.sizes import scaled_down
from kernelmill.verify.compile_ahead import compiling_configs, spare_cores
from kernelmill.verify.drawn import DrawnCase
from kernelmill.verify.harness import Harness
from kernelmill.verify.retry import retrying_alone
from kernelmill.verify.validation import Validation
from kernelmill.verify.validator import Validator

_FINALISTS = 3
_WITHIN = 1.1  # of the fastest in the screening, the default included


class Search:
    """A config's fault strikes it out for that dtype. The default's is the version's own, and is raised."""

    def __init__(
        self,
        harness: Harness,
        kernel: Kernel,
        configs: list[Config],
        workloads: Sequence[int],
        kept: Sequence[Case],
        seed: int,
    ) -> None:
        self._harness, self._kernel, self._configs, self._kept, self._seed = harness, kernel, configs, kept, seed
        self._cases = {index: harness.spec.workload_cases[index] for index in workloads}
        self._skipped: dict[tuple[int, DType], SkippedConfig] = {}
        self._validated: set[tuple[int, DType]] = set()
        self._screened: dict[int, dict[int, float]] = {index: {} for index in workloads}
        self._default_us: dict[int, float] = {}
        self.was_disturbed = False  # by another program on the GPU, or by throttling

    def run(self) -> Tuning:
        self._screen_all()
        winners: dict[int, Winner] = {}
        undecided = list(self._cases)
        while undecided:
            winners |= self._hold_final(undecided)
            undecided = self._overturned(winners)
            winners = {index: winner for index, winner in winners.items() if index not in undecided}
        return self._tuning(winners=dict(sorted(winners.items())), heats_us=self._screened)

    def upholds(self, saved: Tuning) -> bool:
        """Whether the winners of an earlier search may stand. They are judged again."""
        fits = all(at in self._cases and 0 <= config < len(self._configs) for at, config in saved.choices.items())
        return saved.configs == self._configs and fits and not self._overturned(saved.winners)

    def try_without_a_clock(self) -> Tuning:
        """Nothing can win. Each config is compiled for the first workload, and judged on a small copy of it."""
        harness = self._harness
        for index, case in list(self._cases.items())[:1]:
            small = scaled_down(harness.spec, case, harness.budget)
            assert small
            drawn = DrawnCase(harness, small, shared=True)
            for config in self._left(index):
                self._attempt(config, index, functools.partial(self._compile_and_judge, config, index, drawn))
        return self._tuning()

    def _compile_and_judge(self, config: int, index: int, drawn: DrawnCase) -> None:
        harness, kernel = self._harness, replace(self._kernel, config=config)
        with harness.kernel(kernel, "compile") as compiler:
            harness.compile(compiler, self._cases[index])
        with harness.kernel(kernel) as worker, contextlib.suppress(OutOfTime):
            Validator(harness, worker).judge(drawn)

    def _screen_all(self) -> None:
        harness = self._harness
        entries = [(config, case) for index, case in self._cases.items() for config in self._left(index)]
        with contextlib.closing(Screening(harness, self._kernel)) as screening:
            with compiling_configs(harness, self._kernel, entries, spare_cores() if harness.device.compiles else 0):
                for index, case in self._cases.items():
                    screening.warm(None, case)
                    for config in self._left(index):
                        self._attempt(config, index, functools.partial(screening.warm, config, case))
            with harness.device.lock.exclusive():
                for index, case in self._cases.items():
                    seeded = case.model_copy(update={"seed": secrets.randbits(62)})
                    drawn = DrawnCase(harness, seeded, shared=True)
                    self._default_us[index] = screening.time(None, drawn)
                    for config in self._left(index):
                        self._attempt(config, index, functools.partial(self._screen, screening, config, index, drawn))
                    self.was_disturbed |= (
                        harness.device.instruments.seems_busy() and harness.device.instruments.stays_busy()
                    )

    def _screen(self, screening: Screening, config: int, index: int, drawn: DrawnCase) -> None:
        self._screened[index][config] = round(screening.time(config, drawn), 3)

    def _finalists(self, index: int) -> list[int]:
        times = {config: self._screened[index][config] for config in self._left(index)}
        bar = _WITHIN * min([self._default_us[index], *times.values()])
        return [config for config in sorted(times, key=times.__getitem__) if times[config] <= bar][:_FINALISTS]

    def _hold_final(self, workloads: Iterable[int]) -> dict[int, Winner]:
        """One process takes each workload's first finalist, one the second, and so on."""
        while field := {index: found for index in workloads if (found := self._finalists(index))}:
            default = version_contender(self._harness, self._kernel, list(field))
            seats = [{index: found[at] for index, found in field.items() if found[at:]} for at in range(_FINALISTS)]
            rivals = [version_contender(self._harness, self._kernel, list(seat), seat) for seat in seats if seat]
            try:
                retrying_alone(self._harness, Comparison(self._harness, [default, *rivals]).run)
            except KernelFault as fault:
                loser = next((rival for rival in rivals if rival.fault is fault), None)
                if not loser or loser.workload is None:
                    raise
                self._strike(loser.configs[loser.workload], loser.workload, fault)
            else:
                timings = [timing for contender in (default, *rivals) for timing in contender.timings.values()]
                self.was_disturbed |= any(timing.is_disturbed for timing in timings)
                return dict(_winners(default, rivals))
        return {}

    def _overturned(self, winners: dict[int, Winner]) -> list[int]:
        """The workloads whose winner is wrong on some size that it could be given."""
        for index, winner in winners.items():
            if (entry := (winner.config, self._cases[index].dtype)) not in {*self._validated, *self._skipped}:
                self._validated.add(entry)
                self._attempt(winner.config, index, functools.partial(self._validate, *entry))
        return [index for index, winner in winners.items() if winner.config not in self._left(index)]

    def _validate(self, config: int, dtype: DType) -> None:
        narrow = self._harness.only_in(dtype)
        validation = Validation(narrow, replace(self._kernel, config=config), self._seed, self._kept)
        try:
            validation.run()
        except KernelFault as fault:
            if validation.failing_case and not fault.transient:
                narrow.failed_cases.append(validation.failing_case)
            raise
        finally:
            narrow.release()

    def _attempt(self, config: int, index: int, work: Callable[[], None]) -> None:
        try:
            retrying_alone(self._harness, work)
        except KernelFault as fault:
            self._strike(config, index, fault)

    def _strike(self, config: int, index: int, fault: KernelFault) -> None:
        dtype = self._cases[index].dtype
        skipped = SkippedConfig(config=config, dtype=dtype, verdict=fault.verdict, reason=fault.reason)
        self._skipped[config, dtype] = skipped

    def _left(self, index: int) -> list[int]:
        return [at for at in range(len(self._configs)) if (at, self._cases[index].dtype) not in self._skipped]

    def _tuning(self, **found: object) -> Tuning:
        skipped = [self._skipped[entry] for entry in sorted(self._skipped)]
        return Tuning.model_validate({"configs": self._configs, "skipped": skipped, **found})


def _winners(default: Contender, rivals: Sequence[Contender]) -> Iterator[tuple[int, Winner]]:
    for index, timing in default.timings.items():
        costs = {rival.configs[index]: cost_of(rival.timings[index]) for rival in rivals if index in rival.timings}
        best = min(costs, key=costs.__getitem__)
        if costs[best].beats(cost_of(timing)):
            yield index, Winner(config=best, us=round(costs[best].value, 3), default_us=round(timing.median_us, 3))
