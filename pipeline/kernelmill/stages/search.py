"""The search over a version's CONFIGS: heats, a final against the default, and a full validation of each winner."""

import contextlib
import functools
import secrets
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from kernelmill.errors import KernelFault, OutOfTime
from kernelmill.judge import kept_cases
from kernelmill.judge.compile_ahead import compiling_configs, spare_cores
from kernelmill.judge.contest import Contender, Contest, shares_its_oracle
from kernelmill.judge.examination import Examination
from kernelmill.judge.heats import Heats
from kernelmill.judge.rig import Rig, Subject
from kernelmill.judge.sizes import scaled_down
from kernelmill.judge.trial import Examiner, Question
from kernelmill.records.tuning import Config, SkippedConfig, Tuning, Winner
from kernelmill.spec.inputs import DType
from kernelmill.stages.contests import version_contender
from kernelmill.stages.verdicts import beyond_doubt
from kernelmill.timing.ranking import cost_of

_FINALISTS = 3
_WITHIN = 1.1  # of the fastest in the heats, the default included


class Search:
    """A config's fault strikes it out for that dtype. The default's is the version's own, and is raised."""

    def __init__(
        self, rig: Rig, subject: Subject, configs: list[Config], workloads: Sequence[int], kept: Path, seed: int
    ) -> None:
        self._rig, self._subject, self._configs, self._kept, self._seed = rig, subject, configs, kept, seed
        self._cases = {index: rig.spec.workload_cases[index] for index in workloads}
        self._skipped: dict[tuple[int, DType], SkippedConfig] = {}
        self._validated: set[tuple[int, DType]] = set()
        self._heats: dict[int, dict[int, float]] = {index: {} for index in workloads}
        self._default_us: dict[int, float] = {}
        self.was_disturbed = False  # by another program on the card, or by throttling

    def run(self) -> Tuning:
        self._hold_heats()
        winners: dict[int, Winner] = {}
        undecided = list(self._cases)
        while undecided:
            winners |= self._hold_final(undecided)
            undecided = self._overturned(winners)
            winners = {index: winner for index, winner in winners.items() if index not in undecided}
        return self._tuning(winners=dict(sorted(winners.items())), heats_us=self._heats)

    def upholds(self, saved: Tuning) -> bool:
        """Whether the winners of an earlier search may stand. They are judged again."""
        fits = all(at in self._cases and 0 <= config < len(self._configs) for at, config in saved.choices.items())
        return saved.configs == self._configs and fits and not self._overturned(saved.winners)

    def try_without_a_clock(self) -> Tuning:
        """Nothing can win. Each config is compiled for the first workload, and judged on a small copy of it."""
        rig = self._rig
        for index, case in list(self._cases.items())[:1]:
            small = scaled_down(rig.spec, case, rig.device.budget)
            assert small
            question = Question(rig, small, shared=True)
            for config in self._left(index):
                self._attempt(config, index, functools.partial(self._compile_and_judge, config, index, question))
        return self._tuning()

    def _compile_and_judge(self, config: int, index: int, question: Question) -> None:
        rig, subject = self._rig, replace(self._subject, config=config)
        with rig.kernel(subject, "compile") as compiler:
            rig.compile(compiler, self._cases[index])
        with rig.kernel(subject) as candidate, contextlib.suppress(OutOfTime):
            Examiner(rig, candidate).judge(question)

    def _hold_heats(self) -> None:
        rig = self._rig
        entries = [(config, case) for index, case in self._cases.items() for config in self._left(index)]
        with contextlib.closing(Heats(rig, self._subject)) as heats:
            with compiling_configs(rig, self._subject, entries, spare_cores() if rig.device.compiles else 0):
                for index, case in self._cases.items():
                    heats.warm(None, case)
                    for config in self._left(index):
                        self._attempt(config, index, functools.partial(heats.warm, config, case))
            with rig.device.lock.exclusive():
                for index, case in self._cases.items():
                    drawn = case.model_copy(update={"seed": secrets.randbits(62)})
                    question = Question(rig, drawn, shared=shares_its_oracle(rig.spec, case))
                    self._default_us[index] = heats.time(None, question)
                    for config in self._left(index):
                        self._attempt(config, index, functools.partial(self._heat, heats, config, index, question))
                    self.was_disturbed |= rig.device.instruments.seems_busy() and rig.device.instruments.stays_busy()

    def _heat(self, heats: Heats, config: int, index: int, question: Question) -> None:
        self._heats[index][config] = round(heats.time(config, question), 3)

    def _finalists(self, index: int) -> list[int]:
        times = {config: self._heats[index][config] for config in self._left(index)}
        bar = _WITHIN * min([self._default_us[index], *times.values()])
        return [config for config in sorted(times, key=times.__getitem__) if times[config] <= bar][:_FINALISTS]

    def _hold_final(self, workloads: Iterable[int]) -> dict[int, Winner]:
        """One process takes each workload's first finalist, one the second, and so on."""
        while field := {index: found for index in workloads if (found := self._finalists(index))}:
            default = version_contender(self._rig, self._subject, list(field))
            seats = [{index: found[at] for index, found in field.items() if found[at:]} for at in range(_FINALISTS)]
            rivals = [version_contender(self._rig, self._subject, list(seat), seat) for seat in seats if seat]
            try:
                beyond_doubt(self._rig, Contest(self._rig, [default, *rivals]).run)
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
        narrow, version = self._rig.only_in(dtype), self._subject.version
        kept = kept_cases.replayed(self._kept, version, narrow.spec)
        examination = Examination(narrow, replace(self._subject, config=config), self._seed, kept)
        try:
            examination.run()
        except KernelFault as fault:
            if examination.failing_case and not fault.doubtful:
                kept_cases.keep(self._kept, version, examination.failing_case)
            raise
        finally:
            narrow.release()

    def _attempt(self, config: int, index: int, work: Callable[[], None]) -> None:
        try:
            beyond_doubt(self._rig, work)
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
